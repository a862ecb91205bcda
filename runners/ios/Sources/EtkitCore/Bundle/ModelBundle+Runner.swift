import Foundation

extension ModelBundle {
    /// A runner, and how the tokens that it gives are spelt.
    ///
    /// iOS's runners make an `NSString` of each token, which fails for one that holds part of a character. So they get
    /// a copy of the tokenizer that decodes nothing. Tekken's format has no way to say that.
    func loadRunner() throws -> (Runner, Spelling) {
        guard Set(manifest.methods.values).count == 1 else {
            throw EtkitError("The stock runner wants the encoders in model.pte. Export this bundle without --split.")
        }
        let (model, original) = (try file("model.pte"), try tokenizerFile())
        let isMultimodal = !manifest.media.isEmpty
        if original.lastPathComponent == "tekken.json" {
            return (try runtime.runner(model: model, tokenizer: original, isMultimodal: isMultimodal), .plain)
        }
        let copy = FileManager.default.temporaryDirectory.appendingPathComponent("etkit-\(UUID().uuidString).json")
        defer { try? FileManager.default.removeItem(at: copy) }
        let tokenizer = try TokenizerFile(original)
        try tokenizer.withoutDecoder().write(to: copy)
        return (try runtime.runner(model: model, tokenizer: copy, isMultimodal: isMultimodal), try tokenizer.spelling())
    }
}
