/// Finds a reply's thinking, text and calls, by the markers in etkit.json.
struct ReplyReader {
    struct Regions {
        var thinking: Bytes = []
        /// All but the thinking.
        var said: Bytes
        var text: Bytes
        var calls: [(whole: Bytes, inside: Bytes)] = []
    }

    private let markers: PromptPieces.Markers?
    private let calls: PromptPieces.Calls?
    private let tools: [JSON]
    private let prompt: Bytes

    /// `prompt` is the text before the reply, whose end may open the thinking.
    init(_ pieces: PromptPieces, tools: [JSON], after prompt: String) {
        markers = pieces.thinking?.markers
        calls = tools.isEmpty ? nil : pieces.tools?.calls
        self.tools = tools
        self.prompt = prompt.bytes.trimmed
    }

    /// Unless the reply `isWhole`, this leaves out whatever further tokens could take back. So it can be streamed.
    func regions(of reply: Bytes, isWhole: Bool) -> Regions {
        var regions = withoutThinking(reply, isWhole)
        guard let calls else { return regions }
        var (text, rest) = (Bytes(), regions.text)
        if calls.open.isEmpty {
            let start = rest.lazy.filter { !$0.isSpace }.prefix(7)
            let bare = #"{"name""#.utf8
            if start.elementsEqual(bare) { regions.calls = [(rest, rest.split(at: calls.close)?.before ?? rest)] }
            if !regions.calls.isEmpty || (!isWhole && bare.starts(with: start)) { rest = [] }
        }
        while let (before, _, opened) = rest.split(at: calls.open) {
            let closed = opened.split(at: calls.close)
            let end = closed?.after.startIndex ?? rest.endIndex
            regions.calls.append((rest[before.endIndex..<end], closed?.before ?? opened))
            text += before
            rest = rest[end...]
        }
        regions.text = (text + (isWhole ? rest : rest.droppingStart(of: calls.open))).trimmed
        return regions
    }

    /// A model that ends its reply without closing its thinking has answered there.
    func withThinkingClosed(_ reply: Bytes) -> Bytes {
        let thinking = withoutThinking(reply, true).thinking
        guard let markers, !thinking.isEmpty, reply.split(at: [markers.close]) == nil else { return reply }
        return (markers.open + markers.close).bytes + thinking
    }

    func reply(from regions: Regions) -> Reply {
        var reply = Reply(text: regions.text.string, thinking: regions.thinking.isEmpty ? nil : regions.thinking.string)
        for (whole, inside) in regions.calls {
            guard calls?.isJson == true else {
                reply.unparsedCalls.append(whole.trimmed.string)
                continue
            }
            do {
                let found = try JSONParser.parse(inside)
                reply.toolCalls += try (found == [] ? [found] : found.array ?? [found]).map(call)
            } catch {
                reply.malformedCalls.append(MalformedCall(text: whole.trimmed.string, problem: "\(error)"))
            }
        }
        return reply
    }

    private func withoutThinking(_ reply: Bytes, _ isWhole: Bool) -> Regions {
        let plain = Regions(said: reply, text: reply)
        guard let markers else { return plain }
        let opening = markers.open.bytes.trimmed
        var rest = reply.withoutLeadingSpace
        if rest.starts(with: opening) {
            rest = rest.dropFirst(opening.count)
        } else if !isWhole, opening.starts(with: rest) {
            return Regions(said: [], text: [])
        } else if !prompt.ends(with: opening.string) {
            return plain
        }
        if let (thinking, _, said) = rest.split(at: [markers.close]) {
            return Regions(thinking: thinking.trimmed, said: said.withoutLeadingSpace, text: said.trimmed)
        }
        return Regions(thinking: (isWhole ? rest : rest.droppingStart(of: [markers.close])).trimmed, said: [], text: [])
    }

    private func call(_ found: JSON) throws -> ToolCall {
        guard let name = found["name"]?.string,
            let function = tools.map(\.toolFunction).first(where: { $0["name"]?.string == name })
        else { throw EtkitError("It names none of the tools.") }
        let arguments = found["arguments"] ?? found["parameters"] ?? [:]
        guard arguments.members != nil else { throw EtkitError("Its arguments are not an object.") }
        let required = function["parameters"]?["required"]?.array?.compactMap(\.string) ?? []
        if let missing = required.first(where: { arguments[$0] == nil }) {
            throw EtkitError("It lacks the argument \(missing).")
        }
        return ToolCall(name: name, arguments: arguments)
    }
}
