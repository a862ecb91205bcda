package example

import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer
import etkit.Model
import etkit.Picture
import etkit.Sound
import java.io.File

// A bundle's README takes the lines between a README and the next END. The tests run them.

fun firstReply(folder: File, show: (String) -> Unit) {
    // README text
    Model(folder).use { model ->
        val chat = model.chat()
        chat.send("Name a fruit.") { piece -> show(piece) }
    }
    // END
}

fun firstLook(folder: File, picture: Picture, show: (String) -> Unit) {
    // README image
    Model(folder).use { model ->
        val chat = model.chat()
        chat.send("What is this?", pictures = listOf(picture)) { piece -> show(piece) }
    }
    // END
}

fun firstHearing(folder: File, samples: FloatArray, show: (String) -> Unit) {
    // README audio
    Model(folder).use { model ->
        val chat = model.chat()
        chat.send("What is said here?", sounds = listOf(Sound(samples, rate = 16000))) { piece -> show(piece) }
    }
    // END
}

fun firstTranscript(folder: File, samples: FloatArray, show: (String) -> Unit) {
    // README speech
    Model(folder).use { model ->
        show(model.transcribe(Sound(samples, rate = 16000)))
    }
    // END
}

fun firstEmbedding(folder: File, use: (FloatArray) -> Unit) {
    // README embedding
    Model(folder).use { model ->
        val options = mapOf("addSpecialTokens" to "false", "truncation" to "false", "padding" to "false")
        val tokenizer = HuggingFaceTokenizer.newInstance(model.tokenizerFile.toPath(), options)
        use(model.embed("A ferry in fog") { text -> tokenizer.encode(text).ids })
    }
    // END
}
