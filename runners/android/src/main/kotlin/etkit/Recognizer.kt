package etkit

import java.io.Closeable
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlin.math.abs
import org.pytorch.executorch.extension.asr.AsrModule
import org.pytorch.executorch.extension.asr.AsrTranscribeConfig

private const val TRANSLATING = 1_000_000 // added to a language's token
private const val SILENT = 1e-3f
private val MARKER = Regex("<\\|[^|]*\\|>")

/** Whisper, on ExecuTorch's speech runner. */
internal class Recognizer(folder: File, manifest: Facts) : Closeable {
    private val speech = manifest["speech"]
    private val rate = speech["sample_rate"].int
    private val longest = manifest["limits"]["context"].int - 1L
    private val module =
        listOf("model.pte", manifest["device"]["tokenizer"]["file"].text, speech["preprocessor"].text)
            .map { File(folder, it).path }
            .let { (model, tokenizer, preprocessor) -> AsrModule(model, tokenizer, null, preprocessor) }

    @Synchronized
    fun transcribe(sound: Sound, language: String?, translate: Boolean): String {
        val config = AsrTranscribeConfig(longest, 0f, startToken(language, translate).toLong())
        val file = File.createTempFile("sound", ".wav") // the runner takes nothing else
        try {
            // The model makes up words for silence.
            val heard = windows(sound.mono(rate)).filter { window -> window.any { abs(it) > SILENT } }
            return heard.joinToString("") {
                module.transcribe(file.apply { writeBytes(wav(it)) }.path, config)
            }.replace(MARKER, "").trim()
        } finally {
            file.delete()
        }
    }

    override fun close() = module.close()

    private fun startToken(language: String?, translate: Boolean): Int {
        val isEnglishOnly = speech["languages"].entries.isEmpty()
        if (language == null || (isEnglishOnly && language == "en")) {
            return (speech["tasks"]["translate"].orNull()?.takeIf { translate } ?: speech["start_token"]).int
        }
        val token =
            speech["languages"][language].orNull() ?: throw EtkitException("This model has no language '$language'.")
        return token.int + if (translate) TRANSLATING else 0
    }

    /** Each ends at the quietest tenth of a second in its last quarter, so that no word is cut. */
    private fun windows(samples: FloatArray) = sequence {
        val size = rate * speech["window_seconds"].int
        val step = rate / 10
        var start = 0
        while (samples.size - start > size) {
            val moments = start + size * 3 / 4..start + size - step step step
            val end = moments.minBy { at -> (at until at + step).sumOf { abs(samples[it]).toDouble() } } + step / 2
            yield(samples.copyOfRange(start, end))
            start = end
        }
        yield(samples.copyOfRange(start, samples.size))
    }

    private fun wav(samples: FloatArray): ByteArray {
        val size = 2 * samples.size
        val bytes = ByteBuffer.allocate(44 + size).order(ByteOrder.LITTLE_ENDIAN)
        bytes.put("RIFF".toByteArray()).putInt(36 + size)
        bytes.put("WAVEfmt ".toByteArray()).putInt(16)
        bytes.putShort(1).putShort(1) // integers, in one channel
        bytes.putInt(rate).putInt(2 * rate)
        bytes.putShort(2).putShort(16)
        bytes.put("data".toByteArray()).putInt(size)
        samples.forEach { bytes.putShort((it.coerceIn(-1f, 1f) * Short.MAX_VALUE).toInt().toShort()) }
        return bytes.array()
    }
}
