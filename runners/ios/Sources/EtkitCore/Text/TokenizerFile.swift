import Foundation

/// How a vocabulary writes a token's bytes.
enum Spelling {
    /// Each byte as a printable character. Added tokens stand for themselves.
    case byteLevel(added: Set<String>)
    /// "▁" for a space, and such as "<0x0A>" for one byte.
    case sentencePiece(added: Set<String>)
    case plain

    func bytes(of token: String) -> Bytes {
        switch self {
        case .byteLevel(let added) where !added.contains(token):
            return Bytes(token.unicodeScalars.flatMap { Self.bytesByLetter[$0.value].map { [$0] } ?? Array($0.utf8) })
        case .sentencePiece(let added) where !added.contains(token):
            let isByte = token.utf8.count == 6 && token.hasPrefix("<0x") && token.hasSuffix(">")
            if isByte, let byte = UInt8(token.dropFirst(3).prefix(2), radix: 16) { return [byte] }
            return Bytes(token.unicodeScalars.flatMap { ($0 == "▁" ? " " : $0).utf8 })
        default:
            return token.bytes
        }
    }

    private static let bytesByLetter: [UInt32: UInt8] = {
        let printable: [UInt8] = Array(33...126) + Array(161...172) + Array(174...255)
        let others = (UInt8.min...UInt8.max).filter { !printable.contains($0) }
        let own = printable.map { (UInt32($0), $0) }
        return Dictionary(uniqueKeysWithValues: own + zip(UInt32(256)..., others))
    }()
}

/// A tokenizer in Hugging Face's JSON.
///
/// Foundation's JSON classes won't do here: as keys of a Swift dictionary, tokens that look alike would become one.
struct TokenizerFile {
    private let contents: Bytes
    private let outline: [String: Range<Int>]

    init(_ file: URL) throws {
        contents = Bytes(try Data(contentsOf: file))
        outline = try JSONParser.outline(contents)
    }

    func spelling() throws -> Spelling {
        let added = Set(try member("added_tokens")?.array?.compactMap { $0["content"]?.string } ?? [])
        let isByteLevel = try member("decoder")?.description.contains("\"ByteLevel\"") ?? false
        return isByteLevel ? .byteLevel(added: added) : .sentencePiece(added: added)
    }

    /// Each token's spelling by its id, without the added tokens.
    func vocabulary() throws -> [Int: String] {
        let members = try member("model")?["vocab"]?.members ?? []
        let pairs = members.compactMap { member in member.value.integer.map { ($0, member.key) } }
        return Dictionary(pairs) { first, _ in first }
    }

    /// The same file, but for its decoder: tokens then come out as the vocabulary spells them.
    func withoutDecoder() -> Data {
        guard let decoder = outline["decoder"] else { return Data(contents) }
        return Data(contents[..<decoder.lowerBound]) + Data("null".utf8) + Data(contents[decoder.upperBound...])
    }

    private func member(_ key: String) throws -> JSON? {
        try outline[key].map { try JSONParser.parse(contents[$0]) }
    }
}
