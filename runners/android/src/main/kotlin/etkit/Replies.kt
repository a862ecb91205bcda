package etkit

import kotlinx.serialization.SerializationException
import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonObject

enum class FinishReason { STOP, LENGTH, CONTEXT, CANCELLED }

data class ToolCall(val name: String, val arguments: JsonObject)

/** Its `text` is without the thinking and the calls. */
data class Reply(
    val text: String,
    val thinking: String? = null,
    val toolCalls: List<ToolCall> = emptyList(),
    /** As the model wrote them: they don't parse as JSON, name no tool, or lack a required argument. */
    val malformedCalls: List<String> = emptyList(),
    val finishReason: FinishReason = FinishReason.STOP,
    /** The oldest turns, which were dropped to make room for this reply. */
    val trimmedTurns: Int = 0,
)

private const val BARE_CALL = "{\"name\""

/** Finds a reply's thinking and calls by the markers in etkit.json. `before` is the prompt's end. */
internal class ReplyReader(prompts: Prompts, before: String) {
    private val opening = prompts.facts["thinking"]["markers"]["open"].orNull()?.text?.trim()
    private val closing = prompts.facts["thinking"]["markers"]["close"].orNull()?.text
    private val isOpen = opening != null && before.trimEnd().endsWith(opening)
    private val functions = prompts.tools.map { it["function"].orNull() ?: it }.associateBy { it["name"].text }
    private val calls = prompts.facts["tools"]["calls"].takeIf { functions.isNotEmpty() }
    private val callOpenings = calls?.get("open")?.texts.orEmpty()
    private val callPattern =
        calls?.let {
            val start = callOpenings.joinToString("|", transform = Regex::escape)
            val end = (it["close"].texts.map(Regex::escape) + "\\z").joinToString("|")
            Regex(
                "(?:${start.ifEmpty {
                    "\\A\\s*(?=${Regex.escape(BARE_CALL)})"
                }})(.*?)(?:$end)",
                RegexOption.DOT_MATCHES_ALL,
            )
        }

    /** A stream holds back what may be the start of one of these. */
    val markers = listOfNotNull(opening, closing, BARE_CALL.takeIf { calls != null }) + callOpenings

    fun withoutThinking(said: String) = if (thinks(said)) said.substringAfter(closing!!, "").trimStart() else said

    /** A model that ends its reply without closing its thinking has answered there. */
    fun readStopped(said: String): Reply {
        val isUnclosed = thinks(said) && closing!! !in said
        return read(if (isUnclosed) opening + closing + said.trimStart().removePrefix(opening!!) else said)
    }

    fun read(said: String): Reply {
        val rest = withoutThinking(said)
        val thinking = if (thinks(said)) said.trimStart().removePrefix(opening!!).substringBefore(closing!!) else ""
        val written = callPattern?.findAll(rest).orEmpty().associateWith { parsed(it.groupValues[1]) }
        val text = callPattern?.replace(rest, "") ?: rest
        return Reply(
            text = if (thinks(said) || written.isNotEmpty()) text.trim() else text,
            thinking = thinking.trim().ifEmpty { null },
            toolCalls = written.values.flatMap { it.orEmpty() },
            malformedCalls = written.filterValues { it == null }.keys.map { it.value.trim() },
        )
    }

    private fun thinks(said: String) = isOpen || (opening != null && said.trimStart().startsWith(opening))

    private fun parsed(body: String): List<ToolCall>? {
        val found =
            try {
                Facts.parse(body)
            } catch (_: SerializationException) {
                return null
            }
        val each = if (found.json is JsonArray) found.items else listOf(found)
        return each.map { call(it) ?: return null }.ifEmpty { null }
    }

    private fun call(found: Facts): ToolCall? {
        val (name, function) = functions.entries.find { it.value["name"].json == found["name"].json } ?: return null
        val given = found["arguments"].orNull() ?: found["parameters"].orNull()
        val arguments = if (given == null) JsonObject(emptyMap()) else given.json as? JsonObject ?: return null
        return ToolCall(name, arguments).takeIf { arguments.keys.containsAll(function["parameters"]["required"].texts) }
    }
}
