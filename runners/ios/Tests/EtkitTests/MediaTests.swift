import XCTest

@testable import EtkitCore

final class MediaTests: BundleTestCase {
    private func grey(_ width: Int, _ height: Int) throws -> Picture {
        try Picture(width: width, height: height, rgb: [UInt8](repeating: 128, count: width * height * 3))
    }

    func testTilesGoAmongTheirTexts() throws {
        let chat = try open("smolvlm").chat()
        runner.willSay("Grey")
        try chat.send("What?", pictures: [grey(60, 20)])
        let mark = "<fake_token_around_image>"
        let tiles = "\(mark)<row_1_col_1>[unit]\(mark)<row_1_col_2>[unit]\n\n\(mark)<global-img>[unit]\(mark)"
        assertSame(runner.cache, "<bos><turn>user\n\(tiles)What?<eos>\n<turn>assistant\nGrey")
        XCTAssert(runtime.isMultimodal)
        XCTAssertEqual(
            program.calls.map(\.arguments),
            Array(repeating: [.bytes(try grey(32, 32).rgb, shape: [32, 32, 3])], count: 3))
    }

    func testPartsOfEveryKindKeepTheirOrderAndTheirMarkers() throws {
        let forms: JSON = [
            "first": ["before_text": "U:", "after_text": "A:"],
            "first_with_media": [
                "before_media": "U:<i>", "between_media": "|", "before_text": "</i>", "after_text": "A:",
            ],
            "first_with_audio": ["before_media": "U:<a>", "before_text": "</a>", "after_text": "B:"],
        ]
        let edits = ["device.prompt.turns": forms, "media.0.preparation.low_pixels": 2304]
        let chat = try open("gemma4-multimodal", with: edits).chat()
        let picture = Chat.Part.picture(try grey(9, 9), isLowDetail: true)
        let sound = try Sound(samples: [0, 1], rate: 16000)
        try chat.send([.text("Is"), picture, picture, .sound(sound)], options: .init(maxNewTokens: 1))
        assertSame(runner.cache, "U:Is<i>[unit]|[unit]</i><a>[unit]</a>B:")
    }

    func testAPictureOfAnyShapeGoesInCellsOnceForEachFrame() throws {
        try open("qwen3-vl").chat().send("What?", pictures: [grey(160, 96)])
        let bitmaps = Argument.bytes(try grey(160, 2 * 96).rgb, shape: [2, 15, 32 * 32 * 3])
        XCTAssert(program.calls[0].arguments == [bitmaps, .integers([5], shape: [1])])
    }

    func testALargePictureFirstGivesTheNearestGrid() throws {
        let grid: JSON = [
            "above_pixels": 9000, "side": 32, "least": 2, "most": 10, "before_tile": "({row},{column})",
            "before_thumbnail": "(all)",
        ]
        let chat = try open("lfm2-vl", with: ["media.0.preparation.tiles": grid]).chat()
        try chat.send("What?", pictures: [grey(192, 96)])
        let tiles = (1...2).flatMap { row in (1...4).map { "(\(row),\($0))[unit]" } }.joined()
        XCTAssert(runner.cache.contains(tiles + "(all)[unit]"), runner.cache)
    }

    func testAPictureOfOneRowStillGivesATile() throws {
        for name in ["smolvlm", "llava", "gemma3-vision", "qwen3-vl", "gemma4-multimodal"] {
            let medium = try open(name).manifest.media[0]
            let tile = try XCTUnwrap(Tiler(medium).parts(of: grey(100, 1), isLowDetail: false).last?.tile)
            XCTAssertEqual(Set(tile.rgb), [128], name)
            XCTAssertLessThanOrEqual(tile.size.area, medium.cell.map { $0 * $0 * medium.tokensPerUnit } ?? 48 * 48)
        }
    }

    func testEachChunkOfASoundIsASegment() throws {
        let chat = try open("gemma4-multimodal").chat()
        program.answer = { _, _ in Floats([1, 2, 3, 4], shape: [2, 1, 2]) }
        try chat.send("Who?", sounds: [Sound(samples: [0, 1, 0.5, 0], rate: 16000, channels: 2)])
        XCTAssertEqual(program.calls[0].arguments, [.floats(Floats([0.5, 0.25], shape: [2]))])
        let chunks = [[1, 2], [3, 4]].map { Segment.audio(Floats($0, shape: [1, 1, 2]), mostPositions: 150) }
        XCTAssertEqual(runner.prompts[0].filter { $0.text == nil }, chunks)
    }

    func testLongTextIsCutBetweenWordsOrAtLeastBetweenCharacters() throws {
        let manifest = try open("smolvlm", with: ["limits.max_input_length": 10]).manifest
        let text = "One two  three<fake_token_around_image>🙂🙂🙂<eos>end"
        XCTAssertEqual(
            manifest.segments(of: [.text(text)]).map(\.text),
            ["One two", "  three", "<fake_token_around_image>", "🙂🙂", "🙂<eos>", "end"])
    }

    func testMediaThatCannotBeTakenAreRefused() throws {
        assertRefused(try open("tagged").chat().send("", pictures: [grey(1, 1)]), saying: "no image encoder")
        let chat = try open("gemma4-multimodal").chat()
        assertRefused(try chat.send("", sounds: [Sound(samples: [], rate: 8000)]), saying: "empty")
        let long = try Sound(samples: [Float](repeating: 0, count: 700), rate: 100)
        assertRefused(try chat.send("", sounds: [long]), saying: "at most 6 s")
        assertRefused(try Picture(width: 2, height: 2, rgb: [0]), saying: "not a picture")
        assertRefused(try Sound(samples: [0], rate: 8000, channels: 2), saying: "not a sound")
    }

    func testTheFourthByteOfAPixelIsLeftOut() throws {
        XCTAssertEqual(try Picture(width: 2, height: 1, rgba: [1, 2, 3, 0, 4, 5, 6, 0]).rgb, [1, 2, 3, 4, 5, 6])
    }
}
