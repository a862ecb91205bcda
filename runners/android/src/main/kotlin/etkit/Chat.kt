package etkit

/** A reply is greedy at a temperature of 0. The default limit is 256 tokens, or 2,048 where the model may think. */
data class Options(val maxNewTokens: Int? = null, val temperature: Float = 0f, val onThinking: (String) -> Unit = {}) {
    init {
        require(temperature in 0f..1f) { "The stock runner takes a temperature from 0 to 1." }
        require((maxNewTokens ?: 1) > 0) { "maxNewTokens has to be 1 or more." }
    }
}

/** A conversation. Its calls block, so make them off the main thread. One that fails leaves it as it was. */
class Chat internal constructor(
    private val manifest: Facts,
    private val runner: LanguageRunner,
    private val media: Media,
    private val prompts: Prompts,
    private val mayThink: Boolean,
) {
    private val context = manifest["limits"]["stock_context"].int
    private val history = History(prompts, context)
    private var waitingCalls = 0

    @Volatile private var isCancelled = false

    /** `onText` gets the reply piece by piece, in whole characters. The media go before `text`. */
    fun send(
        text: String,
        pictures: List<Picture> = emptyList(),
        sounds: List<Sound> = emptyList(),
        options: Options = Options(),
        onText: (String) -> Unit = {},
    ): Reply = answer(options, onText) {
        if (text.isBlank() && pictures.isEmpty() && sounds.isEmpty()) throw EtkitException("The message is empty.")
        val contents = pictures.map(media::of) + sounds.map(media::of) + prompts.text(text)
        val thought = history.exchanges.lastOrNull()?.replies.orEmpty().any { it.whole != it.withoutThinking }
        if (thought && !history.keepsThinking) runner.owner = null
        history.exchanges += Exchange(contents)
        prompts.turn(contents, history.exchanges.size == 1)
    }

    /** One result for each of the last reply's `toolCalls`, in their order. */
    fun sendToolResults(results: List<String>, options: Options = Options(), onText: (String) -> Unit = {}): Reply =
        answer(options, onText) {
            if (results.isEmpty() || results.size != waitingCalls) {
                throw EtkitException("The last reply's calls: $waitingCalls. Give one result for each.")
            }
            history.changeLast { it.copy(results = it.results + listOf(results)) }
            prompts.results(results)
        }

    /** Ends the running reply at its next token, from any thread. What there is of it stays in the conversation. */
    fun cancel() {
        isCancelled = true
    }

    fun reset() = synchronized(runner) {
        history.exchanges = emptyList()
        waitingCalls = 0
        if (runner.owner === this) runner.owner = null
    }

    private fun answer(options: Options, onText: (String) -> Unit, add: () -> List<Segment>): Reply {
        isCancelled = false
        synchronized(runner) {
            val before = history.exchanges
            try {
                val added = add()
                val turns = history.exchanges.size
                val reply = generate(added, options, onText)
                waitingCalls = reply.toolCalls.size
                return reply.copy(trimmedTurns = turns - history.exchanges.size)
            } catch (error: Throwable) {
                history.exchanges = before
                runner.owner = null
                throw error
            }
        }
    }

    private fun generate(added: List<Segment>, options: Options, onText: (String) -> Unit): Reply {
        val limit = options.maxNewTokens ?: if (mayThink) 2048 else 256
        val reserve = minOf(limit, context / 4)
        val reader = ReplyReader(prompts, (added.last() as Segment.Words).text)
        val stream = ReplyStream(manifest, runner.spelling, reader, limit, onText, options.onThinking)
        val isFull = history.exchanges.size > 1 && history.positions(history.segments()) + reserve > context
        if (isFull) history.trim(reserve)
        var segments = if (runner.owner === this && !isFull) added else fromTheStart()
        runner.owner = null
        while (true) {
            runner.generate(segments, options.temperature) { token -> stream.add(token) { isCancelled } }
            if (stream.finish != null || history.exchanges.size == 1) break
            history.trim(stream.tokens + reserve)
            segments = fromTheStart() + Segment.Words(stream.text)
        }
        if (stream.tokens == 0 && stream.finish == null) {
            throw EtkitException("The message is too long for the context of $context positions. Shorten it.")
        }
        history.changeLast { it.copy(replies = it.replies + Said(stream.text, reader.withoutThinking(stream.text))) }
        if (stream.hasEndedWithTheCache) {
            runner.owner = this
            history.measure(runner.used)
        }
        return stream.close()
    }

    private fun fromTheStart(): List<Segment> {
        runner.reset()
        return history.segments()
    }
}
