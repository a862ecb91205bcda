import XCTest

@testable import EtkitCore

extension ModelBundle {
    /// The examples find this one before Etkit's, which has ExecuTorch behind it.
    init(folder: URL) throws {
        let runtime = ScriptedRuntime()
        runtime.runner.script = ["A", "Ġfig"]
        // As logits, these choose the token 1.
        runtime.program.answer = { _, _ in Floats([0.6, 0.8], shape: [1, 1, 1, 2]) }
        try self.init(folder: folder, runtime: runtime)
    }
}

final class ExampleTests: BundleTestCase {
    func testEachChatStreamsItsReply() throws {
        var pieces: [String] = []
        let picture = try Picture(width: 1, height: 1, rgb: [1, 2, 3])
        try firstReply(folder: file("tagged")) { pieces.append($0) }
        try firstLook(folder: file("smolvlm"), picture: picture) { pieces.append($0) }
        try firstHearing(folder: file("gemma4-multimodal"), samples: [0.5]) { pieces.append($0) }
        XCTAssertEqual(pieces, ["A", " fig", "A", " fig", "A", " fig"])
    }

    func testTheOtherTasksGiveTheirResults() throws {
        var (text, vector) = ("", [Float]())
        try firstTranscript(folder: file("whisper"), samples: [0.5]) { text = $0 }
        try firstEmbedding(folder: file("embedder"), encode: { _ in [5] }, use: { vector = $0 })
        XCTAssert(text.hasPrefix(try XCTUnwrap(TokenizerFile(file("whisper/tokenizer.json")).vocabulary()[1])))
        XCTAssertEqual(vector, [0.6, 0.8])
    }
}
