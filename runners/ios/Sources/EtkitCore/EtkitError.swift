import Foundation

/// A bundle or an input that can't be used. ExecuTorch's own errors pass through as they are.
public struct EtkitError: LocalizedError, CustomStringConvertible {
    public let description: String

    public var errorDescription: String? { description }

    package init(_ description: String) {
        self.description = description
    }
}
