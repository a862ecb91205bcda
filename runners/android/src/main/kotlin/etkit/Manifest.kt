package etkit

import java.io.File
import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonNull
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.jsonPrimitive

/** Something that the app can show, or mend: the message has the cause and the remedy. */
class EtkitException(message: String, cause: Throwable? = null) : Exception(message, cause)

/** A part of etkit.json. A key that is missing reads as null. */
internal class Facts(val json: JsonElement) {
    val exists get() = json != JsonNull
    val text get() = json.jsonPrimitive.content
    val int get() = text.toInt()
    val isTrue get() = exists && text == "true"
    val items get() = (json as? JsonArray).orEmpty().map(::Facts)
    val entries get() = (json as? JsonObject).orEmpty().mapValues { Facts(it.value) }
    val texts get() = items.map { it.text }

    operator fun get(key: String) = Facts((json as? JsonObject)?.get(key) ?: JsonNull)

    fun orNull() = takeIf { exists }

    companion object {
        fun parse(text: String) = Facts(Json.parseToJsonElement(text))
    }
}

private const val FORMAT_VERSION = 2

internal fun readManifest(folder: File): Facts {
    val file = File(folder, "etkit.json")
    if (!file.isFile) throw EtkitException("$folder has no etkit.json. Give the folder that `etkit export` wrote.")
    val manifest = runCatching { Facts.parse(file.readText()) }.getOrElse { Facts(JsonNull) }
    if (!manifest["format_version"].exists) throw EtkitException("$file is damaged. Copy the bundle again.")
    if (manifest["format_version"].json.toString() != "$FORMAT_VERSION") {
        throw EtkitException("$folder has another format than $FORMAT_VERSION. Export it with this library's etkit.")
    }
    val tokenizer = manifest["device"]["tokenizer"]
    if (!tokenizer["file"].exists) {
        throw EtkitException(
            tokenizer["notes"].texts.firstOrNull() ?: "$folder has no .pte.",
        )
    }
    val needed = manifest["methods"].entries.values.map { it.text } + tokenizer["file"].text
    for (name in needed) { // the runtime aborts on a file that was cut short
        if (File(folder, name).length() != manifest["files"][name]["size"].text.toLong()) {
            throw EtkitException("${File(folder, name)} is missing or incomplete. Copy the bundle again.")
        }
    }
    return manifest
}

/** The user's text in the Unicode form that the tokenizer leaves to apps. */
internal fun Facts.normalized(text: String): String {
    val form = this["device"]["tokenizer"]["normalize"].orNull() ?: return text
    return java.text.Normalizer.normalize(text, java.text.Normalizer.Form.valueOf(form.text))
}
