package etkit

import java.io.Closeable
import java.io.File
import org.pytorch.executorch.EValue
import org.pytorch.executorch.Tensor

private const val NOT_POOLED = 2L // in the mask

internal class Embedder(folder: File, private val manifest: Facts) : Closeable {
    private val module = loadModule(File(folder, "model.pte"))
    private val prompt = manifest["device"]["prompt"]
    private val context = manifest["limits"]["context"].int

    @Synchronized
    fun embed(text: String, promptName: String?, encode: (String) -> LongArray): FloatArray {
        if (promptName != null && !manifest["embedding"]["prompts"][promptName].exists) {
            throw EtkitException("This embedder has no prompt '$promptName'.")
        }
        val form = promptName?.takeIf { prompt["turns"][it].exists }.orEmpty()
        val pieces = prompt["turns"][form]
        val ids = cut(encode(pieces["before_text"].text + manifest.normalized(text) + pieces["after_text"].text), form)
        val mask = LongArray(ids.size) { if (it < prompt["unpooled_tokens"][form].int) NOT_POOLED else 1 }
        val inputs = listOf(ids, mask).map { EValue.from(Tensor.fromBlob(it, shape(1, ids.size))) }
        return module.forward(*inputs.toTypedArray())[0].toTensor().dataAsFloatArray
    }

    override fun close() = module.close()

    private fun cut(ids: LongArray, form: String): LongArray {
        if (ids.isEmpty()) throw EtkitException("The text has no tokens.")
        if (ids.size <= context) return ids
        if (!manifest["embedding"]["cuts_long_texts"].isTrue) {
            throw EtkitException(
                "The text has over $context tokens. Shorten it.",
            )
        }
        val closing = prompt["closing_tokens"][form].int
        return ids.copyOf(context - closing) + ids.takeLast(closing)
    }
}
