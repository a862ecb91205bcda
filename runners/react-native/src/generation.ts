/** One reply of the library's runner, which works on another thread. */

import { type llm, wrapAsync } from "react-native-executorch";
import { scheduleOnRN } from "react-native-worklets";
import type { TextStream } from "./tokens";

/** Fills `stream`, and says whether the reply came to its own end. `isCancelled` is asked after each token. */
export async function generate(
  runner: llm.LLMRunner,
  prompt: llm.Prompt,
  config: llm.LLMGenerationConfig,
  stopTokens: readonly string[],
  stream: TextStream,
  isCancelled: () => boolean,
): Promise<boolean> {
  let taken = 0;
  let isRunning = true;
  const take = (token: string) => {
    if (!isRunning) return;
    taken++;
    stream.add(token);
    if (stream.hasStopped || isCancelled()) runner.stop();
  };
  try {
    const { tokens, hasEnded } = await wrapAsync(run)(runner, prompt, config, stopTokens, take);
    // The result may overtake the last tokens on their way between the threads.
    for (const token of tokens.slice(taken)) stream.add(token);
    stream.close();
    return hasEnded || stream.hasStopped;
  } finally {
    isRunning = false;
  }
}

function run(
  runner: llm.LLMRunner,
  prompt: llm.Prompt,
  config: llm.LLMGenerationConfig,
  stopTokens: readonly string[],
  onToken: (token: string) => void,
): { tokens: string[]; hasEnded: boolean } {
  "worklet";
  const tokens: string[] = [];
  let hasEnded = false;
  runner.generate(prompt, config, (token) => {
    // The runner neither checks the first token for a stop, nor heeds stop() during it.
    hasEnded = hasEnded || stopTokens.includes(token);
    if (hasEnded) {
      runner.stop();
    } else {
      tokens.push(token);
      scheduleOnRN(onToken, token);
    }
  });
  return { tokens, hasEnded };
}
