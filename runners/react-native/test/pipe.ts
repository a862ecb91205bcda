/** Calls to bridge.py, a line of JSON each way. They block, as the library's native calls do. */

import { readSync, writeSync } from "node:fs";

const [input, output] = String(process.env.BRIDGE_PIPES).split(",").map(Number) as [number, number];

export function send(message: unknown): void {
  const bytes = Buffer.from(`${JSON.stringify(message)}\n`);
  for (let done = 0; done < bytes.length; ) done += writeSync(output, bytes, done);
}

/** The bridge sends nothing more until it is answered, so a read never passes a line's end. */
function receive() {
  const buffer = Buffer.alloc(1 << 16);
  let line = "";
  while (!line.endsWith("\n")) {
    const length = readSync(input, buffer);
    if (!length) throw new Error("The bridge has closed.");
    line += buffer.toString("ascii", 0, length);
  }
  return JSON.parse(line);
}

/** `onToken` says whether to stop. */
export function call<T>(
  target: number | null,
  method: string,
  args: unknown[],
  onToken?: (token: string) => boolean,
): T {
  send({ target, method, args });
  for (;;) {
    const answer = receive();
    if ("error" in answer)
      throw Object.assign(new Error(answer.error), { name: "RnExecuTorchError", code: answer.code });
    if ("result" in answer) return answer.result;
    send(onToken?.(answer.token) ?? false);
  }
}
