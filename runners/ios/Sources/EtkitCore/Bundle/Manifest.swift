import Foundation

/// What an app needs of etkit.json. etkit's docs/apps.md describes the keys.
struct Manifest: Decodable {
    struct Limits: Decodable {
        let context: Int
        let stockContext: Int
        let maxInputLength: Int
    }

    struct Device: Decodable {
        let tokenizer: Tokenizer
        let prompt: PromptPieces
    }

    struct Tokenizer: Decodable {
        let file: String?
        let notes: [String]
        let normalize: UnicodeForm?
    }

    struct Speech: Decodable {
        let sampleRate: Int
        let windowSeconds: Int
        let preprocessor: String
        let startToken: Int
        let endToken: Int
        let languages: [String: Int]
        let tasks: [String: Int]
        let language: String?
        let task: String
    }

    struct Embedding: Decodable {
        let defaultPromptName: String?
    }

    let task: String
    let methods: [String: String]
    let stopTokens: [String: String]
    let stopTexts: [String]
    let limits: Limits
    let media: [Medium]
    let speech: Speech?
    let embedding: Embedding?
    let device: Device

    static func read(in folder: URL) throws -> Manifest {
        guard let data = try? Data(contentsOf: folder.appendingPathComponent("etkit.json")) else {
            throw EtkitError("\(folder.path) has no etkit.json. Give the folder that `etkit export` wrote.")
        }
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        do {
            try decoder.decode(Header.self, from: data).check()
            return try decoder.decode(Manifest.self, from: data)
        } catch let error as DecodingError {
            throw EtkitError("The etkit.json in \(folder.path) is damaged: \(error)")
        }
    }

    /// The text as the bundle's tokenizer has to get it.
    func normalized(_ text: String) -> String {
        // The runners take C strings, so a NUL would cut off the rest of the prompt.
        let whole = text.utf8.filter { $0 != 0 }.string
        return device.tokenizer.normalize?.apply(to: whole) ?? whole
    }
}

/// Enough of any manifest to say why the rest can't be read.
private struct Header: Decodable {
    struct Anything: Decodable {}

    static let knownVersion = 2

    let formatVersion: Int
    let device: Anything?

    func check() throws {
        guard formatVersion == Self.knownVersion else {
            throw EtkitError(
                "This bundle has format \(formatVersion), and this package reads format \(Self.knownVersion). "
                    + "Export it with the etkit that the package came with.")
        }
        guard device != nil else { throw EtkitError("This bundle was not exported for ExecuTorch.") }
    }
}

enum UnicodeForm: String, Decodable {
    case nfc = "NFC"
    case nfd = "NFD"
    case nfkc = "NFKC"
    case nfkd = "NFKD"

    func apply(to text: String) -> String {
        switch self {
        case .nfc: text.precomposedStringWithCanonicalMapping
        case .nfd: text.decomposedStringWithCanonicalMapping
        case .nfkc: text.precomposedStringWithCompatibilityMapping
        case .nfkd: text.decomposedStringWithCompatibilityMapping
        }
    }
}
