// Chat templates write JSON through Python, and a model knows it only with that spacing and those escapes.

import Foundation

extension JSON: CustomStringConvertible {
    enum Notation: String, Decodable {
        case json, python
    }

    public var description: String { written(in: .json) }

    func written(in notation: Notation, indent: Int? = nil, depth: Int = 0) -> String {
        let isPython = notation == .python

        func inner(_ value: JSON) -> String {
            value.written(in: notation, indent: indent, depth: depth + 1)
        }

        func listed(_ items: [String]) -> String {
            guard let indent, !items.isEmpty else { return items.joined(separator: ", ") }
            let outside = "\n" + String(repeating: " ", count: indent * depth)
            let inside = outside + String(repeating: " ", count: indent)
            return inside + items.joined(separator: "," + inside) + outside
        }

        switch self {
        case .null: return isPython ? "None" : "null"
        case .bool(let value): return isPython ? String(value).capitalized : String(value)
        case .integer(let value): return String(value)
        case .number(let value): return String(value)
        case .string(let text): return isPython ? Self.pythonLiteral(text) : "\"\(Self.escaped(text))\""
        case .array(let values): return "[\(listed(values.map(inner)))]"
        case .object(let members): return "{\(listed(members.map { "\(inner(.string($0.key))): \(inner($0.value))" }))}"
        }
    }

    /// The inside of a JSON string.
    static func escaped(_ text: String) -> String {
        let short: [Unicode.Scalar: String] = ["\"": "\\\"", "\u{8}": "\\b", "\u{C}": "\\f"]
        return text.unicodeScalars.map { scalar in
            if let escape = sharedEscapes[scalar] ?? short[scalar] { return escape }
            return scalar < " " ? String(format: "\\u%04x", scalar.value) : String(scalar)
        }.joined()
    }

    private static let sharedEscapes: [Unicode.Scalar: String] = ["\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"]

    private static func pythonLiteral(_ text: String) -> String {
        let scalars = text.unicodeScalars
        let quote: Unicode.Scalar = scalars.contains("'") && !scalars.contains("\"") ? "\"" : "'"
        let inside = scalars.map { $0 == quote ? "\\\(quote)" : sharedEscapes[$0] ?? printable($0) }
        return "\(quote)\(inside.joined())\(quote)"
    }

    private static func printable(_ scalar: Unicode.Scalar) -> String {
        let unseen: [Unicode.GeneralCategory] = [
            .control, .format, .privateUse, .unassigned, .lineSeparator, .paragraphSeparator, .spaceSeparator,
        ]
        guard scalar != " ", unseen.contains(scalar.properties.generalCategory) else { return String(scalar) }
        switch scalar.value {
        case ..<0x100: return String(format: "\\x%02x", scalar.value)
        case ..<0x10000: return String(format: "\\u%04x", scalar.value)
        default: return String(format: "\\U%08x", scalar.value)
        }
    }
}
