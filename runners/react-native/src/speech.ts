import { type FsmnVadModel, WHISPER_LANGUAGES, type WhisperSttModel } from "react-native-executorch";
import { type Bundle, modelFiles } from "./bundle";

/** For `createWhisperSpeechToText`. That always loads `vadModel`, one of the library's own, though only streams use it. */
export function speechOptions(bundle: Bundle, vadModel: FsmnVadModel): WhisperSttModel {
  const files = modelFiles(bundle, "automatic-speech-recognition");
  const languages = WHISPER_LANGUAGES.filter((code) => code in (bundle.manifest.speech?.languages ?? {}));
  // A model for English alone has no tokens for languages. The library picks its prompt by this list.
  return { ...files, supportedLanguages: languages.length ? languages : ["en"], vadModel };
}
