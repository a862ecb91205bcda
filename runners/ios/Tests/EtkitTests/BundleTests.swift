import XCTest

@testable import EtkitCore

final class BundleTests: BundleTestCase {
    func testWhatCannotWorkIsRefusedWithTheReason() throws {
        assertRefused(try open("nothing"), saying: "no etkit.json")
        assertRefused(try open("tagged", with: ["format_version": 3, "limits": .null]), saying: "format 3")
        assertRefused(try open("tagged", with: ["device": .null]), saying: "not exported for ExecuTorch")
        assertRefused(try open("tagged", with: ["limits": .null]), saying: "damaged")
        assertRefused(try open("tagged").recognizer(), saying: "is for text-generation")
        assertRefused(try open("whisper").chat(), saying: "not for a chat")
        assertRefused(try open("opened").chat(tools: [["name": "tide"]]), saying: "no pieces for tools")
        assertRefused(try open("tagged").chat(tools: [["type": "function"]]), saying: "with a name")
        assertRefused(try open("opened").chat(thinking: false), saying: "thinking off")
        assertRefused(try open("llava", with: ["methods.vision_encoder": "v.pte"]).chat(), saying: "--split")
        assertRefused(try open("tagged", with: ["device.tokenizer.file": "gone.json"]).chat(), saying: "lacks gone")
        let unusable: JSON = ["file": .null, "notes": ["It can't be loaded."]]
        assertRefused(try open("tagged", with: ["device.tokenizer": unusable]).chat(), saying: "can't be loaded")
    }

    func testTheRunnerGetsAPassingCopyOfTheTokenizerThatDecodesNothing() throws {
        let bundle = try open("tagged")
        _ = try bundle.chat()
        let given = try XCTUnwrap(runtime.tokenizer)
        let (copy, original) = (try JSON(parsing: given.contents.string), try JSON(contentsOf: bundle.tokenizerFile()))
        XCTAssertEqual(copy["decoder"], .null)
        XCTAssert(copy.members?.filter { $0.key != "decoder" } == original.members?.filter { $0.key != "decoder" })
        XCTAssertFalse(FileManager.default.fileExists(atPath: given.file.path))
    }

    func testSentencePieceTokensAreSpeltOut() {
        let spelling = Spelling.sentencePiece(added: ["<▁>"])
        let tokens = ["▁\u{301}a", "<0xC3>", "<0xA9>", "<▁>", "<0xZZ>"]
        assertSame(tokens.flatMap(spelling.bytes).string, " \u{301}aé<▁><0xZZ>")
    }

    func testJSONIsWrittenAsPythonWritesIt() throws {
        let value = try JSON(parsing: #" {"b": [1e-5, -2, 3.0], "a": "it's \ud83d\ude42\u0001\u00a0\/"} "#)
        assertSame(value.description, "{\"b\": [1e-05, -2, 3.0], \"a\": \"it's 🙂\\u0001\u{A0}/\"}")
        assertSame(value.written(in: .python), #"{'b': [1e-05, -2, 3.0], 'a': "it's 🙂\x01\xa0/"}"#)
    }

    func testBrokenJSONIsRefused() {
        for text in [
            "", "[1,]", "{\"a\" 1}", "\"\\", "\"\\u12", "\"a\nb\"", "1 2", String(repeating: "[", count: 9999),
        ] {
            assertRefused(try JSON(parsing: text), saying: "not JSON")
        }
    }
}
