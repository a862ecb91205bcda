package etkit

import java.io.Closeable
import java.io.File
import org.pytorch.executorch.ExecutorchRuntimeException
import org.pytorch.executorch.extension.llm.LlmCallback
import org.pytorch.executorch.extension.llm.LlmModule

private val BYTE_LEVEL_DECODER = Regex("\"decoder\"\\s*:\\s*\\{[^}]*\"ByteLevel\"")

/** ExecuTorch's stock runner for one bundle. It has one cache, which holds the conversation of `owner`. */
internal class LanguageRunner(folder: File, manifest: Facts) : Closeable {
    private val isMultimodal = manifest["media"].items.isNotEmpty()
    private val context = manifest["limits"]["stock_context"].int
    private val longest = manifest["limits"]["max_input_length"].int
    private val special = manifest["device"]["prompt"]["special_tokens"].texts.map(Regex::escape)
    private val uncut = Regex((special + "(?<=\\S)(?= )").joinToString("|"))
    private val module: LlmModule

    val spelling: Spelling
    var owner: Any? = null

    /** How many positions the cache holds. */
    var used = 0
        private set

    init {
        if (manifest["recipe"]["split"].isTrue) throw EtkitException("This bundle is split. Export it without --split.")
        val given = File(folder, manifest["device"]["tokenizer"]["file"].text)
        val text = if (given.name.endsWith("tekken.json")) null else given.readText()
        spelling =
            when {
                text == null -> Spelling.PLAIN
                BYTE_LEVEL_DECODER.containsMatchIn(text) -> Spelling.BYTE_LEVEL
                else -> Spelling.SENTENCE_PIECE
            }
        // The runner holds pieces back until they are UTF-8, so one bad byte would withhold the rest of a reply. Without
        // a decoder it hands over every token as the vocabulary spells it. Of two equal keys, its parser takes the last.
        val undecoded = text?.let { File.createTempFile("tokenizer", ".json") }
        try {
            undecoded?.writeText(text.substringBeforeLast('}') + ", \"decoder\": null}")
            val type = if (isMultimodal) LlmModule.MODEL_TYPE_MULTIMODAL else LlmModule.MODEL_TYPE_TEXT
            module = LlmModule(type, File(folder, "model.pte").path, (undecoded ?: given).path, 0f)
            module.load()
        } finally {
            undecoded?.delete()
        }
    }

    fun reset() {
        module.resetContext()
        used = 0
    }

    /** `onToken` returns whether to go on. This also returns when the context is full. */
    fun generate(segments: List<Segment>, temperature: Float, onToken: (String) -> Boolean) {
        var failure: Throwable? = null // which must not pass through the native code
        val callback =
            object : LlmCallback {
                override fun onResult(result: String) {
                    val outcome = runCatching { failure == null && onToken(result) }.onFailure { failure = it }
                    if (!outcome.getOrDefault(false)) module.stop()
                }

                override fun onStats(stats: String) {
                    val counts = Facts.parse(stats)
                    used =
                        (if (isMultimodal) 0 else used) + counts["prompt_tokens"].int + counts["generated_tokens"].int
                }
            }
        val calls = joined(segments).flatMap {
            if (isMultimodal &&
                it is Segment.Words
            ) {
                divided(it.text)
            } else {
                listOf(it)
            }
        }
        val outcome =
            runCatching {
                calls.dropLast(1).forEach(::prefill)
                module.generate((calls.last() as Segment.Words).text, context, callback, false, temperature, 0, 0)
            }
        failure?.let { throw it }
        // A position past the context is the one error that a checked bundle's call has.
        outcome.exceptionOrNull()?.let { if (it !is ExecutorchRuntimeException) throw it }
    }

    override fun close() = module.close()

    private fun prefill(segment: Segment) {
        when (segment) {
            is Segment.Words -> module.prefillPrompt(segment.text)
            is Segment.Encoded ->
                if (segment.shape.size == 4) {
                    module.prefillImages(segment.values, segment.shape[3], segment.shape[2], segment.shape[1])
                } else {
                    module.prefillAudio(segment.values, 1, segment.shape[1], segment.shape[2])
                }
        }
    }

    /** The multimodal runner doesn't divide a text. Each part has no more bytes than a call takes tokens. */
    private fun divided(text: String): List<Segment> {
        val edges = uncut.findAll(text).flatMap { sequenceOf(it.range.first, it.range.last + 1) }.toList() + text.length
        val parts = mutableListOf<Segment>()
        var start = 0
        while (start < text.length) {
            val fitting = text.substring(start).take(longest).toByteArray().take(longest).toByteArray().decodeToString()
            val token = uncut.matchAt(text, start)?.value.orEmpty() // however long, it is one token
            val limit = start + maxOf(fitting.removeSuffix("\uFFFD").length, token.length, 1)
            val stop = edges.lastOrNull { it in start + 1..limit } ?: limit
            parts += Segment.Words(text.substring(start, stop))
            start = stop
        }
        return parts
    }
}

/** Neighbouring texts as one, which is how they are tokenized. */
internal fun joined(segments: List<Segment>): List<Segment> {
    val result = mutableListOf<Segment>()
    for (segment in segments) {
        val last = result.lastOrNull()
        if (last is Segment.Words && segment is Segment.Words) {
            result[result.lastIndex] = Segment.Words(last.text + segment.text)
        } else {
            result += segment
        }
    }
    return result
}
