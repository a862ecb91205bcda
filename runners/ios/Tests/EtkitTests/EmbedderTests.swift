import XCTest

@testable import EtkitCore

final class EmbedderTests: BundleTestCase {
    private let form: JSON = ["before_text": "[Q:", "after_text": "]"]

    private func ids(_ text: String) -> Argument {
        .integers(text.utf8.map(Int64.init), shape: [1, text.utf8.count])
    }

    private func embedder(with edits: [String: JSON] = [:]) throws -> Embedder {
        try open("embedder", with: edits).embedder { $0.utf8.map(Int.init) }
    }

    func testTheDefaultPromptGoesBeforeTheText() throws {
        let embedder = try embedder()
        program.answer = { _, _ in Floats([0.6, 0.8], shape: [1, 2]) }
        XCTAssertEqual(try embedder.embed("fog"), [0.6, 0.8])
        XCTAssertEqual(program.calls[0].arguments[0], ids("<bos>Text: fog"))
        _ = try embedder.embed("fog", promptName: "query")
        XCTAssertEqual(program.calls[1].arguments[0], ids("<bos>Find: fog"))
        assertRefused(try embedder.embed("fog", promptName: "poem"), saying: "no prompt 'poem'")
    }

    func testALongTextKeepsItsClosingTokensAndItsPromptIsNotPooled() throws {
        let embedder = try embedder(with: [
            "limits.context": 6, "device.prompt.turns.query": form, "device.prompt.closing_tokens.query": 1,
            "device.prompt.unpooled_tokens.query": 3,
        ])
        _ = try embedder.embed("ferry", promptName: "query")
        XCTAssertEqual(program.calls[0].arguments, [ids("[Q:fe]"), .integers([2, 2, 2, 1, 1, 1], shape: [1, 6])])
    }

    func testATextWithoutTokensIsRefused() throws {
        assertRefused(try open("embedder").embedder { _ in [] }.embed(""), saying: "no tokens")
    }
}
