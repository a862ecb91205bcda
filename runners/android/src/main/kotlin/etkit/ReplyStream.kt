package etkit

/** One reply: takes its tokens, hands on its text and thinking, and says when it is over. */
internal class ReplyStream(
    manifest: Facts,
    private val spelling: Spelling,
    private val reader: ReplyReader,
    private val limit: Int,
    onText: (String) -> Unit,
    onThinking: (String) -> Unit,
) {
    private val stopTokens = manifest["stop_tokens"].entries.values.map { it.text }
    private val pieces = Pieces(manifest["stop_texts"].texts)
    private val shownText = Shown(onText)
    private val shownThinking = Shown(onThinking)

    val text get() = pieces.text
    var tokens = 0
        private set
    var finish: FinishReason? = null
        private set

    /** A stop token never reaches the cache. Any other last token is missing there, or has others after it. */
    var hasEndedWithTheCache = false
        private set

    /** Returns whether more tokens are wanted. The runner doesn't stop at a reply's first. */
    fun add(token: String, isCancelled: () -> Boolean = { false }): Boolean {
        hasEndedWithTheCache = finish == null && token in stopTokens
        if (finish != null) return false
        if (token !in stopTokens) {
            pieces.add(spelling.bytesOf(token))
            tokens += 1
            show(reader.read(pieces.settled(reader.markers).trimEnd()))
        }
        finish =
            when {
                token in stopTokens || pieces.hasStopped -> FinishReason.STOP
                isCancelled() -> FinishReason.CANCELLED
                tokens >= limit -> FinishReason.LENGTH
                else -> null
            }
        return finish == null
    }

    fun close(): Reply {
        val reply = if (finish == FinishReason.STOP) reader.readStopped(text) else reader.read(text)
        show(reply)
        return reply.copy(finishReason = finish ?: FinishReason.CONTEXT)
    }

    private fun show(reply: Reply) {
        shownThinking.upTo(reply.thinking.orEmpty())
        shownText.upTo(reply.text)
    }
}

private class Shown(private val onPiece: (String) -> Unit) {
    private var length = 0

    fun upTo(text: String) {
        if (text.length > length) onPiece(text.substring(length).also { length = text.length })
    }
}
