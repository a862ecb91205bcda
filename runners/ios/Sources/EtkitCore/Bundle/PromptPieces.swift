/// `device.prompt` of etkit.json.
struct PromptPieces: Decodable {
    /// For each form of turn, its fixed texts by name.
    typealias Turns = [String: [String: String]]

    struct DateForms: Decodable {
        let pattern: String
    }

    struct Markers: Decodable {
        let open: String
        let close: String
    }

    struct Thinking: Decodable {
        let markers: Markers?
        let isKept: Bool
        let on: Turns?
        let off: Turns?
    }

    struct Listing: Decodable {
        let notation: JSON.Notation
        let indent: Int?
        /// `nil` if the tools are written as one list.
        let between: String?
        let beforeSystem: Bool
    }

    struct Calls: Decodable {
        /// With none, a call is a whole reply that starts with `{"name"`.
        let open: [String]
        let close: [String]
        let isJson: Bool
    }

    struct Tools: Decodable {
        let listing: Listing
        let calls: Calls
        let escapesResults: Bool
    }

    let turns: Turns
    let specialTokens: [String]
    let dates: [String: DateForms]
    let thinking: Thinking?
    let tools: Tools?
    let closingTokens: [String: Int]?
    let unpooledTokens: [String: Int]?
}
