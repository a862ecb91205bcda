/** A chat on the library's runner and the bundle's template. docs/react-native.md compares it with the library's own. */

import { isRnExecuTorchError, llm, wrapAsync } from "react-native-executorch";
import { type Bundle, normalized, readBundle, readJson } from "./bundle";
import {
  type ChatSettings,
  canRewind,
  chatFacts,
  chatModel,
  generationConfig,
  initialMessages,
  stopTokens,
} from "./chatOptions";
import { generate } from "./generation";
import { oneTile } from "./pictures";
import { type Reply, readReply, withThinkingClosed } from "./replies";
import { divided, utf8Length } from "./text";
import { spellingTokenizer, TextStream } from "./tokens";

export interface ChatReply extends Reply {
  finishReason: "stop" | "length" | "context" | "interrupted";
  /** How many old turns were dropped to make room. */
  trimmedTurns: number;
}

/** Gets all that the model writes, with its thinking and calls, in whole characters. */
type OnText = (text: string) => void;

/** A user's message, and all that followed it. It is kept or dropped whole. */
type Turn = readonly llm.ChatMessage[];

export async function openChat(folder: string, settings: ChatSettings = {}): Promise<Chat> {
  const bundle = await readBundle(folder);
  const model = chatModel(bundle, settings);
  generationConfig(settings); // refuse bad settings before the model loads
  const tokenizer = chatFacts(bundle).spelling ? await spellingTokenizer(bundle) : model.tokenizerPath;
  const { chatTemplate } = llm.parseTokenizerConfig(await readJson(model.tokenizerConfigPath));
  // The library's type demands `execute`, which only its own session calls.
  const tools = settings.tools?.map((tool) => ({ ...tool, execute: () => "" }));
  const prompter = llm.createChatPreprocessor({ ...model, chatTemplate, tools });
  try {
    const runner = await wrapAsync(llm.createLLMRunner)(model.modelPath, tokenizer, model.modalities);
    return new Chat(bundle, settings, prompter, runner);
  } catch (error) {
    prompter.dispose();
    throw error;
  }
}

export class Chat {
  private turns: readonly Turn[] = [];
  private cached = 0; // how many messages the cache holds, the system's among them
  private state: "idle" | "replying" | "cancelled" = "idle";

  constructor(
    private readonly bundle: Bundle,
    private readonly settings: ChatSettings,
    private readonly prompter: llm.ChatPreprocessor,
    private readonly runner: llm.LLMRunner,
  ) {}

  async send(content: llm.ChatMessageContent, onText?: OnText): Promise<ChatReply> {
    return this.alone(async () => {
      const parts = [];
      for (const part of typeof content === "string" ? [content] : content) parts.push(await this.prepared(part));
      return this.reply([...this.turns, [{ role: "user", content: parts }]], onText);
    });
  }

  /** One result for each of the last reply's `toolCalls`, in their order. */
  async sendToolResults(results: readonly string[], onText?: OnText): Promise<ChatReply> {
    const last = this.turns.at(-1);
    if (!last || !results.length) throw new Error("Send one result for each call of the last reply.");
    const messages = results.map((text) => ({ role: "tool", content: normalized(this.bundle, text) }) as const);
    return this.alone(() => this.reply([...this.turns.slice(0, -1), [...last, ...messages]], onText));
  }

  /** Ends the reply that is being written. What there is of it stays in the conversation. */
  stop(): void {
    if (this.state === "replying") this.state = "cancelled";
  }

  reset(): void {
    this.requireIdle();
    this.turns = [];
    this.cached = 0;
  }

  dispose(): void {
    this.runner.dispose();
    this.prompter.dispose();
  }

  /** One reply at a time. One that fails leaves the conversation as it was. */
  private async alone(work: () => Promise<ChatReply>): Promise<ChatReply> {
    this.requireIdle();
    this.state = "replying";
    try {
      return await work();
    } catch (error) {
      this.cached = 0;
      throw error;
    } finally {
      this.prompter.clear();
      this.state = "idle";
    }
  }

  private async prepared(part: string | llm.ChatMediaInput): Promise<string | llm.ChatMediaInput> {
    if (typeof part === "string") return normalized(this.bundle, part);
    if (part.kind === "audio") throw new Error("The library takes no audio in a chat.");
    if (!this.settings.pictures) throw new Error("To send a picture, open the chat with the setting `pictures`.");
    return { kind: "image", image: await oneTile(this.bundle, part.image) };
  }

