/** A regular expression's source that matches any of `texts` as it is written. */
export function anyOf(texts: readonly string[]): string {
  return texts.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
}

/** No token is shorter than a byte, so this bounds a text's tokens. */
export function utf8Length(text: string): number {
  let length = 0;
  for (const character of text) {
    const code = character.codePointAt(0) ?? 0;
    length += 1 + [0x80, 0x800, 0x10000].filter((least) => code >= least).length;
  }
  return length;
}

/** Segments of at most `limit` tokens, cut where they tokenize as the whole text does. */
export function divided(text: string, limit: number, specialTokens: readonly string[]): string[] {
  const runs = specialTokens.length ? text.split(new RegExp(`(${anyOf(specialTokens)})`)) : [text];
  const words = runs.flatMap((run) => run.split(/(?<=\S)(?= )/));
  const parts = words.flatMap((word) => (specialTokens.includes(word) || utf8Length(word) <= limit ? word : [...word]));
  const segments: string[] = [];
  let segment = "";
  for (const part of parts) {
    if (segment && utf8Length(segment + part) > limit) {
      segments.push(segment);
      segment = "";
    }
    segment += part;
  }
  return segment ? [...segments, segment] : segments;
}
