package etkit

import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.JsonPrimitive

private val PYTHON_WORDS = mapOf("true" to "True", "false" to "False", "null" to "None")

/** Tools' schemas as the chat template writes them. `listing` is from etkit.json. */
internal class Notation(listing: Facts) {
    private val isPython = listing["notation"].text == "python"
    private val indent = listing["indent"].orNull()?.int
    private val between = listing["between"].orNull()?.text

    fun listed(tools: List<JsonElement>) =
        if (between == null) written(JsonArray(tools), 0) else tools.joinToString(between) { written(it, 0) }

    private fun written(value: JsonElement, depth: Int): String = when (value) {
        is JsonArray -> enclosed("[", value.map { written(it, depth + 1) }, "]", depth)
        is JsonObject -> enclosed(
            "{",
            value.map {
                "${quoted(it.key)}: ${written(it.value, depth + 1)}"
            },
            "}",
            depth,
        )
        is JsonPrimitive -> if (value.isString) quoted(value.content) else word(value.content)
    }

    private fun enclosed(opening: String, items: List<String>, closing: String, depth: Int): String {
        if (indent == null || items.isEmpty()) return items.joinToString(", ", opening, closing)
        val (outer, inner) = listOf(depth, depth + 1).map { "\n" + " ".repeat(indent * it) }
        return items.joinToString(",$inner", opening + inner, outer + closing)
    }

    private fun word(text: String) = if (isPython) PYTHON_WORDS[text] ?: text else text

    private fun quoted(text: String): String {
        val json = JsonPrimitive(text).toString()
        if (!isPython) return json
        val quote = if ('\'' in text && '"' !in text) "\"" else "'"
        val escapes = mapOf("\\" to "\\\\", quote to "\\$quote", "\n" to "\\n", "\r" to "\\r", "\t" to "\\t")
        return text.map { escapes["$it"] ?: "$it" }.joinToString("", quote, quote)
    }
}
