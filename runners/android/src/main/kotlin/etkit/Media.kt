package etkit

import java.io.Closeable
import java.io.File
import org.pytorch.executorch.EValue
import org.pytorch.executorch.Module
import org.pytorch.executorch.Tensor

/** Pictures and sounds through the bundle's preprocessors, to what its encoders take. */
internal class Media(private val folder: File, private val manifest: Facts) : Closeable {
    private val preprocessors = mutableMapOf<String, Module>()

    fun of(picture: Picture): Content {
        val medium = medium("image")
        val segments =
            Tiler(medium).tiles(picture).flatMap { tile ->
                listOf(Segment.Words(tile.before)) +
                    tile.picture?.let { prepared(medium, inputsOf(it, medium)) }.orEmpty()
            }
        return Content("image", segments)
    }

    fun of(sound: Sound): Content {
        val medium = medium("audio")
        val longest = medium["audio"]["max_seconds"].int
        if (sound.seconds > longest) throw EtkitException("The sound is longer than $longest s. Cut it.")
        val samples = sound.mono(medium["audio"]["sample_rate"].int)
        return Content("audio", prepared(medium, listOf(Tensor.fromBlob(samples, shape(samples.size)))))
    }

    override fun close() = preprocessors.values.forEach(Module::close)

    private fun medium(modality: String) = manifest["media"].items.find { it["modality"].text == modality }
        ?: throw EtkitException("This bundle has no $modality encoder.")

    private fun inputsOf(tile: Picture, medium: Facts): List<Tensor> {
        val cell =
            medium["cell"].orNull()?.int
                ?: return listOf(Tensor.fromBlobUnsigned(tile.rgb, shape(tile.height, tile.width, 3)))
        val frames = medium["video"]["frames_per_unit"].orNull()?.int ?: 1 // a picture stands for each
        val bytes = List(frames) { tile.rgb }.reduce(ByteArray::plus)
        return listOf(
            Tensor.fromBlobUnsigned(bytes, shape(frames, tile.width * tile.height / (cell * cell), cell * cell * 3)),
            Tensor.fromBlob(shape(tile.width / cell), shape(1)),
        )
    }

    /** A segment for each entry of the result's first axis. */
    private fun prepared(medium: Facts, inputs: List<Tensor>): List<Segment> {
        val name = medium["preprocessor"].text
        val module = preprocessors.getOrPut(name) { loadModule(File(folder, name)) }
        val result = module.forward(*inputs.map(EValue::from).toTypedArray())[0].toTensor()
        val values = result.dataAsFloatArray // a copy: the tensor is valid only until the module's next call
        val shape = result.shape().map(Long::toInt)
        val axis = medium["variable_axis"].orNull()?.int
        val most = medium["tokens_per_unit"].int
        val positions = if (axis == null) most else most * shape[axis] / medium["unit_shape"].items[axis].int
        val size = values.size / shape[0]
        return List(shape[0]) { Segment.Encoded(values.copyOfRange(it * size, (it + 1) * size), shape, positions) }
    }
}

internal fun shape(vararg sizes: Int) = LongArray(sizes.size) { sizes[it].toLong() }
