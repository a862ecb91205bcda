/// A reply's tokens so far, as text that ends where the reply does.
struct Draft {
    private let spelling: Spelling
    private let stopTokens: Set<String>
    private let stopTexts: [String]
    private var bytes: Bytes = []
    private var lastToken: Bytes = []
    private(set) var tokenCount = 0
    private(set) var isStopped = false
    /// The runner's cache has more than the reply.
    private(set) var isOverrun = false

    init(spelling: Spelling, stopTokens: Set<String>, stopTexts: [String]) {
        self.spelling = spelling
        self.stopTokens = stopTokens
        self.stopTexts = stopTexts
    }

    /// A character that was cut short is left out.
    var text: Bytes { bytes.wholeCharacters }

    /// What no further token can take back.
    var settledText: Bytes { isStopped ? text : text.droppingStart(of: stopTexts) }

    /// What the cache lacks of the reply. `nil` if no text can bring the cache in line with it.
    var uncached: String? {
        if isOverrun || text.count < bytes.count { return nil }
        if isStopped { return "" }
        return lastToken.first?.continuesCharacter == false ? lastToken.string : nil
    }

    mutating func add(_ token: String) {
        guard !isStopped else {
            isOverrun = true
            return
        }
        tokenCount += 1
        lastToken = spelling.bytes(of: token)
        isStopped = stopTokens.contains(token) || stopTokens.contains(lastToken.string)
        if isStopped { return }
        bytes += lastToken
        let reach = lastToken.count + (stopTexts.map(\.utf8.count).max() ?? 0)
        if let (before, _, _) = bytes.suffix(reach).split(at: stopTexts) {
            bytes = bytes[..<before.endIndex]
            isStopped = true
            isOverrun = true
        }
    }

    /// The text to send, for the model to go on from it. It has to write a half-finished character again.
    mutating func resume() -> String {
        bytes = text
        return bytes.string
    }
}
