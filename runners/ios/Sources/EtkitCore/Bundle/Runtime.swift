// All that this target needs of ExecuTorch. The target Etkit supplies it.

import Foundation

package protocol Runtime {
    func program(_ file: URL) throws -> Program
    /// Reads the tokenizer's file before it returns.
    func runner(model: URL, tokenizer: URL, isMultimodal: Bool) throws -> Runner
}

/// A `.pte` file in a plain `Module`.
package protocol Program {
    /// A copy of the method's first output.
    func call(_ method: String, _ arguments: [Argument]) throws -> Floats
}

/// A stock runner, which only ever goes forward, or starts again. It throws when the context is full.
package protocol Runner {
    /// The last token that `onToken` gets doesn't reach the cache.
    func generate(_ segments: [Segment], limit: Int, temperature: Double, onToken: @escaping (String) -> Void) throws
    /// Has no effect before the second token of a call.
    func stop()
    func reset()
}

package struct Floats: Equatable {
    package let values: [Float]
    package let shape: [Int]

    package init(_ values: [Float], shape: [Int]) {
        self.values = values
        self.shape = shape
    }
}

package enum Argument: Equatable {
    case floats(Floats)
    case integers([Int64], shape: [Int])
    case bytes([UInt8], shape: [Int])
}

package enum Segment: Equatable {
    case text(String)
    case image(Floats, mostPositions: Int)
    case audio(Floats, mostPositions: Int)

    package var text: String? {
        if case .text(let text) = self { text } else { nil }
    }

    /// No token is shorter than a byte.
    var mostPositions: Int {
        switch self {
        case .text(let text): text.utf8.count
        case .image(_, let most), .audio(_, let most): most
        }
    }
}
