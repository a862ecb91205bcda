/// Text embeddings. Use it from one thread at a time.
public struct Embedder {
    /// In the mask: a token that the model reads, and leaves out of the embedding.
    private static let notPooled: Int64 = 2

    let manifest: Manifest
    let model: Program
    let encode: (String) throws -> [Int]

    /// `promptName` is one of the checkpoint's prompts, such as "query". A long text is cut at the context.
    public func embed(_ text: String, promptName: String? = nil) throws -> [Float] {
        let prompt = manifest.device.prompt
        let form = promptName ?? manifest.embedding?.defaultPromptName ?? ""
        guard let pieces = prompt.turns[form] else { throw EtkitError("This embedder has no prompt '\(form)'.") }
        let whole = pieces["before_text", default: ""] + manifest.normalized(text) + pieces["after_text", default: ""]
        var ids = try encode(whole).map(Int64.init)
        guard !ids.isEmpty else { throw EtkitError("The text has no tokens.") }
        if ids.count > manifest.limits.context {
            let closing = prompt.closingTokens?[form] ?? 0
            ids.removeSubrange(manifest.limits.context - closing..<ids.count - closing)
        }
        let unpooled = prompt.unpooledTokens?[form] ?? 0
        let mask = ids.indices.map { $0 < unpooled ? Self.notPooled : 1 }
        let shape = [1, ids.count]
        return try model.call("forward", [.integers(ids, shape: shape), .integers(mask, shape: shape)]).values
    }
}
