package etkit

import java.text.SimpleDateFormat
import java.util.Date
import java.util.Locale
import kotlinx.serialization.json.JsonPrimitive

/** What one call of the runner takes. */
internal sealed interface Segment {
    data class Words(val text: String) : Segment

    /** An encoder's input: a tile, or a stretch of sound. */
    class Encoded(val values: FloatArray, val shape: List<Int>, val positions: Int) : Segment
}

/** A part of a message, ready for the prompt. Its `kind` is "text", or an encoder's modality. */
internal class Content(val kind: String, val segments: List<Segment>)

/** A conversation's prompts, from the pieces in etkit.json. */
internal class Prompts(
    private val manifest: Facts,
    private val system: String?,
    val tools: List<Facts>,
    thinking: Boolean?,
    private val today: () -> Date = ::Date,
) {
    val facts = manifest["device"]["prompt"]
    private val forms = facts["turns"].entries + formsFor(thinking)

    /** The end of a prompt, which the prompts of earlier replies lack. */
    val latestOnly get() = forms["reply"]?.get("latest_only")?.orNull()?.text.orEmpty()

    init {
        if (tools.isNotEmpty() && !facts["tools"].exists) throw EtkitException("This bundle takes no tools.")
    }

    fun text(text: String) = Content("text", listOf(Segment.Words(manifest.normalized(text))))

    /** A user's turn, which ends with a text. */
    fun turn(contents: List<Content>, isFirst: Boolean): List<Segment> {
        val kinds = contents.map { it.kind }
        val pieces = kinds.associateWith { piecesOf(formName(isFirst, it)) }
        val first = pieces.getValue(kinds.first())
        val opening = preamble(first) + first.getValue(if (kinds.first() == "text") "before_text" else "before_media")
        val segments = mutableListOf<Segment>(Segment.Words(opening))
        contents.forEachIndexed { index, content ->
            if (index > 0) segments += Segment.Words(between(kinds[index - 1], content.kind, pieces))
            segments += content.segments
        }
        val last = pieces.getValue(kinds.lastOrNull { it != "text" } ?: "text")
        return segments + Segment.Words(last.getValue("after_text"))
    }

    fun results(results: List<String>): List<Segment> {
        val pieces = piecesOf("results")
        val isEscaped = facts["tools"]["escapes_results"].isTrue
        val texts = results.map { if (isEscaped) JsonPrimitive(it).toString().removeSurrounding("\"") else it }
        val joined = manifest.normalized(texts.joinToString(pieces.getValue("between_results")))
        return listOf(Segment.Words(pieces.getValue("before_results") + joined + pieces.getValue("after_results")))
    }

    private fun formsFor(thinking: Boolean?): Map<String, Facts> {
        if (thinking == null) return emptyMap()
        val choice = if (thinking) "on" else "off"
        if (!facts["thinking"][choice].exists && thinking != facts["thinking"]["markers"].exists) {
            throw EtkitException("This model's thinking can't be switched $choice. Leave the option out.")
        }
        return facts["thinking"][choice].entries
    }

    private fun formName(isFirst: Boolean, kind: String): String {
        val extras = mutableListOf<String>()
        if (isFirst && !system.isNullOrEmpty()) extras += "system"
        if (isFirst && tools.isNotEmpty()) extras += "tools"
        if (kind != "text") extras += if (manifest["media"].items[0]["modality"].text == kind) "media" else kind
        val start = if (isFirst) "first" else "later"
        return if (extras.isEmpty()) start else extras.joinToString("_and_", "${start}_with_")
    }

    private fun piecesOf(form: String): Map<String, String> {
        val pieces = forms[form]?.entries.orEmpty()
        if (pieces.isEmpty()) throw EtkitException("This model has no turn of the form $form.")
        return pieces.mapValues { dated(it.value.text) }
    }

    private fun dated(piece: String) = facts["dates"].entries.entries.fold(piece) { text, (marker, date) ->
        text.replace(marker, SimpleDateFormat(date["pattern"].text, Locale.US).format(today()))
    }

    private fun preamble(pieces: Map<String, String>): String {
        val message = pieces["before_system"]?.plus(system).orEmpty()
        val beforeTools = pieces["before_tools"] ?: return manifest.normalized(message)
        val listing = facts["tools"]["listing"]
        val listed = beforeTools + Notation(listing).listed(tools.map { it.json })
        return manifest.normalized(if (listing["before_system"].isTrue) listed + message else message + listed)
    }

    /** What closes a part of one kind, and what opens the next. */
    private fun between(before: String, after: String, pieces: Map<String, Map<String, String>>): String {
        fun piece(kind: String, name: String) = pieces.getValue(kind).getValue(name)

        if (before == after && after != "text") return piece(before, "between_media")
        val closing = if (before == "text") "" else piece(before, "before_text")
        if (after == "text") return closing
        val start = piece(after, "before_media")
        return closing + start.removePrefix(start.commonPrefixWith(piece("text", "before_text")))
    }
}
