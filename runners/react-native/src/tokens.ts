/**
 * From tokens to text, without losing a character that is spread over several.
 *
 * The library makes a JavaScript string of each token's bytes alone, and part of a character doesn't survive that.
 * A tokenizer without its decoder gives tokens as the vocabulary spells them, which is always whole characters.
 */

import RNBlobUtil from "react-native-blob-util";
import { type Bundle, readJson, type Spelling } from "./bundle";

// Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
const BYTES = Array.from({ length: 256 }, (_, byte) => byte);
const UNPRINTABLE = BYTES.filter((byte) => byte <= 32 || (byte >= 127 && byte <= 160) || byte === 173);

// Bytes are held as a string of one character each. Hermes has no TextDecoder.
const TAIL = "[\x80-\xbf]";
const START_OF_3 = `(?:\xe0[\xa0-\xbf]|\xed[\x80-\x9f]|[\xe1-\xec\xee\xef]${TAIL})`;
const START_OF_4 = `(?:\xf0[\x90-\xbf]|\xf4[\x80-\x8f]|[\xf1-\xf3]${TAIL})`;
const WHOLE = `[\xc2-\xdf]${TAIL}|${START_OF_3}${TAIL}|${START_OF_4}${TAIL}{2}`;
const UNFINISHED = `${START_OF_4}${TAIL}?|${START_OF_3}|[\xc2-\xf4]`;
const BEYOND_ASCII = new RegExp(`(${WHOLE})|${UNFINISHED}|[\x80-\xff]`, "g");
const UNFINISHED_END = new RegExp(`(?:${UNFINISHED})$`);

/** A copy of the bundle's tokenizer without its decoder. It is made once, in the app's cache. */
export async function spellingTokenizer({ folder, manifest }: Bundle): Promise<string> {
  const name = String(manifest.device.tokenizer.file);
  const copy = `${RNBlobUtil.fs.dirs.CacheDir}/etkit-${manifest.files[name]?.sha256}-tokenizer.json`;
  if (!(await RNBlobUtil.fs.exists(copy))) {
    const fields = (await readJson(`${folder}/${name}`)) as object;
    const partial = `${copy}.${Math.random()}`; // an app that is closed meanwhile leaves no half of a copy
    await RNBlobUtil.fs.writeFile(partial, JSON.stringify({ ...fields, decoder: null }), "utf8");
    await RNBlobUtil.fs.mv(partial, copy);
  }
  return copy;
}

/** One reply's text. It holds back an unfinished character, and what may become a stop text. */
export class TextStream {
  text = "";
  hasStopped = false;
  private bytes = "";
  private held = "";

  constructor(
    private readonly spelling: Spelling,
    private readonly stopTexts: readonly string[],
    private readonly onText?: (text: string) => void,
  ) {}

  add(token: string): void {
    if (this.spelling === null) {
      this.show(token, false);
      return;
    }
    const bytes = this.bytes + bytesOf(token, this.spelling);
    this.bytes = UNFINISHED_END.exec(bytes)?.[0] ?? "";
    this.show(decoded(bytes.slice(0, bytes.length - this.bytes.length)), false);
  }

  close(): void {
    this.show(decoded(this.bytes), true);
  }

  private show(added: string, isLast: boolean): void {
    if (this.hasStopped) return;
    const text = this.held + added;
    const stops = this.stopTexts.map((stop) => text.indexOf(stop)).filter((index) => index >= 0);
    this.hasStopped = stops.length > 0;
    let end = Math.min(text.length, ...stops);
    if (!this.hasStopped && !isLast) {
      end = 0;
      while (end < text.length && !this.stopTexts.some((stop) => stop.startsWith(text.slice(end)))) end++;
    }
    this.held = text.slice(end);
    this.text += text.slice(0, end);
    if (end) this.onText?.(text.slice(0, end));
  }
}

function bytesOf(token: string, spelling: "byte_level" | "pieces"): string {
  if (spelling === "pieces") {
    const isOneByte = /^<0x[0-9A-F]{2}>$/.test(token);
    return isOneByte ? String.fromCharCode(Number(token.slice(1, -1))) : encoded(token.replace(/▁/g, " "));
  }
  const bytes = [...token].map((character) => byteOf(character.charCodeAt(0)));
  // An added token is spelt as plain text.
  return bytes.includes(undefined) ? encoded(token) : String.fromCharCode(...(bytes as number[]));
}

function byteOf(code: number): number | undefined {
  if (code >= 256) return UNPRINTABLE[code - 256];
  return UNPRINTABLE.includes(code) ? undefined : code;
}

function encoded(text: string): string {
  return encodeURIComponent(text).replace(/%(..)/g, (_, hex) => String.fromCharCode(Number.parseInt(hex, 16)));
}

function decoded(bytes: string): string {
  const escaped = (whole: string) => [...whole].map((byte) => `%${byte.charCodeAt(0).toString(16)}`).join("");
  return bytes.replace(BEYOND_ASCII, (_, whole?: string) => (whole ? decodeURIComponent(escaped(whole)) : "\ufffd"));
}
