import Foundation

/// A folder that `etkit export` wrote. Each chat, recognizer and embedder loads the model for itself.
public struct ModelBundle {
    public let folder: URL
    let manifest: Manifest
    let runtime: Runtime

    package init(folder: URL, runtime: Runtime) throws {
        self.folder = folder
        self.runtime = runtime
        manifest = try Manifest.read(in: folder)
    }

    /// `tools` are JSON schemas, as in transformers. Without `thinking`, the model's template decides.
    public func chat(system: String? = nil, tools: [JSON] = [], thinking: Bool? = nil) throws -> Chat {
        guard manifest.task == "text-generation" else { throw wrongTask("a chat") }
        return try Chat(self, Prompter(manifest, system: system, tools: tools, thinking: thinking))
    }

    public func recognizer() throws -> Recognizer {
        guard let speech = manifest.speech else { throw wrongTask("transcription") }
        return try Recognizer(self, speech)
    }

    /// `encode` gives a text's ids by the file `tokenizerFile()`, and must add no special tokens.
    public func embedder(encode: @escaping (String) throws -> [Int]) throws -> Embedder {
        guard manifest.embedding != nil else { throw wrongTask("embeddings") }
        return Embedder(manifest: manifest, model: try program("model.pte"), encode: encode)
    }

    public func tokenizerFile() throws -> URL {
        let tokenizer = manifest.device.tokenizer
        guard let name = tokenizer.file else { throw EtkitError(tokenizer.notes.joined(separator: " ")) }
        return try file(name)
    }

    func program(_ name: String) throws -> Program {
        try runtime.program(file(name))
    }

    /// ExecuTorch reports a missing file only by a number.
    func file(_ name: String) throws -> URL {
        let file = folder.appendingPathComponent(name)
        guard FileManager.default.fileExists(atPath: file.path) else {
            throw EtkitError("\(folder.path) lacks \(name). Copy the bundle's whole folder into the app.")
        }
        return file
    }

    private func wrongTask(_ wanted: String) -> EtkitError {
        EtkitError("This bundle is for \(manifest.task), and not for \(wanted).")
    }
}
