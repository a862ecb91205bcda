import XCTest

@testable import EtkitCore

final class ChatTests: BundleTestCase {
    private let tool: JSON = ["name": "tide", "parameters": ["required": ["port"]]]
    private let call = #"<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>"#

    /// The template's text for messages that take turns, from the user's.
    private func transcript(_ messages: String...) -> String {
        let turns = messages.enumerated().map { "<turn>\($0 % 2 == 0 ? "user" : "assistant")\n\($1)" }
        return "<bos>" + turns.joined(separator: "<eos>\n")
    }

    func testALaterTurnContinuesTheCache() throws {
        let chat = try open("tagged").chat()
        XCTAssertEqual(try exchange(chat, "One", said: "Un 🙂").finishReason, .stop)
        try exchange(chat, "Two", said: "Deux")
        assertSame(runner.cache, transcript("One", "Un 🙂", "Two", "Deux"))
        XCTAssertEqual(runner.resets, 0)
    }

    func testTheLastTokenOfACutReplyGoesBeforeTheNextTurn() throws {
        let chat = try open("tagged").chat()
        XCTAssertEqual(try exchange(chat, "One", said: "abcdef", limit: 3).finishReason, .length)
        try exchange(chat, "Two", said: "Deux")
        assertSame(runner.cache, transcript("One", "abc", "Two", "Deux"))
        XCTAssertEqual(runner.resets, 0)
    }

    func testACutInOrAfterACharacterOfSeveralTokensLeavesNoPartOfIt() throws {
        for (limit, text) in [(2, "a"), (3, "a"), (5, "a🙂")] {
            let chat = try open("tagged").chat()
            assertSame(try exchange(chat, "One", said: "a🙂b", limit: limit).text, text)
            try exchange(chat, "Two", said: "Deux")
            assertSame(runner.cache, transcript("One", text, "Two", "Deux"))
        }
    }

    func testWhatFollowsAStopAsTheFirstTokenIsForgotten() throws {
        let chat = try open("tagged").chat()
        runner.script = ["<eos>", "a", "b", "c"]
        XCTAssertEqual(try chat.send("One").text, "")
        XCTAssertEqual(runner.script, ["b", "c"])
        try exchange(chat, "Two", said: "Deux")
        assertSame(runner.cache, transcript("One", "", "Two", "Deux"))
    }

    func testAStopTextEndsTheReplyAndLeavesTheCache() throws {
        let chat = try open("tagged", with: ["stop_texts": ["\nUser:"]]).chat()
        XCTAssertEqual(try exchange(chat, "One", said: "Un\r\nUser: more").finishReason, .stop)
        XCTAssertEqual(runner.script.count, " more".count)
        try exchange(chat, "Two", said: "Deux")
        assertSame(runner.cache, transcript("One", "Un\r", "Two", "Deux"))
    }

    func testCancellingFromAnotherThreadKeepsTheReplySoFar() throws {
        // After the first token, a runner always gives one more.
        for (last, text) in [("a", "ab"), ("c", "abc")] {
            let chat = try open("tagged").chat()
            runner.willSay("abcdef")
            let reply = try chat.send("One") { piece in
                let cancelled = DispatchSemaphore(value: 0)
                guard piece == last else { return }
                Thread.detachNewThread {
                    chat.cancel()
                    cancelled.signal()
                }
                cancelled.wait()
            }
            XCTAssertEqual(reply.finishReason, .cancelled)
            XCTAssertEqual(try exchange(chat, "Two", said: "Deux").finishReason, .stop)
            assertSame(runner.cache, transcript("One", text, "Two", "Deux"))
        }
    }

    func testResetKeepsOnlyTheSystemMessage() throws {
        let chat = try open("tagged").chat(system: "Be brief.")
        try exchange(chat, "One", said: "Un")
        let first = runner.cache
        try chat.reset()
        try exchange(chat, "One", said: "Un")
        XCTAssert(first.contains("Be brief."))
        assertSame(runner.cache, first)
    }

    func testOnlyCancelIsAllowedDuringAReply() throws {
        let chat = try open("tagged").chat()
        runner.willSay("a")
        let reply = try chat.send("One") { _ in
            XCTAssertNil(try? chat.send("Two"))
            XCTAssertNil(try? chat.reset())
        }
        XCTAssertEqual(reply.text, "a")
    }

    func testAnAnswerInUnclosedThinkingIsText() throws {
        let chat = try open("tagged").chat()
        var shown = ""
        runner.willSay("<think>At six.")
        let reply = try chat.send("When?") { shown += $0 }
        XCTAssertEqual([reply.text, shown], ["At six.", "At six."])
        XCTAssertNil(reply.thinking)
    }

