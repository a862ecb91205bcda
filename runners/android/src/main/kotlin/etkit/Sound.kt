package etkit

import kotlin.math.PI
import kotlin.math.ceil
import kotlin.math.cos
import kotlin.math.floor
import kotlin.math.roundToInt

private const val ZERO_CROSSINGS = 16 // on each side of the filter
private const val PASSED = 0.95 // of the lower rate's band

/** Samples from -1 to 1, with the channels interleaved. */
class Sound(val samples: FloatArray, val rate: Int, val channels: Int = 1) {
    init {
        require(rate > 0 && channels > 0 && samples.isNotEmpty()) { "A sound needs samples, a rate and a channel." }
    }

    val seconds get() = samples.size.toDouble() / channels / rate

    internal fun mono(wanted: Int): FloatArray {
        val mixed = FloatArray(samples.size / channels)
        for (index in 0 until mixed.size * channels) mixed[index / channels] += samples[index] / channels
        if (rate == wanted) return mixed
        val band = PASSED * minOf(1.0, wanted.toDouble() / rate)
        val reach = ceil(ZERO_CROSSINGS / band).toInt()
        val filters = HashMap<Long, DoubleArray>() // by where a new sample falls between two old ones
        return FloatArray((seconds * wanted).roundToInt()) { index ->
            val place = index.toLong() * rate
            val first = floor(place.toDouble() / wanted).toInt() - reach + 1
            val weights =
                filters.getOrPut(place % wanted) {
                    DoubleArray(2 * reach) { tap ->
                        val distance = first + tap - place.toDouble() / wanted
                        band * sinc(band * distance) * (1 + cos(PI * distance / reach)) / 2
                    }
                }
            var sum = 0.0
            for (tap in maxOf(0, -first) until minOf(weights.size, mixed.size - first)) {
                sum +=
                    weights[tap] * mixed[first + tap]
            }
            sum.toFloat()
        }
    }
}
