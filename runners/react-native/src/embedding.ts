import type { TextEmbedderModel } from "react-native-executorch";
import { type Bundle, modelFiles, normalized } from "./bundle";

/** For `createTextEmbedder`. Pass each text through `embeddingText`. */
export function embedderOptions(bundle: Bundle): TextEmbedderModel {
  return modelFiles(bundle, "feature-extraction");
}

/** The text with its prompt and special tokens, which the bundle's tokenizer doesn't add. */
export function embeddingText(bundle: Bundle, text: string, promptName = ""): string {
  const { turns, unpooled_tokens: unpooled } = bundle.manifest.device.prompt;
  const form = turns[promptName];
  if (!form) {
    const names = Object.keys(turns).filter(Boolean).join(", ") || "none";
    throw new Error(`This embedder has no prompt named "${promptName}". It has: ${names}.`);
  }
  if (unpooled?.[promptName]) {
    throw new Error("This model leaves its prompt out of the pooling, which the library's embedder can't do.");
  }
  return form.before_text + normalized(bundle, text) + form.after_text;
}
