package etkit

import java.io.File
import kotlin.system.exitProcess
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.JsonObjectBuilder
import kotlinx.serialization.json.add
import kotlinx.serialization.json.addJsonObject
import kotlinx.serialization.json.buildJsonObject
import kotlinx.serialization.json.put
import kotlinx.serialization.json.putJsonArray

/** An app that takes the steps in FOLDER/steps.json, and writes a line for each to FOLDER/results.jsonl. */
fun main(arguments: Array<String>) {
    val outcome = runCatching {
        val app = App(File(arguments[0]))
        val steps = Facts.parse(File(arguments[0], "steps.json").readText()).items
        File(arguments[0], "results.jsonl").writeText(steps.joinToString("") { "${app.take(it)}\n" })
    }
    outcome.exceptionOrNull()?.printStackTrace()
    exitProcess(if (outcome.isSuccess) 0 else 1) // fbjni's thread for destructors never ends
}

private class App(private val folder: File) {
    private val models = mutableMapOf<String, Model>() // all stay loaded
    private val chats = mutableMapOf<String, Chat>()

    fun take(step: Facts): JsonObject = buildJsonObject {
        try {
            when {
                step["example"].exists -> example(step)
                step["transcribe"].exists -> put("text", transcript(step))
                step["reset"].exists -> chatOf(step).reset()
                step["read"].exists -> put("text", File(step["read"].text).readText())
                else -> reply(step)
            }
        } catch (error: EtkitException) {
            put("error", error.message)
        }
    }

    private fun modelOf(step: Facts) = models.getOrPut(step["bundle"].text) { Model(File(step["bundle"].text)) }

    private fun chatOf(step: Facts) = chats.getOrPut("${step["bundle"].text} ${step["chat"].json}") {
        val tools = step["tools"].items.map { it.json.toString() }
        modelOf(step).chat(step["system"].orNull()?.text, tools, step["thinking"].orNull()?.isTrue)
    }

    private fun transcript(step: Facts) =
        modelOf(step).transcribe(folder.sound(step["transcribe"]), step["language"].orNull()?.text)

    private fun JsonObjectBuilder.reply(step: Facts) {
        val chat = chatOf(step)
        val pieces = mutableListOf<String>()
        val options = Options(step["max_new_tokens"].orNull()?.int)
        val onText = { piece: String ->
            pieces += piece
            if (pieces.size == step["cancel_after"].orNull()?.int) chat.cancel()
        }
        val reply = if (step["results"].exists) {
            chat.sendToolResults(step["results"].texts, options, onText)
        } else {
            val pictures = step["pictures"].items.map { folder.picture(it, step["is_low"].isTrue) }
            chat.send(step["say"].text, pictures, step["sounds"].items.map(folder::sound), options, onText)
        }
        put("text", reply.text)
        put("thinking", reply.thinking)
        put("finish_reason", reply.finishReason.name.lowercase())
        put("trimmed_turns", reply.trimmedTurns)
        putJsonArray("pieces") { pieces.forEach(::add) }
        putJsonArray("tool_calls") {
            for (call in reply.toolCalls) {
                addJsonObject {
                    put("name", call.name)
                    put("arguments", call.arguments)
                }
            }
        }
    }

    private fun JsonObjectBuilder.example(step: Facts) {
        val bundle = File(step["bundle"].text)
        val text = StringBuilder()
        val show: (String) -> Unit = text::append
        val samples by lazy { folder.sound(step["sounds"].items[0]).samples }
        when (step["example"].text) {
            "text" -> example.firstReply(bundle, show)
            "image" -> example.firstLook(bundle, folder.picture(step["pictures"].items[0]), show)
            "audio" -> example.firstHearing(bundle, samples, show)
            "speech" -> example.firstTranscript(bundle, samples, show)
            else -> example.firstEmbedding(bundle) { values -> putJsonArray("embedding") { values.forEach(::add) } }
        }
        put("text", text.toString())
    }
}
