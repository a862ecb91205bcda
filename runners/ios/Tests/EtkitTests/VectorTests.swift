import XCTest

@testable import EtkitCore

/// What transformers does, as scripts/app_vectors.py records it for every language.
final class VectorTests: BundleTestCase {
    func testPromptsAreTheTemplates() throws {
        for vector in try vectors("prompts") {
            let bundle = try open(vector.text("bundle"))
            var prompter = try Prompter(
                bundle.manifest, system: vector["system"]?.string, tools: vector.list("tools"),
                thinking: vector["thinking"]?.bool)
            let day = try vector.text("day").split(separator: "-").map { Int($0) }
            let noon = DateComponents(year: day[0], month: day[1], day: day[2], hour: 12)
            prompter.today = { Calendar(identifier: .gregorian).date(from: noon)! }
            let (chat, messages) = (try Chat(bundle, prompter), try vector.list("messages"))
            let contents = try messages.map { try $0.text("content") }
            if contents.count > 1 {
                let thinking = prompter.latestOnly.isEmpty ? "" : "Hm.</think>"
                try exchange(chat, contents[0], said: thinking + contents[1])
            }
            if messages.last?["role"] == "tool" {
                try checkResults(prompter, contents, expecting: vector.text("prompt"))
            } else {
                // The one token of this reply doesn't reach the cache, which then holds just the prompt.
                try chat.send(contents.last!, options: .init(maxNewTokens: 1))
                assertSame(runner.cache, try vector.text("prompt"))
            }
        }
    }

    func testRepliesAreReadAlike() throws {
        for vector in try vectors("replies") {
            let chat = try open(vector.text("bundle")).chat(tools: vector.list("tools"))
            let reply = try exchange(chat, "Hi", said: vector.text("said"))
            XCTAssert(try runner.prompts[0].last!.text!.hasSuffix(vector.text("before")))
            assertSame(reply.text, try vector.text("text"))
            XCTAssertEqual(reply.thinking, vector["thinking"]?.string)
            let calls: [JSON] = reply.toolCalls.map { ["name": .string($0.name), "arguments": $0.arguments] }
            XCTAssertEqual(calls, try vector.list("calls"))
            XCTAssertEqual(reply.malformedCalls.count, try vector.count("malformed"))
        }
    }

    func testTilesAreTheProcessors() throws {
        let allowed = try XCTUnwrap(all()["tile_error"]?.number)
        for vector in try vectors("tiles") {
            let (name, given) = (try vector.text("bundle"), try XCTUnwrap(vector["picture"]))
            let picture = try Picture(width: given.count("width"), height: given.count("height"), rgb: contents(given))
            let tiler = try Tiler(open(name).manifest.media[0])
            let tiles = tiler.parts(of: picture, isLowDetail: vector["is_low"] == true).compactMap(\.tile)
            let expected = try vector.list("tiles")
            XCTAssertEqual(tiles.map(\.size), try expected.map { Size(try $0.count("width"), try $0.count("height")) })
            for (tile, wanted) in zip(tiles, expected) where wanted["file"] != nil {
                let errors: [Int] = zip(tile.rgb, try contents(wanted)).map { Int($0.distance(to: $1).magnitude) }
                let mean = Double(errors.reduce(0, +)) / Double(errors.count)
                XCTAssertLessThanOrEqual(mean, allowed, "\(name), \(picture.size)")
            }
        }
    }

    func testSoundsAreMixedAndResampled() throws {
        let allowed = try XCTUnwrap(all()["sample_error"]?.number)
        for vector in try vectors("samples") {
            let samples = try floats(vector.text("file"))
            let sound = try Sound(samples: samples, rate: vector.count("rate"), channels: vector.count("channels"))
            let (mono, expected) = (sound.mono(at: 16000), try floats(vector.text("mono")))
            XCTAssertEqual(mono.count, expected.count)
            let errors: [Float] = zip(mono, expected).map(-)
            let meanSquare = errors.map { $0 * $0 }.reduce(0, +) / Float(mono.count)
            XCTAssertLessThanOrEqual(Double(meanSquare.squareRoot()), allowed, "\(sound.rate) Hz")
        }
    }

    func testTokensBecomeWholeCharactersUpToAStopText() throws {
        for vector in try vectors("pieces") {
            let bundle = try open(vector.text("bundle"), with: ["stop_texts": .array(vector.list("stop_texts"))])
            let spelling = try TokenizerFile(bundle.tokenizerFile()).spelling()
            for token in try vector.list("tokens") {
                let bytes = spelling.bytes(of: try token.text("spelt"))
                XCTAssertEqual(bytes.map { JSON.integer(Int($0)) }, try token.list("bytes"))
                runner.script.append(try token.text("spelt"))
            }
            var shown = ""
            let reply = try bundle.chat().send("Hi") { shown += $0 }
            assertSame(shown, try vector.text("text"))
            assertSame(reply.text, shown)
        }
    }

    /// These vectors have two results for one call, which `Chat` refuses. So this goes to what is behind it.
    private func checkResults(_ prompter: Prompter, _ contents: [String], expecting expected: String) throws {
        var history = History(prompter, keepsThinking: true)
        _ = try history.add([TurnPart(modality: nil, segments: [.text(contents[0])])])
        history.add(reply: contents[1], said: contents[1])
        let added = try history.add(results: Array(contents[2...]))
        assertSame(runner.cache + added.compactMap(\.text).joined(), expected)
        assertSame(try history.wholePrompt().compactMap(\.text).joined(), expected)
    }

    private func all() throws -> JSON {
        try JSON(contentsOf: file("vectors.json"))
    }

    private func vectors(_ kind: String) throws -> [JSON] {
        let vectors = try all().list(kind)
        XCTAssertFalse(vectors.isEmpty)
        return vectors
    }

    private func contents(_ picture: JSON) throws -> [UInt8] {
        Array(try Data(contentsOf: file(picture.text("file"))))
    }

    private func floats(_ name: String) throws -> [Float] {
        try Data(contentsOf: file(name)).withUnsafeBytes { Array($0.bindMemory(to: Float.self)) }
    }
}

extension Tiler.Part {
    var tile: Picture? { if case .tile(let tile) = self { tile } else { nil } }
}
