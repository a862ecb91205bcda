package etkit

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder

internal fun File.readFloats(): FloatArray {
    val floats = ByteBuffer.wrap(readBytes()).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
    return FloatArray(floats.remaining()).also(floats::get)
}

internal fun File.picture(facts: Facts, isLow: Boolean = false) =
    Picture(resolve(facts["file"].text).readBytes(), facts["width"].int, facts["height"].int, isLow)

internal fun File.sound(facts: Facts) =
    Sound(resolve(facts["file"].text).readFloats(), facts["rate"].int, facts["channels"].int)
