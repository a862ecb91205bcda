extension Manifest {
    /// A prompt as the runner takes it. Texts are joined, since a token can span two pieces.
    func segments(of prompt: [Segment]) -> [Segment] {
        var joined: [Segment] = []
        for segment in prompt where segment.text != "" {
            if let text = segment.text, let before = joined.last?.text {
                joined[joined.count - 1] = .text(before + text)
            } else {
                joined.append(segment)
            }
        }
        // The text runner divides a prompt by itself.
        if media.isEmpty { return joined }
        return joined.flatMap { segment in segment.text.map { divided($0.bytes).map(Segment.text) } ?? [segment] }
    }

    /// Texts of no more bytes than a call takes tokens, cut where they tokenize as the whole text does.
    private func divided(_ text: Bytes) -> [String] {
        let specials = specialTokens(in: text)
        let wordEnds = text.indices.dropFirst().filter { text[$0] == UInt8(ascii: " ") && !text[$0 - 1].isSpace }
        let edges = Set(wordEnds + specials.flatMap { [$0.lowerBound, $0.upperBound] } + [text.endIndex])
        var (texts, start) = ([String](), text.startIndex)
        while start < text.endIndex {
            // However long, a special token takes one position. A character has up to four bytes.
            let special = specials.first { $0.lowerBound == start }
            let longest = text[start...].prefix(max(limits.maxInputLength, special?.count ?? 4)).wholeCharacters
            let end = (start + 1...longest.endIndex).last(where: edges.contains) ?? longest.endIndex
            texts.append(text[start..<end].string)
            start = end
        }
        return texts
    }

    private func specialTokens(in text: Bytes) -> [Range<Int>] {
        var (ranges, rest) = ([Range<Int>](), text)
        while let (before, _, after) = rest.split(at: device.prompt.specialTokens) {
            ranges.append(before.endIndex..<after.startIndex)
            rest = after
        }
        return ranges
    }
}
