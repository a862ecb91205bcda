public struct Reply: Sendable {
    public enum FinishReason: Sendable {
        /// The model ended it. In the other cases it was cut short.
        case stop
        case length, context, cancelled
    }

    /// What the model says, without its thinking and its calls.
    public internal(set) var text: String
    public internal(set) var thinking: String?
    public internal(set) var toolCalls: [ToolCall] = []
    /// The calls of a model that writes them in another notation than JSON, for the app to parse.
    public internal(set) var unparsedCalls: [String] = []
    public internal(set) var malformedCalls: [MalformedCall] = []
    public internal(set) var finishReason = FinishReason.stop
    /// How many old turns were dropped for this reply.
    public internal(set) var trimmedTurns = 0
}

public struct ToolCall: Equatable, Sendable {
    public let name: String
    /// An object with every required argument. Their values are not checked.
    public let arguments: JSON
}

public struct MalformedCall: Sendable {
    public let text: String
    public let problem: String
}
