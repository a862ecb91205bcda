/// Keeps a runner's cache in line with the history, and both within the context.
///
/// iOS's runners tell neither their position nor a text's tokens. So nothing is counted ahead: a runner goes on until
/// it finds the context full, and then old turns are dropped and the reply is taken up again.
final class Conversation {
    struct Request {
        let limit: Int
        let temperature: Double
        let isCancelled: () -> Bool
        let onText: (String) -> Void
        let onThinking: (String) -> Void
    }

    private let manifest: Manifest
    private let tools: [JSON]
    private let runner: Runner
    private let spelling: Spelling
    private var history: History
    /// What the cache lacks of the history. `nil` if it has to be filled again from its start.
    private var uncached: String? = ""
    /// A bound on the positions in use, which tells a full context from other failures.
    private var mostUsed = 0

    init(_ manifest: Manifest, _ prompter: Prompter, _ runner: Runner, _ spelling: Spelling) {
        self.manifest = manifest
        self.runner = runner
        self.spelling = spelling
        tools = prompter.tools
        history = History(prompter, keepsThinking: manifest.device.prompt.thinking?.isKept ?? true)
    }

    func reply(to turn: [TurnPart], _ request: Request) throws -> Reply {
        if history.hasPassingThinking { uncached = nil }
        return try reply(request) { try $0.add(turn) }
    }

    func reply(toResults results: [String], _ request: Request) throws -> Reply {
        try reply(request) { try $0.add(results: results) }
    }

    func reset() {
        history.clear()
        uncached = nil
    }

    /// Works on a copy of the history, so that a turn which fails leaves no trace and costs no earlier turn.
    private func reply(_ request: Request, adding add: (inout History) throws -> [Segment]) throws -> Reply {
        var history = history
        let added = try add(&history)
        let turnCount = history.turnCount
        let stream = ReplyStream(
            draft: Draft(
                spelling: spelling, stopTokens: Set(manifest.stopTokens.values), stopTexts: manifest.stopTexts),
            reader: ReplyReader(manifest.device.prompt, tools: tools, after: added.last?.text ?? ""),
            onText: request.onText, onThinking: request.onThinking)

        var prompt = try uncached.map { [.text($0)] + added } ?? restart(from: history)
        uncached = nil
        var reason = try generate(prompt, into: stream, request)
        while reason == .context, history.turnCount > 1 {
            history.trim()
            prompt = try restart(from: history) + [.text(stream.draft.resume())]
            reason = try generate(prompt, into: stream, request)
        }
        if reason == .context, stream.draft.tokenCount == 0 {
            throw EtkitError("The turn doesn't fit the context of \(manifest.limits.stockContext) positions.")
        }

        var (reply, said) = stream.finish(hasStopped: reason == .stop)
        reply.finishReason = reason
        reply.trimmedTurns = turnCount - history.turnCount
        history.add(reply: stream.draft.text.string, said: said)
        self.history = history
        return reply
    }

    private func restart(from history: History) throws -> [Segment] {
        runner.reset()
        mostUsed = 0
        return try history.wholePrompt()
    }

    private func generate(_ prompt: [Segment], into stream: ReplyStream, _ request: Request) throws
        -> Reply.FinishReason
    {
        let context = manifest.limits.stockContext
        let limit = min(request.limit - stream.draft.tokenCount, context)
        var isFull = false
        mostUsed += prompt.mostPositions
        do {
            try runner.generate(manifest.segments(of: prompt), limit: limit, temperature: request.temperature) {
                self.mostUsed += 1
                stream.add($0)
                // For each token anew, since a runner forgets a stop that comes before its second.
                if stream.draft.isStopped || request.isCancelled() { self.runner.stop() }
            }
        } catch {
            guard mostUsed >= context else { throw error }
            isFull = true
        }
        let reason = finishReason(of: stream.draft, request)
        uncached = isFull || reason == .context ? nil : stream.draft.uncached
        return reason
    }

    private func finishReason(of draft: Draft, _ request: Request) -> Reply.FinishReason {
        if draft.isStopped { return .stop }
        if request.isCancelled() { return .cancelled }
        // At the context's end, a runner may also return early with no error.
        return draft.tokenCount >= request.limit ? .length : .context
    }
}