  private async reply(wanted: readonly Turn[], onText?: OnText): Promise<ChatReply> {
    const { bundle, runner, settings } = this;
    const config = generationConfig(settings);
    const opening = this.prompter.process(this.messages(wanted), 0, { addGenPrompt: true }) as string;
    const reserve = Math.min(config.maxNewTokens, Math.floor(bundle.manifest.limits.stock_context / 4));
    const openingTokens = await this.countTokens(opening);
    const turns = await this.prefillNewest(wanted, openingTokens + reserve);

    const { pos, remainingTokens } = runner.getKVCacheState();
    const maxNewTokens = Math.max(1, Math.min(config.maxNewTokens, remainingTokens - openingTokens));
    const stream = new TextStream(chatFacts(bundle).spelling, bundle.manifest.stop_texts, onText);
    const isCancelled = () => this.state === "cancelled";
    const limited = { ...config, maxNewTokens };
    const hasEnded = await generate(runner, this.segments(opening), limited, stopTokens(bundle), stream, isCancelled);

    // The next turn feeds the reply again, as the template writes it.
    if (canRewind(bundle)) runner.reset(pos);
    else this.cached = 0;
    const said = { role: "assistant", content: normalized(bundle, stream.text) } as const;
    this.turns = turns.map((turn, index) => (index === turns.length - 1 ? [...turn, said] : turn));

    let finishReason: ChatReply["finishReason"] = maxNewTokens < config.maxNewTokens ? "context" : "length";
    if (isCancelled()) finishReason = "interrupted";
    if (hasEnded) finishReason = "stop";
    const { prompt } = bundle.manifest.device;
    const text = hasEnded ? withThinkingClosed(stream.text, opening, prompt) : stream.text;
    const reply = readReply(text, opening, prompt, settings.tools ?? []);
    return { ...reply, finishReason, trimmedTurns: wanted.length - turns.length };
  }

  /** The runner can count a text only by feeding it. A cache that holds messages is one that can be rewound. */
  private async countTokens(text: string): Promise<number> {
    if (this.runner.getKVCacheState().remainingTokens < utf8Length(text)) this.cached = 0;
    if (this.cached === 0) this.runner.reset();
    const { pos } = this.runner.getKVCacheState();
    await wrapAsync(this.runner.prefill)(this.segments(text));
    const count = this.runner.getKVCacheState().pos - pos;
    if (this.cached > 0) this.runner.reset(pos);
    return count;
  }

  /** Brings the cache up to date with the newest turns that leave `room`, and returns those. */
  private async prefillNewest(turns: readonly Turn[], room: number): Promise<readonly Turn[]> {
    const messages = this.messages(turns);
    if (this.cached === 0) this.runner.reset();
    const added = this.prompter.process(messages, messages.length - this.cached, { addGenPrompt: false });
    try {
      await wrapAsync(this.runner.prefill)(this.segments(added));
      this.cached = messages.length;
      if (turns.length === 1 || this.runner.getKVCacheState().remainingTokens >= room) return turns;
    } catch (error) {
      // The runner can't count a text beforehand. The model's file fails at a position past its context.
      if (!isRnExecuTorchError(error, "EXECUTION_FAILED")) throw error;
      if (turns.length === 1) {
        const context = this.bundle.manifest.limits.stock_context;
        throw new Error(`The turn doesn't fit the context of ${context} positions: ${error.message}`);
      }
    }
    this.cached = 0;
    return this.prefillNewest(turns.slice(Math.ceil(turns.length / 2)), room); // half, so that this is rare
  }

  /** The text runner divides a prompt by itself, and the multimodal one doesn't. */
  private segments(prompt: llm.Prompt): llm.Prompt {
    const { media, limits, device } = this.bundle.manifest;
    if (!media.length) return prompt;
    return (typeof prompt === "string" ? [prompt] : prompt).flatMap<string | llm.MediaInput>((part) =>
      typeof part === "string" ? divided(part, limits.max_input_length, device.prompt.special_tokens) : part,
    );
  }

  private messages(turns: readonly Turn[]): llm.ChatMessage[] {
    return [...initialMessages(this.bundle, this.settings), ...turns.flat()];
  }

  private requireIdle(): void {
    if (this.state !== "idle") throw new Error("The chat is still writing a reply. Wait for it, or stop it first.");
  }
}
