/// Hands a reply's text and thinking to the app, each byte once.
final class ReplyStream {
    var draft: Draft
    private let reader: ReplyReader
    private let onText: (String) -> Void
    private let onThinking: (String) -> Void
    private var shownText = 0
    private var shownThinking = 0

    init(draft: Draft, reader: ReplyReader, onText: @escaping (String) -> Void, onThinking: @escaping (String) -> Void)
    {
        self.draft = draft
        self.reader = reader
        self.onText = onText
        self.onThinking = onThinking
    }

    func add(_ token: String) {
        draft.add(token)
        show(reader.regions(of: draft.settledText, isWhole: false))
    }

    /// `said` is the reply without its thinking.
    func finish(hasStopped: Bool) -> (reply: Reply, said: String) {
        let text = hasStopped ? reader.withThinkingClosed(draft.text) : draft.text
        let regions = reader.regions(of: text, isWhole: true)
        show(regions)
        return (reader.reply(from: regions), regions.said.string)
    }

    private func show(_ regions: ReplyReader.Regions) {
        if regions.thinking.count > shownThinking {
            onThinking(regions.thinking.dropFirst(shownThinking).string)
            shownThinking = regions.thinking.count
        }
        if regions.text.count > shownText {
            onText(regions.text.dropFirst(shownText).string)
            shownText = regions.text.count
        }
    }
}
