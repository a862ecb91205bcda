package etkit

import java.io.File
import java.text.SimpleDateFormat
import kotlin.math.abs
import kotlin.math.sqrt
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertTrue

/** Against what scripts/app_vectors.py wrote from transformers. */
class VectorsTest {
    private val folder = File(System.getProperty("vectors"))
    private val vectors = Facts.parse(File(folder, "vectors.json").readText())

    private fun each(kind: String, check: (Facts) -> Unit) {
        assertTrue(vectors[kind].items.isNotEmpty())
        vectors[kind].items.forEach(check)
    }

    private fun manifestOf(case: Facts) = readManifest(File(folder, case["bundle"].text))

    private fun promptsOf(case: Facts, thinking: Boolean? = null) =
        Prompts(manifestOf(case), case["system"].orNull()?.text, case["tools"].items, thinking) {
            SimpleDateFormat("yyyy-MM-dd").parse(case["day"].text)
        }

    @Test
    fun prompts() = each("prompts") { case ->
        val prompts = promptsOf(case, case["thinking"].orNull()?.isTrue)
        val history = History(prompts, 1024)
        val results = case["messages"].items.filter { it["role"].text == "tool" }.map { it["content"].text }
        for (message in case["messages"].items) {
            val text = message["content"].text
            when (message["role"].text) {
                "user" -> history.exchanges += Exchange(listOf(prompts.text(text)))
                "assistant" -> history.changeLast { it.copy(replies = listOf(Said(text, text))) }
                else -> history.changeLast { it.copy(results = listOf(results)) }
            }
        }
        assertEquals(listOf(Segment.Words(case["prompt"].text)), joined(history.segments()))
    }

    @Test
    fun replies() = each("replies") { case ->
        val shown = StringBuilder()
        val reader = ReplyReader(promptsOf(case), case["before"].text)
        val stream = ReplyStream(manifestOf(case), Spelling.PLAIN, reader, 1000, shown::append) {}
        case["said"].text.forEach { stream.add("$it") }
        val reply = stream.close()
        assertEquals(case["text"].text to case["text"].text, reply.text to "$shown")
        assertEquals(case["thinking"].orNull()?.text, reply.thinking)
        val calls = case["calls"].items.map { it["name"].text to it["arguments"].json }
        assertEquals(calls, reply.toolCalls.map { it.name to it.arguments })
        assertEquals(case["malformed"].int, reply.malformedCalls.size)
    }

    @Test
    fun anAnswerInUnclosedThinkingIsText() {
        val reader = ReplyReader(Prompts(readManifest(File(folder, "tagged")), null, emptyList(), null), "")
        assertEquals(Reply("At six."), reader.readStopped("<think>At six."))
    }

    @Test
    fun tiles() = each("tiles") { case ->
        val tiler = Tiler(manifestOf(case)["media"].items.first { it["modality"].text == "image" })
        val tiles = tiler.tiles(folder.picture(case["picture"], case["is_low"].isTrue)).mapNotNull { it.picture }
        assertEquals(
            case["tiles"].items.map {
                it["width"].int to it["height"].int
            },
            tiles.map { it.width to it.height },
        )
        for ((tile, expected) in tiles.zip(case["tiles"].items).filter { it.second["file"].exists }) {
            val errors = tile.rgb.zip(folder.picture(expected).rgb) { a, b ->
                abs(
                    a.toUByte().toInt() - b.toUByte().toInt(),
                )
            }
            assertTrue(errors.average() <= vectors["tile_error"].text.toDouble(), "${case.json}: ${errors.average()}")
        }
    }

    @Test
    fun samples() = each("samples") { case ->
        val found = folder.sound(case).mono(16000)
        val expected = File(folder, case["mono"].text).readFloats()
        assertEquals(expected.size, found.size)
        val error = sqrt(found.zip(expected) { a, b -> (a - b) * (a - b) }.average())
        assertTrue(error <= vectors["sample_error"].text.toDouble(), "${case.json}: $error")
    }

    @Test
    fun pieces() = each("pieces") { case ->
        val pieces = Pieces(case["stop_texts"].texts)
        for (token in case["tokens"].items) {
            pieces.add(Spelling.BYTE_LEVEL.bytesOf(token["spelt"].text))
            assertTrue(case["text"].text.startsWith(pieces.settled(emptyList())))
        }
        assertEquals(case["text"].text, pieces.text)
    }
}
