package etkit

import kotlin.math.ceil

/** A user's turn, and all that followed it. It is kept or dropped whole. */
internal data class Exchange(
    val contents: List<Content>,
    /** After each reply but the last. */
    val results: List<List<String>> = emptyList(),
    val replies: List<Said> = emptyList(),
)

internal class Said(val whole: String, val withoutThinking: String)

/** The turns that are kept, and how many positions they take. */
internal class History(private val prompts: Prompts, private val context: Int) {
    val keepsThinking = prompts.facts["thinking"]["is_kept"].orNull()?.isTrue ?: true
    var exchanges = listOf<Exchange>()

    // The runner has no way to count a text's tokens, so they are estimated from the conversation so far.
    private var tokensPerByte = 0.3

    fun changeLast(change: (Exchange) -> Exchange) {
        exchanges = exchanges.dropLast(1) + change(exchanges.last())
    }

    fun segments(kept: List<Exchange> = exchanges): List<Segment> = kept.flatMapIndexed { index, exchange ->
        val rounds = listOf(prompts.turn(exchange.contents, index == 0)) + exchange.results.map(prompts::results)
        val dropsThinking = !keepsThinking && index < kept.lastIndex
        rounds.flatMapIndexed { number, prompt -> round(prompt, exchange.replies.getOrNull(number), dropsThinking) }
    }

    fun positions(segments: List<Segment>) = ceil(bytes(segments) * tokensPerByte).toInt() + encoded(segments)

    /** The whole conversation took so many positions. */
    fun measure(used: Int) {
        val segments = segments()
        tokensPerByte = (used - encoded(segments)).toDouble() / bytes(segments)
    }

    /** Drop at least one turn. So that this is rare, the others then take at most half of what `reserve` leaves. */
    fun trim(reserve: Int) {
        val wanted = (positions(segments(exchanges.takeLast(1))) + context - reserve) / 2
        do {
            exchanges = exchanges.drop(1)
        } while (exchanges.size > 1 && positions(segments()) > wanted)
    }

    private fun round(prompt: List<Segment>, said: Said?, dropsThinking: Boolean): List<Segment> {
        if (said == null) return prompt
        if (!dropsThinking) return prompt + Segment.Words(said.whole)
        val end = (prompt.last() as Segment.Words).text.removeSuffix(prompts.latestOnly)
        return prompt.dropLast(1) + Segment.Words(end + said.withoutThinking)
    }

    private fun bytes(segments: List<Segment>) = segments.filterIsInstance<Segment.Words>().sumOf {
        it.text.toByteArray().size
    }

    private fun encoded(segments: List<Segment>) = segments.filterIsInstance<Segment.Encoded>().sumOf { it.positions }
}
