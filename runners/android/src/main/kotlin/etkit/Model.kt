package etkit

import java.io.Closeable
import java.io.File

/** A bundle's folder. Its programs are loaded when they are first used, and freed by `close`. */
class Model(private val folder: File) : Closeable {
    private val manifest = readManifest(folder)
    private val runner = part("text-generation") { LanguageRunner(folder, manifest) }
    private val media = lazy { Media(folder, manifest) }
    private val recognizer = part("automatic-speech-recognition") { Recognizer(folder, manifest) }
    private val embedder = part("feature-extraction") { Embedder(folder, manifest) }

    /** For the tokenizer that `embed` needs. */
    val tokenizerFile = File(folder, manifest["device"]["tokenizer"]["file"].text)

    /** Each of `tools` is a JSON schema. Without `thinking`, the model's template decides. */
    fun chat(system: String? = null, tools: List<String> = emptyList(), thinking: Boolean? = null): Chat {
        val prompts = Prompts(manifest, system, tools.map(::tool), thinking)
        val mayThink = prompts.facts["thinking"]["markers"].exists && thinking != false
        return Chat(manifest, runner.value, media.value, prompts, mayThink)
    }

    /** With Whisper. `language` is a code such as "fr", and is detected if there is none. */
    fun transcribe(sound: Sound, language: String? = null, translate: Boolean = false) =
        recognizer.value.transcribe(sound, language, translate)

    /** `encode` gives a text's ids by `tokenizerFile`. ExecuTorch has no tokenizer that an app can call. */
    fun embed(text: String, promptName: String? = null, encode: (String) -> LongArray) =
        embedder.value.embed(text, promptName, encode)

    override fun close() = listOf(runner, media, recognizer, embedder).filter {
        it.isInitialized()
    }.forEach { it.value.close() }

    private fun <T : Closeable> part(task: String, load: () -> T) = lazy {
        if (manifest["task"].text !=
            task
        ) {
            throw EtkitException("This bundle is for ${manifest["task"].text}, not $task.")
        }
        settleThreads()
        load()
    }

    private fun tool(schema: String): Facts {
        val tool = runCatching { Facts.parse(schema) }.getOrNull()
        if (tool == null || !(tool["function"].orNull() ?: tool)["name"].exists) {
            throw EtkitException("A tool is not a JSON schema with a name: ${schema.take(60)}")
        }
        return tool
    }
}
