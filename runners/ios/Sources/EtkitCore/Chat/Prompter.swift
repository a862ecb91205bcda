import Foundation

/// One part of a user's turn, ready for the runner. A turn ends with a text.
struct TurnPart {
    /// `nil` for a text.
    let modality: Medium.Modality?
    let segments: [Segment]
}

/// A conversation's prompts, from the pieces in etkit.json alone.
struct Prompter {
    let tools: [JSON]
    var today = { Date() }
    private let manifest: Manifest
    private let system: String?
    private var turns: PromptPieces.Turns

    init(_ manifest: Manifest, system: String?, tools: [JSON], thinking: Bool?) throws {
        let pieces = manifest.device.prompt
        guard tools.isEmpty || pieces.tools != nil else { throw EtkitError("This bundle has no pieces for tools.") }
        guard tools.allSatisfy({ $0.toolFunction["name"]?.string != nil }) else {
            throw EtkitError("Each tool has to be a schema with a name.")
        }
        self.manifest = manifest
        self.system = system == "" ? nil : system
        self.tools = tools
        turns = pieces.turns
        guard let thinking else { return }
        if let forms = thinking ? pieces.thinking?.on : pieces.thinking?.off {
            turns.merge(forms) { _, chosen in chosen }
        } else if thinking != (pieces.thinking?.markers != nil) {
            throw EtkitError("This bundle has no pieces for thinking \(thinking ? "on" : "off").")
        }
    }

    /// The end of a prompt, which the prompts of earlier replies lack.
    var latestOnly: String { turns["reply"]?["latest_only"] ?? "" }

    func prompt(for turn: [TurnPart], isFirst: Bool) throws -> [Segment] {
        func piece(_ name: String, _ modality: Medium.Modality?) throws -> String {
            try pieces(of: form(isFirst, modality))[name] ?? ""
        }

        /// What closes the one part, and opens the other.
        func between(_ before: Medium.Modality?, _ after: Medium.Modality?) throws -> String {
            if before != nil, before == after { return try piece("between_media", before) }
            let closing = before == nil ? "" : try piece("before_text", before)
            guard after != nil else { return closing }
            let opening = try piece("before_media", after).unicodeScalars
            let shared = zip(opening, try piece("before_text", nil).unicodeScalars).prefix { $0 == $1 }.count
            return closing + String(opening.dropFirst(shared))
        }

        let first = turn[0].modality
        let start = try piece(first == nil ? "before_text" : "before_media", first)
        var prompt = [.text(preamble(try pieces(of: form(isFirst, first))) + start)] + turn[0].segments
        for (before, part) in zip(turn, turn.dropFirst()) {
            prompt += [.text(try between(before.modality, part.modality))] + part.segments
        }
        return prompt + [.text(try piece("after_text", turn.compactMap(\.modality).last))]
    }

    func prompt(forResults results: [String]) throws -> [Segment] {
        let pieces = try pieces(of: "results")
        let texts = manifest.device.prompt.tools?.escapesResults == true ? results.map(JSON.escaped) : results
        let joined = manifest.normalized(texts.joined(separator: pieces["between_results"] ?? ""))
        return [.text(pieces["before_results", default: ""] + joined + pieces["after_results", default: ""])]
    }

    private func form(_ isFirst: Bool, _ modality: Medium.Modality?) -> String {
        var extras: [String] = []
        if isFirst, system != nil { extras.append("system") }
        if isFirst, !tools.isEmpty { extras.append("tools") }
        if let modality { extras.append(modality == manifest.media.first?.modality ? "media" : modality.rawValue) }
        let start = isFirst ? "first" : "later"
        return extras.isEmpty ? start : "\(start)_with_\(extras.joined(separator: "_and_"))"
    }

    private func pieces(of form: String) throws -> [String: String] {
        guard let pieces = turns[form], !pieces.isEmpty else {
            throw EtkitError("This model has no turn of the form \(form).")
        }
        return pieces.mapValues(dated)
    }

    private func dated(_ piece: String) -> String {
        manifest.device.prompt.dates.filter { piece.contains($0.key) }.reduce(piece) { piece, date in
            let formatter = DateFormatter()
            formatter.locale = Locale(identifier: "en_US_POSIX")
            formatter.dateFormat = date.value.pattern
            return piece.replacingOccurrences(of: date.key, with: formatter.string(from: today()))
        }
    }

    /// The system message and the tools, where the form has them.
    private func preamble(_ pieces: [String: String]) -> String {
        let message = pieces["before_system"].map { $0 + (system ?? "") } ?? ""
        guard let beforeTools = pieces["before_tools"], let listing = manifest.device.prompt.tools?.listing else {
            return manifest.normalized(message)
        }
        let values = listing.between == nil ? [.array(tools)] : tools
        let written = values.map { $0.written(in: listing.notation, indent: listing.indent) }
        let listed = beforeTools + written.joined(separator: listing.between ?? "")
        return manifest.normalized(listing.beforeSystem ? listed + message : message + listed)
    }
}

extension JSON {
    /// A tool's schema is its function, or a wrapper around that.
    var toolFunction: JSON { self["function"] ?? self }
}
