package etkit.android

import android.graphics.Bitmap
import etkit.Picture

/** The bitmap has to be upright, and not a hardware one. White goes behind what is transparent. */
fun Bitmap.toPicture(isLow: Boolean = false): Picture {
    val rgb = ByteArray(3 * width * height)
    val row = IntArray(width)
    for (top in 0 until height) {
        getPixels(row, 0, width, 0, top, width, 1)
        for (index in 0 until 3 * width) {
            val pixel = row[index / 3]
            val level = pixel shr (16 - index % 3 * 8) and 255
            rgb[3 * top * width + index] = (255 - (255 - level) * (pixel ushr 24) / 255).toByte()
        }
    }
    return Picture(rgb, width, height, isLow)
}
