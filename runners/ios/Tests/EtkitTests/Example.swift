// A bundle's README takes the marked lines. They block, so an app runs them off the main thread.

import Etkit
import Foundation

func firstReply(folder: URL, show: @escaping (String) -> Void) throws {
    // README text
    let chat = try ModelBundle(folder: folder).chat()
    try chat.send("Name a fruit.") { piece in show(piece) }
    // END
}

func firstLook(folder: URL, picture: Picture, show: @escaping (String) -> Void) throws {
    // README image
    let chat = try ModelBundle(folder: folder).chat()
    try chat.send("What is this?", pictures: [picture]) { piece in show(piece) }
    // END
}

func firstHearing(folder: URL, samples: [Float], show: @escaping (String) -> Void) throws {
    // README audio
    let chat = try ModelBundle(folder: folder).chat()
    let sound = try Sound(samples: samples, rate: 16000)
    try chat.send("What is said here?", sounds: [sound]) { piece in show(piece) }
    // END
}

func firstTranscript(folder: URL, samples: [Float], show: (String) -> Void) throws {
    // README speech
    let recognizer = try ModelBundle(folder: folder).recognizer()
    show(try recognizer.transcribe(Sound(samples: samples, rate: 16000)))
    // END
}

func firstEmbedding(folder: URL, encode: @escaping (String) -> [Int], use: ([Float]) -> Void) throws {
    // README embedding
    // `encode` is the app's tokenizer, on the bundle's file. It must add no special tokens.
    let embedder = try ModelBundle(folder: folder).embedder(encode: encode)
    use(try embedder.embed("A ferry in fog"))
    // END
}
