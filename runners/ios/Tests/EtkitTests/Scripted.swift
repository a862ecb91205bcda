// Stand-ins for ExecuTorch, which has no Swift API on Linux.

import Foundation

@testable import EtkitCore

struct RunnerFailure: Error {}

/// Says what it is told to, and keeps the habits of the stock runners' C++.
final class ScriptedRunner: Runner {
    /// The tokens to come. After them, the model ends its reply.
    var script: [String] = []
    var context = 1024
    /// The multimodal runner ends a reply quietly at the context's end. The text runner throws.
    var endsQuietly = false
    var isBroken = false
    private(set) var prompts: [[Segment]] = []
    private(set) var resets = 0
    private(set) var temperature: Double?
    private var cached: Bytes = []
    private var positions = 0
    private var isStopping = false

    var cache: String { cached.string }

    /// One token for each byte, in the spelling of a byte-level vocabulary.
    func willSay(_ text: String) {
        script = text.utf8.map { Self.letters[$0]! }
    }

    func generate(_ segments: [Segment], limit: Int, temperature: Double, onToken: @escaping (String) -> Void) throws {
        if isBroken { throw RunnerFailure() }
        prompts.append(segments)
        self.temperature = temperature
        for segment in segments {
            // Like a tokenizer, it needs fewer positions than a text has bytes.
            try store((segment.text ?? "[unit]").bytes, in: (segment.mostPositions + 1) / 2)
        }
        var token = next()
        onToken(token)
        // The first token is not checked for the end, and a stop during it is forgotten.
        isStopping = false
        for _ in 1..<limit {
            if endsQuietly, positions == context { return }
            try store(Spelling.byteLevel(added: []).bytes(of: token), in: 1)
            token = next()
            onToken(token)
            if isStopping || token == "<eos>" { return }
        }
    }

    func stop() { isStopping = true }

    func reset() {
        resets += 1
        cached = []
        positions = 0
    }

    private func next() -> String { script.isEmpty ? "<eos>" : script.removeFirst() }

    private func store(_ bytes: Bytes, in count: Int) throws {
        guard positions + count <= context else { throw RunnerFailure() }
        cached += bytes
        positions += count
    }

    private static let letters = Dictionary(
        (33..<324).map { String(Unicode.Scalar($0)!) }.compactMap { letter in
            let bytes = Spelling.byteLevel(added: []).bytes(of: letter)
            return bytes.count == 1 ? (bytes.first!, letter) : nil
        }, uniquingKeysWith: { _, later in later })
}

/// Every `.pte` file at once.
final class ScriptedProgram: Program {
    var answer: (_ method: String, _ arguments: [Argument]) -> Floats = { _, _ in Floats([0], shape: [1, 1, 1, 1]) }
    private(set) var calls: [(method: String, arguments: [Argument])] = []

    func call(_ method: String, _ arguments: [Argument]) throws -> Floats {
        calls.append((method, arguments))
        return answer(method, arguments)
    }
}

final class ScriptedRuntime: Runtime {
    let runner = ScriptedRunner()
    let program = ScriptedProgram()
    private(set) var tokenizer: (file: URL, contents: Data)?
    private(set) var isMultimodal = false

    func program(_ file: URL) throws -> Program { program }

    func runner(model: URL, tokenizer: URL, isMultimodal: Bool) throws -> Runner {
        self.tokenizer = (tokenizer, try Data(contentsOf: tokenizer))
        self.isMultimodal = isMultimodal
        return runner
    }
}
