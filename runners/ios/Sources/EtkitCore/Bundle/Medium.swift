/// An entry of etkit.json's `media`: an encoder, and how its input is prepared.
struct Medium: Decodable {
    enum Modality: String, Decodable {
        case image, audio
    }

    struct Audio: Decodable {
        let sampleRate: Int
        let maxSeconds: Int
    }

    struct Video: Decodable {
        let framesPerUnit: Int
    }

    let modality: Modality
    let unitShape: [Int]
    let tokensPerUnit: Int
    let cell: Int?
    let audio: Audio?
    let video: Video?
    let preparation: Preparation?
    let preprocessor: String?
}

/// A rule that leads from a picture to tiles. etkit's docs/media.md has them in words.
struct Preparation: Decodable {
    enum Rule {
        case stretch
        case crop(Crop)
        case tile(Tile)
        case fit(Fit)
        case fill(Fill)
    }

    struct Crop: Decodable {
        let shortestEdge: Int
    }

    struct Tile: Decodable {
        let longestEdge: Int
        let split: Bool
        let beforeTile: String
        let afterRow: String
        let afterTiles: String
        let beforeThumbnail: String
    }

    struct Fit: Decodable {
        let minPixels: Int
        let maxPixels: Int
        let lowPixels: Int
        let maxRatio: Int
        let tiles: Grid?
    }

    struct Grid: Decodable {
        let side: Int
        let least: Int
        let most: Int
        let abovePixels: Int
        let beforeTile: String
        let beforeThumbnail: String?
    }

    struct Fill: Decodable {
        let maxPixels: Int
        let lowPixels: Int
    }

    private enum CodingKeys: CodingKey {
        case rule, resample
    }

    let rule: Rule
    let filter: Filter

    init(from decoder: Decoder) throws {
        let fields = try decoder.container(keyedBy: CodingKeys.self)
        filter = try fields.decode(Filter.self, forKey: .resample)
        switch try fields.decode(String.self, forKey: .rule) {
        case "stretch": rule = .stretch
        case "crop": rule = .crop(try Crop(from: decoder))
        case "tile": rule = .tile(try Tile(from: decoder))
        case "fit": rule = .fit(try Fit(from: decoder))
        case "fill": rule = .fill(try Fill(from: decoder))
        case let name: throw EtkitError("This package doesn't know the rule \(name) for pictures.")
        }
    }
}
