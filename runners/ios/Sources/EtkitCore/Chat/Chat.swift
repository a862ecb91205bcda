import Foundation

/// A conversation with a model. Sending blocks until the reply is whole, so do it off the main thread.
///
/// The callbacks run on the thread that sends. While a reply is under way, only `cancel` may be called.
public final class Chat: @unchecked Sendable {
    public enum Part: Sendable {
        case text(String)
        /// With `isLowDetail` it is one tile, which is quicker and loses small print.
        case picture(Picture, isLowDetail: Bool = false)
        case sound(Sound)
    }

    public struct Options {
        public var maxNewTokens: Int
        /// From 0, which takes the likeliest token, to 1.
        public var temperature: Double
        /// Gets the reply's `thinking` in pieces. As a second closure of `send`, it would take the trailing one.
        public var onThinking: (String) -> Void

        public init(
            maxNewTokens: Int = .max, temperature: Double = 0, onThinking: @escaping (String) -> Void = { _ in }
        ) {
            self.maxNewTokens = maxNewTokens
            self.temperature = temperature
            self.onThinking = onThinking
        }
    }

    private let manifest: Manifest
    private let conversation: Conversation
    private let preparer: MediaPreparer
    private var lastReply: Reply?
    private let lock = NSLock()
    private var isBusy = false
    private var isCancelled = false

    init(_ bundle: ModelBundle, _ prompter: Prompter) throws {
        manifest = bundle.manifest
        let (runner, spelling) = try bundle.loadRunner()
        conversation = Conversation(manifest, prompter, runner, spelling)
        preparer = MediaPreparer(bundle)
    }

    /// Pictures and then sounds go before the text. `onText` gets the reply's `text` in pieces of whole characters.
    @discardableResult
    public func send(
        _ text: String, pictures: [Picture] = [], sounds: [Sound] = [], options: Options = Options(),
        onText: @escaping (String) -> Void = { _ in }
    ) throws -> Reply {
        let parts = pictures.map { Part.picture($0) } + sounds.map(Part.sound) + [.text(text)]
        return try send(parts, options: options, onText: onText)
    }

    /// A turn with its parts in any order.
    @discardableResult
    public func send(
        _ parts: [Part], options: Options = Options(),
        onText: @escaping (String) -> Void = { _ in }
    ) throws -> Reply {
        try reply(options, onText) { request in
            var turn = try parts.map(prepared)
            // A text, if only an empty one, is what closes a picture or a sound.
            if turn.last.map({ $0.modality != nil }) ?? true { turn.append(try prepared(.text(""))) }
            return try conversation.reply(to: turn, request)
        }
    }

    /// One result for each call of the last reply, in their order.
    @discardableResult
    public func sendToolResults(
        _ results: [String], options: Options = Options(),
        onText: @escaping (String) -> Void = { _ in }
    ) throws -> Reply {
        try reply(options, onText) { request in
            let calls = lastReply?.toolCalls.count ?? 0
            // Only the app knows how many calls an unparsed text holds.
            let isCountFree = lastReply?.unparsedCalls.isEmpty == false
            guard !results.isEmpty, isCountFree || results.count == calls else {
                throw EtkitError("The model's calls: \(calls). Results for them: \(results.count). Give one for each.")
            }
            return try conversation.reply(toResults: results, request)
        }
    }

    /// Ends the reply that is under way, from any thread. It stays in the conversation as far as it got.
    public func cancel() {
        lock.withLock { isCancelled = true }
    }

    /// Forgets every turn. The system message and the tools stay.
    public func reset() throws {
        try alone {
            conversation.reset()
            lastReply = nil
        }
    }

    private func prepared(_ part: Part) throws -> TurnPart {
        switch part {
        case .text(let text):
            TurnPart(modality: nil, segments: [.text(manifest.normalized(text))])
        case .picture(let picture, let isLowDetail):
            TurnPart(modality: .image, segments: try preparer.segments(of: picture, isLowDetail: isLowDetail))
        case .sound(let sound):
            TurnPart(modality: .audio, segments: try preparer.segments(of: sound))
        }
    }

    private func reply(
        _ options: Options, _ onText: @escaping (String) -> Void,
        by generate: (Conversation.Request) throws -> Reply
    ) throws -> Reply {
        guard options.maxNewTokens > 0, (0...1).contains(options.temperature) else {
            throw EtkitError("maxNewTokens has to be at least 1, and temperature from 0 to 1.")
        }
        let request = Conversation.Request(
            limit: options.maxNewTokens, temperature: options.temperature,
            isCancelled: { self.lock.withLock { self.isCancelled } }, onText: onText, onThinking: options.onThinking)
        return try alone {
            let reply = try generate(request)
            lastReply = reply
            return reply
        }
    }

    /// Refuses a second caller. Waiting would hang one that calls from a callback.
    private func alone<Result>(_ work: () throws -> Result) throws -> Result {
        try lock.withLock {
            if isBusy { throw EtkitError("A reply is under way. Cancel it, and wait for `send` to return.") }
            isBusy = true
            isCancelled = false
        }
        defer { lock.withLock { isBusy = false } }
        return try work()
    }
}
