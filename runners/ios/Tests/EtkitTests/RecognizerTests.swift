import XCTest

@testable import EtkitCore

/// The bundle's window is two seconds.
final class RecognizerTests: BundleTestCase {
    private let sound = [Float](repeating: 0.5, count: 8000)
    private let states = Floats([7], shape: [1, 1, 1])

    /// A recognizer whose model writes " in é" for each window, after a token of its prompt.
    private func recognizer() throws -> (Recognizer, Manifest.Speech, tokens: [Int]) {
        let bundle = try open("whisper")
        let speech = try XCTUnwrap(bundle.manifest.speech)
        let vocabulary = try XCTUnwrap(JSON(contentsOf: file("whisper/tokenizer.json"))["model"]?["vocab"])
        let tokens = [speech.tasks["transcribe"]!] + (try ["Ġin", "Ġ", "Ã", "©"].map(vocabulary.count))
        program.answer = { [states] method, arguments in
            guard method == "text_decoder", case .integers(let position, _) = arguments[2] else { return states }
            var logits = [Float](repeating: -1, count: 2000)
            logits[(tokens + [speech.endToken])[Int(position[0])]] = 1
            return Floats(logits, shape: [1, 1, logits.count])
        }
        return (try bundle.recognizer(), speech, tokens)
    }

    func testTheDecoderGetsEachTokenBackUntilTheEnd() throws {
        let (recognizer, speech, tokens) = try recognizer()
        assertSame(try recognizer.transcribe(sound), "in é")
        XCTAssertEqual(program.calls.prefix(3).map(\.method), ["forward", "encoder", "text_decoder"])
        let steps: [[Argument]] = ([speech.startToken] + tokens).enumerated().map { position, token in
            [.integers([Int64(token)], shape: [1, 1]), .floats(states), .integers([Int64(position)], shape: [1])]
        }
        XCTAssertEqual(program.calls.dropFirst(2).map(\.arguments), steps)
    }

    func testTheStartTokenChoosesLanguageAndTask() throws {
        let (plain, speech, _) = try recognizer()
        assertRefused(try plain.transcribe(sound, language: "xx"), saying: "no language xx")
        let french = try XCTUnwrap(speech.languages["fr"])
        let cases = [("fr", false, french), ("fr", true, french + 1_000_000), (nil, true, speech.tasks["translate"]!)]
        for (language, translate, start) in cases {
            _ = try recognizer().0.transcribe(sound, language: language, translate: translate)
            XCTAssertEqual(program.calls[2].arguments[0], .integers([Int64(start)], shape: [1, 1]))
        }
    }

    func testALongRecordingIsCutInAPauseAndSilenceIsSkipped() throws {
        var samples = [Float](repeating: 0.5, count: 40000) + [Float](repeating: 0, count: 70000)
        samples.replaceSubrange(27200..<28800, with: repeatElement(0, count: 1600))
        assertSame(try recognizer().0.transcribe(samples), "in é in é")
        let windows = program.calls.filter { $0.method == "forward" }.map(\.arguments)
        XCTAssertEqual(windows.count, 2)
        XCTAssert(windows[0] == [.floats(Floats(Array(samples[..<28000]), shape: [28000]))])
    }

    func testAModelThatNeverEndsStopsAtItsContext() throws {
        let bundle = try open("whisper")
        _ = try bundle.recognizer().transcribe(sound)
        XCTAssertEqual(program.calls.count, 2 + bundle.manifest.limits.context)
    }
}
