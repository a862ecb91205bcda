import Foundation

struct JSONParser {
    /// A model that repeats "[" must not overflow the stack.
    private static let deepest = 64
    private static let numeric = Set("+-.0123456789Ee".utf8)
    private static let words: [(String, JSON)] = [("null", .null), ("true", true), ("false", false)]
    private static let escapes = Dictionary(uniqueKeysWithValues: zip(#""\/bfnrt"#.utf8, "\"\\/\u{8}\u{C}\n\r\t".utf8))

    private var rest: Bytes

    static func parse(_ text: Bytes) throws -> JSON {
        var parser = JSONParser(rest: text)
        let value = try parser.value(depth: 0)
        guard parser.rest.withoutLeadingSpace.isEmpty else { throw parser.expected("the end") }
        return value
    }

    /// Where each value of an object is. That leaves a tokenizer's megabytes of vocabulary unparsed.
    static func outline(_ text: Bytes) throws -> [String: Range<Int>] {
        var parser = JSONParser(rest: text)
        try parser.expect("{")
        let members = try parser.items(until: "}") { parser in
            let key = try parser.key()
            let start = parser.rest.startIndex
            parser.skipValue()
            return (key, start..<parser.rest.startIndex)
        }
        return Dictionary(members) { _, later in later }
    }

    private mutating func value(depth: Int) throws -> JSON {
        guard depth < Self.deepest else { throw expected("less nesting") }
        if take("{") {
            return .object(try items(until: "}") { JSON.Member(try $0.key(), try $0.value(depth: depth + 1)) })
        }
        if take("[") { return .array(try items(until: "]") { try $0.value(depth: depth + 1) }) }
        if take("\"") { return .string(try restOfString()) }
        if let (_, value) = Self.words.first(where: { take($0.0) }) { return value }
        let digits = rest.prefix(while: Self.numeric.contains).string
        guard let number = Double(digits) else { throw expected("a value") }
        rest = rest.dropFirst(digits.utf8.count)
        return Int(digits).map(JSON.integer) ?? .number(number)
    }

    private mutating func items<Item>(until end: String, _ item: (inout Self) throws -> Item) throws -> [Item] {
        if take(end) { return [] }
        var items = [try item(&self)]
        while take(",") { items.append(try item(&self)) }
        try expect(end)
        return items
    }

    private mutating func key() throws -> String {
        try expect("\"")
        let key = try restOfString()
        try expect(":")
        return key
    }

    private mutating func restOfString() throws -> String {
        var bytes: [UInt8] = []
        while let byte = rest.first, byte >= 32 {
            if rest.starts(with: "\\u".utf8) {
                bytes += try unicodeEscapes().utf8
                continue
            }
            rest = rest.dropFirst()
            if byte == UInt8(ascii: "\"") { return bytes.string }
            if byte != UInt8(ascii: "\\") {
                bytes.append(byte)
            } else if let letter = rest.popFirst(), let meant = Self.escapes[letter] {
                bytes.append(meant)
            } else {
                throw expected("an escape")
            }
        }
        throw expected("a closing quote")
    }

    /// All in a row, since a character can take two.
    private mutating func unicodeEscapes() throws -> String {
        var units: [UInt16] = []
        while rest.starts(with: "\\u".utf8) {
            guard let unit = UInt16(rest.dropFirst(2).prefix(4).string, radix: 16) else { throw expected("an escape") }
            units.append(unit)
            rest = rest.dropFirst(6)
        }
        return String(decoding: units, as: UTF16.self)
    }

    private mutating func skipValue() {
        let length = rest.withUnsafeBufferPointer { bytes in
            var (index, depth, isInString) = (0, 0, false)
            while index < bytes.count {
                switch bytes[index] {
                case UInt8(ascii: "\\"): index += 1
                case UInt8(ascii: "\""): isInString.toggle()
                case _ where isInString: break
                case UInt8(ascii: "{"), UInt8(ascii: "["): depth += 1
                case UInt8(ascii: ",") where depth == 0, UInt8(ascii: "}") where depth == 0: return index
                case UInt8(ascii: "}"), UInt8(ascii: "]"): depth -= 1
                default: break
                }
                index += 1
            }
            return index
        }
        rest = rest.dropFirst(length)
    }

    private mutating func take(_ text: String) -> Bool {
        rest = rest.withoutLeadingSpace
        guard rest.starts(with: text.utf8) else { return false }
        rest = rest.dropFirst(text.utf8.count)
        return true
    }

    private mutating func expect(_ text: String) throws {
        guard take(text) else { throw expected(text) }
    }

    private func expected(_ wanted: String) -> EtkitError {
        EtkitError("It is not JSON: expected \(wanted) before `\(rest.prefix(20).string)`.")
    }
}
