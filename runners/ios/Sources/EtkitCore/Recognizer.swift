import Foundation

/// Whisper, by the methods of ExecuTorch's speech runner. Use it from one thread at a time, and not the main one.
public final class Recognizer {
    /// Added to a language's token, as the start token, it asks for a translation.
    private static let translating = 1_000_000
    /// A window that never gets this loud, -60 dB, is skipped: in silence the model makes up words.
    private static let faintest: Float = 0.001

    private let speech: Manifest.Speech
    private let context: Int
    private let model: Program
    private let preprocessor: Program
    private let vocabulary: [Int: String]

    init(_ bundle: ModelBundle, _ speech: Manifest.Speech) throws {
        self.speech = speech
        context = bundle.manifest.limits.context
        model = try bundle.program("model.pte")
        preprocessor = try bundle.program(speech.preprocessor)
        // Nothing is encoded, so the checkpoint's own file serves even where ExecuTorch can't use it.
        vocabulary = try TokenizerFile(bundle.file("tokenizer.json")).vocabulary()
    }

    /// `samples` are mono, at the model's rate of 16,000 Hz.
    public func transcribe(_ samples: [Float], language: String? = nil, translate: Bool = false) throws -> String {
        try transcribe(Sound(samples: samples, rate: speech.sampleRate), language: language, translate: translate)
    }

    /// `language` is a code such as "fr", and is otherwise detected. `translate` writes English.
    public func transcribe(_ sound: Sound, language: String? = nil, translate: Bool = false) throws -> String {
        let start = try startToken(language, translate)
        var (rest, text) = (sound.mono(at: speech.sampleRate)[...], Bytes())
        while !rest.isEmpty {
            let window = firstWindow(of: rest)
            if window.contains(where: { abs($0) >= Self.faintest }) { text += try read(window, start) }
            rest = rest[window.endIndex...]
        }
        return text.trimmed.string
    }

    /// From this token, the decoder forces the rest of its prompt.
    private func startToken(_ language: String?, _ translate: Bool) throws -> Int {
        if speech.languages.isEmpty, language == nil || language == "en" { return speech.startToken }
        guard let code = language ?? speech.language else {
            return (translate ? speech.tasks["translate"] : nil) ?? speech.startToken
        }
        guard let token = speech.languages[code] else { throw EtkitError("This model has no language \(code).") }
        return translate || speech.task == "translate" ? token + Self.translating : token
    }

    /// Ends at the quietest tenth of a second in its last quarter, so that no word is cut.
    private func firstWindow(of samples: ArraySlice<Float>) -> ArraySlice<Float> {
        let (length, step) = (speech.sampleRate * speech.windowSeconds, speech.sampleRate / 10)
        guard samples.count > length else { return samples }
        let end = samples.startIndex + length
        let moments = stride(from: end - step, through: end - length / 4, by: -step).map { start in
            (middle: start + step / 2, energy: samples[start..<start + step].reduce(0) { $0 + $1 * $1 })
        }
        return samples[..<(moments.min { $0.energy < $1.energy }?.middle ?? end)]
    }

    private func read(_ window: ArraySlice<Float>, _ start: Int) throws -> Bytes {
        let features = try preprocessor.call("forward", [.floats(Floats(Array(window), shape: [window.count]))])
        let states = try model.call("encoder", [.floats(features)])
        var (token, text) = (start, Bytes())
        for position in 0..<Int64(context) {
            let arguments: [Argument] = [
                .integers([Int64(token)], shape: [1, 1]), .floats(states), .integers([position], shape: [1]),
            ]
            let logits = try model.call("text_decoder", arguments).values
            token = logits.indices.max { logits[$0] < logits[$1] } ?? speech.endToken
            if token == speech.endToken { break }
            // The tokens after the end's are no words: those of the prompt, and the timestamps.
            if token < speech.endToken { text += Spelling.byteLevel(added: []).bytes(of: vocabulary[token] ?? "") }
        }
        return text
    }
}
