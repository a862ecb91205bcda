/// Takes pictures and sounds through etkit.json's rules, and then through their preprocessor.
final class MediaPreparer {
    private let bundle: ModelBundle
    private var preprocessors: [Medium.Modality: Program] = [:]

    init(_ bundle: ModelBundle) {
        self.bundle = bundle
    }

    func segments(of picture: Picture, isLowDetail: Bool) throws -> [Segment] {
        let (medium, preprocessor) = try encoder(for: .image)
        return try Tiler(medium).parts(of: picture, isLowDetail: isLowDetail).map { part in
            switch part {
            case .text(let text):
                return .text(text)
            case .tile(let tile):
                let unit = try preprocessor.call("forward", arguments(for: tile, medium))
                return .image(unit, mostPositions: medium.tokensPerUnit)
            }
        }
    }

    func segments(of sound: Sound) throws -> [Segment] {
        let (medium, preprocessor) = try encoder(for: .audio)
        guard let audio = medium.audio else { throw EtkitError("This bundle has no rule for sounds.") }
        guard sound.seconds <= Double(audio.maxSeconds) else {
            throw EtkitError("This bundle takes at most \(audio.maxSeconds) s of sound at a time.")
        }
        let samples = sound.mono(at: audio.sampleRate)
        guard !samples.isEmpty else { throw EtkitError("The sound is empty.") }
        let chunks = try preprocessor.call("forward", [.floats(Floats(samples, shape: [samples.count]))])
        let length = chunks.values.count / chunks.shape[0]
        return (0..<chunks.shape[0]).map { index in
            let values = Array(chunks.values[index * length..<(index + 1) * length])
            return .audio(Floats(values, shape: [1] + chunks.shape.dropFirst()), mostPositions: medium.tokensPerUnit)
        }
    }

    private func arguments(for tile: Picture, _ medium: Medium) -> [Argument] {
        guard let cell = medium.cell else { return [.bytes(tile.rgb, shape: [tile.height, tile.width, 3])] }
        // A picture stands for each frame of a unit.
        let frames = medium.video?.framesPerUnit ?? 1
        let bitmaps = Array(repeatElement(tile.rgb, count: frames).joined())
        return [
            .bytes(bitmaps, shape: [frames, tile.size.area / (cell * cell), cell * cell * 3]),
            .integers([Int64(tile.width / cell)], shape: [1]),
        ]
    }

    private func encoder(for modality: Medium.Modality) throws -> (Medium, Program) {
        guard let medium = bundle.manifest.media.first(where: { $0.modality == modality }),
            let file = medium.preprocessor
        else { throw EtkitError("This bundle has no \(modality) encoder.") }
        let preprocessor = try preprocessors[modality] ?? bundle.program(file)
        preprocessors[modality] = preprocessor
        return (medium, preprocessor)
    }
}
