/// The turns that a chat has kept, from which it can fill the cache again.
struct History {
    private struct Answer {
        let whole: String
        /// Without the thinking.
        let said: String
    }

    /// A user's turn, and all that followed it. It is kept or dropped whole.
    private struct Exchange {
        let turn: [TurnPart]
        var answers: [Answer] = []
        /// After each answer but the last.
        var results: [[String]] = []

        var size: Int {
            let texts = answers.map(\.whole) + results.joined()
            return (turn.flatMap(\.segments) + texts.map(Segment.text)).mostPositions
        }
    }

    private let prompter: Prompter
    private let keepsThinking: Bool
    private var exchanges: [Exchange] = []

    init(_ prompter: Prompter, keepsThinking: Bool) {
        self.prompter = prompter
        self.keepsThinking = keepsThinking
    }

    var turnCount: Int { exchanges.count }

    /// The latest turn has thinking, which the next one must not see.
    var hasPassingThinking: Bool {
        !keepsThinking && exchanges.last?.answers.contains { $0.whole != $0.said } == true
    }

    /// Gives what the turn adds to the prompt.
    mutating func add(_ turn: [TurnPart]) throws -> [Segment] {
        exchanges.append(Exchange(turn: turn))
        return try prompter.prompt(for: turn, isFirst: exchanges.count == 1)
    }

    /// Gives what the results add to the prompt.
    mutating func add(results: [String]) throws -> [Segment] {
        exchanges[exchanges.count - 1].results.append(results)
        return try prompter.prompt(forResults: results)
    }

    mutating func add(reply whole: String, said: String) {
        exchanges[exchanges.count - 1].answers.append(Answer(whole: whole, said: said))
    }

    mutating func clear() {
        exchanges = []
    }

    /// Halves the turns before the latest, by size. Dropping fewer would mean filling the cache again sooner.
    mutating func trim() {
        var earlier = exchanges.dropLast().map(\.size).reduce(0, +)
        let wanted = earlier / 2
        repeat {
            earlier -= exchanges.removeFirst().size
        } while earlier > wanted
    }

    func wholePrompt() throws -> [Segment] {
        var whole: [Segment] = []
        for (index, exchange) in exchanges.enumerated() {
            let opening = try prompter.prompt(for: exchange.turn, isFirst: index == 0)
            let prompts = [opening] + (try exchange.results.map(prompter.prompt(forResults:)))
            let showsThinking = keepsThinking || index == exchanges.count - 1
            for (prompt, answer) in zip(prompts, exchange.answers) {
                whole += showsThinking ? prompt + [.text(answer.whole)] : asEarlier(prompt) + [.text(answer.said)]
            }
            whole += prompts.dropFirst(exchange.answers.count).joined()
        }
        return whole
    }

    private func asEarlier(_ prompt: [Segment]) -> [Segment] {
        guard let end = prompt.last?.text?.bytes, end.ends(with: prompter.latestOnly) else { return prompt }
        return prompt.dropLast() + [.text(end.dropLast(prompter.latestOnly.utf8.count).string)]
    }
}

extension [Segment] {
    var mostPositions: Int { map(\.mostPositions).reduce(0, +) }
}
