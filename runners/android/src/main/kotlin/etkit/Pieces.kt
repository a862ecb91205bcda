package etkit

import java.io.ByteArrayOutputStream

/** How a vocabulary writes a token's bytes. */
internal enum class Spelling {
    PLAIN,
    BYTE_LEVEL,
    SENTENCE_PIECE,
    ;

    fun bytesOf(token: String): ByteArray = when {
        this == BYTE_LEVEL && token.all(BYTES::contains) -> token.map(BYTES::getValue).toByteArray()
        this != SENTENCE_PIECE -> token.toByteArray()
        ONE_BYTE.matches(token) -> byteArrayOf(token.substring(3, 5).toInt(16).toByte())
        else -> token.replace('▁', ' ').toByteArray()
    }
}

private val ONE_BYTE = Regex("<0x[0-9A-F]{2}>")

// Byte-level BPE writes a printable byte as itself, and gives the others the characters from 256 on.
private val BYTES: Map<Char, Byte> =
    (0..255).partition { it in 33..126 || (it > 160 && it != 173) }.let { (printable, others) ->
        printable.associate { it.toChar() to it.toByte() } +
            others.mapIndexed { n, byte -> (256 + n).toChar() to byte.toByte() }
    }

/** A reply's text as its tokens arrive. A token may hold part of a character, or part of a stop text. */
internal class Pieces(private val stopTexts: List<String>) {
    private val bytes = ByteArrayOutputStream()
    private var whole = ""

    val hasStopped get() = stopTexts.any { it in whole }
    val text get() = whole.take(stopTexts.map(whole::indexOf).filter { it >= 0 }.minOrNull() ?: whole.length)

    fun add(token: ByteArray) {
        bytes.write(token)
        whole = bytes.toByteArray().decodeToString()
    }

    /** What no later token can change: without an unfinished character, or the start of a stop text or a marker. */
    fun settled(markers: List<String>): String {
        val sure = text.trimEnd('\uFFFD')
        val starts = (stopTexts + markers).flatMap { marker -> (1 until marker.length).map(marker::take) }
        return sure.dropLast(starts.filter(sure::endsWith).maxOfOrNull { it.length } ?: 0)
    }
}
