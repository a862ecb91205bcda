package etkit

import kotlin.math.PI
import kotlin.math.abs
import kotlin.math.roundToInt
import kotlin.math.sin

/** An upright picture, as three bytes for each pixel. With `isLow` it becomes one small tile, for a quick answer. */
class Picture(val rgb: ByteArray, val width: Int, val height: Int, val isLow: Boolean = false) {
    init {
        require(width > 0 && height > 0 && rgb.size.toLong() == 3L * width * height) {
            "`rgb` has to be 3 x width x height bytes."
        }
    }

    internal fun cropped(left: Int, top: Int, size: Size): Picture {
        val part = ByteArray(3 * size.area.toInt())
        for (row in 0 until size.height) {
            val start = 3 * ((top + row) * width + left)
            rgb.copyInto(part, 3 * row * size.width, start, start + 3 * size.width)
        }
        return Picture(part, size.width, size.height)
    }

    /** With the filter that the model was trained with. Android's own scaling has none of them, and aliases. */
    internal fun resized(size: Size, filter: Filter) =
        turnedWithRowsOf(size.width, filter).turnedWithRowsOf(size.height, filter)

    /** Each row is resampled, and becomes a column. */
    private fun turnedWithRowsOf(length: Int, filter: Filter): Picture {
        val result = ByteArray(3 * length * height)
        val scale = width.toDouble() / length
        val stretch = maxOf(scale, 1.0)
        for (place in 0 until length) {
            val centre = (place + 0.5) * scale
            val first = maxOf(0, (centre - filter.reach * stretch + 0.5).toInt())
            val end = minOf(width, (centre + filter.reach * stretch + 0.5).toInt())
            val weights = DoubleArray(end - first) { filter.weight(abs(first + it + 0.5 - centre) / stretch) }
            val total = weights.sum()
            for (index in 0 until 3 * height) {
                val start = 3 * (index / 3 * width + first) + index % 3
                var sum = 0.0
                for (tap in weights.indices) sum += weights[tap] * (rgb[start + 3 * tap].toInt() and 255)
                result[3 * place * height + index] = (sum / total).roundToInt().coerceIn(0, 255).toByte()
            }
        }
        return Picture(result, height, length)
    }
}

internal data class Size(val width: Int, val height: Int) {
    val area get() = width.toDouble() * height
    val longer get() = maxOf(width, height)
    val shorter get() = minOf(width, height)

    fun map(change: (Int) -> Number) = Size(change(width).toInt(), change(height).toInt())
}

internal enum class Filter(val reach: Double) {
    BILINEAR(1.0),
    BICUBIC(2.0),
    LANCZOS(3.0),
    ;

    fun weight(distance: Double) = when {
        distance >= reach -> 0.0
        this == BILINEAR -> 1 - distance
        this == LANCZOS -> sinc(distance) * sinc(distance / reach)
        distance < 1 -> (1.5 * distance - 2.5) * distance * distance + 1
        else -> ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    }
}

internal fun sinc(x: Double) = if (x == 0.0) 1.0 else sin(PI * x) / (PI * x)