    func testThinkingStaysOnlyWhereTheTemplateKeepsIt() throws {
        let said = "<think>Hm.</think>Un"
        for isKept in [true, false] {
            let chat = try open("tagged", with: ["device.prompt.thinking.is_kept": .bool(isKept)]).chat()
            XCTAssertEqual(try exchange(chat, "One", said: said).thinking, "Hm.")
            try exchange(chat, "Two", said: "Deux")
            assertSame(runner.cache, transcript("One", isKept ? said : "Un", "Two", "Deux"))
        }
    }

    func testEachCallTakesOneResult() throws {
        let chat = try open("tagged").chat(tools: [tool])
        assertRefused(try chat.sendToolResults(["6:00"]), saying: "calls: 0")
        XCTAssertEqual(try exchange(chat, "When?", said: call + call).toolCalls[1].arguments["port"], "Brest")
        assertRefused(try chat.sendToolResults(["6:00"]), saying: "calls: 2")
        runner.willSay("At six.")
        XCTAssertEqual(try chat.sendToolResults(["6:00", "6:01"]).text, "At six.")
        let results = "<eos>\n<turn>tool\n6:00<eos>\n<turn>tool\n6:01<eos>\n<turn>assistant\n"
        XCTAssert(runner.cache.hasSuffix(call + results + "At six."), runner.cache)
    }

    func testCallsThatAreNotJSONGoToTheApp() throws {
        let chat = try open("tagged", with: ["device.prompt.tools.calls.is_json": false]).chat(tools: [tool])
        let calls = "<tool_call>[tide(port='A'), tide(port='B')]</tool_call>"
        XCTAssertEqual(try exchange(chat, "When?", said: calls).unparsedCalls, [calls])
        runner.willSay("Soon.")
        XCTAssertEqual(try chat.sendToolResults(["6:00", "7:00"]).text, "Soon.")
    }

    func testAFullContextDropsOldTurnsAndTheReplyGoesOn() throws {
        for endsQuietly in [false, true] {
            let chat = try open("tagged").chat(system: "Be brief.")
            runner.endsQuietly = endsQuietly
            let said = (10..<70).map(String.init).joined()
            var dropped = 0
            for turn in 0..<20 {
                let reply = try exchange(chat, "Turn \(turn).", said: said)
                XCTAssertEqual(reply.text, said)
                dropped += reply.trimmedTurns
                let start = "<bos><turn>system\nBe brief.<eos>\n<turn>user\nTurn \(dropped)."
                XCTAssert(runner.cache.hasPrefix(start), runner.cache)
                XCTAssertEqual(runner.cache.components(separatedBy: said).count - 1, turn + 1 - dropped)
            }
            // Each trim makes room for several turns, and keeps several.
            XCTAssert((2...4).contains(runner.resets) && (8...16).contains(dropped), "\(runner.resets), \(dropped)")
        }
    }

    func testAReplyThatFillsTheContextAloneIsCutThere() throws {
        let chat = try open("tagged").chat()
        let reply = try exchange(chat, "One", said: String(repeating: "a", count: 1100))
        XCTAssertEqual(reply.finishReason, .context)
        XCTAssertGreaterThan(reply.text.count, 900)
        XCTAssertEqual(try exchange(chat, "Two", said: String(repeating: "b", count: 600)).trimmedTurns, 1)
    }

    func testATurnThatFailsLeavesTheConversationAsItWas() throws {
        let chat = try open("tagged").chat()
        try exchange(chat, "One", said: "Un")
        assertRefused(try chat.send(String(repeating: "long ", count: 500)), saying: "doesn't fit")
        runner.isBroken = true
        XCTAssertThrowsError(try chat.send("Lost")) { XCTAssert($0 is RunnerFailure) }
        runner.isBroken = false
        try exchange(chat, "Two", said: "Deux")
        assertSame(runner.cache, transcript("One", "Un", "Two", "Deux"))
    }

    func testTextIsNormalizedWhereTheBundleAsks() throws {
        for (form, expected) in [(JSON.null, "cafe\u{301}"), ("NFC", "caf\u{E9}")] {
            let chat = try open("tagged", with: ["device.tokenizer.normalize": form]).chat()
            try exchange(chat, "ca\0fe\u{301}", said: "Oui")
            assertSame(runner.cache, transcript(expected, "Oui"))
        }
    }

    func testOptionsAreCheckedAndPassedOn() throws {
        let chat = try open("tagged").chat()
        assertRefused(try chat.send("One", options: .init(temperature: 1.5)), saying: "temperature")
        assertRefused(try chat.send("One", options: .init(maxNewTokens: 0)), saying: "maxNewTokens")
        try chat.send("One", options: .init(temperature: 0.5))
        XCTAssertEqual(runner.temperature, 0.5)
    }
}
