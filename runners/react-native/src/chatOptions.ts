/** From a bundle to the arguments of the library's `createLLMChatSession`. */

import type { LLMChatSessionOptions, LLMModel, LLMToolOpts, llm } from "react-native-executorch";
import { type Bundle, modelFiles, normalized, type ReactNative } from "./bundle";
import { pictureOptions } from "./pictures";
import { readReply } from "./replies";
import { anyOf } from "./text";

export type Tool = Pick<llm.ToolDefinition, "type" | "function">;

export interface ChatSettings<T extends Tool = Tool> {
  system?: string;
  tools?: readonly T[];
  /** Without it the model's template decides. */
  thinking?: boolean;
  /** For a chat with pictures. With "low", a model that would cut them into tiles gets each whole. */
  pictures?: "high" | "low";
  /** 512 by default. */
  maxNewTokens?: number;
  /** From 0, the default, to 1. */
  temperature?: number;
}

export function chatOptions(
  bundle: Bundle,
  settings: ChatSettings<llm.ToolDefinition> = {},
): { model: LLMModel; options: LLMChatSessionOptions } {
  const model = chatModel(bundle, settings);
  const stops = [...stopTokens(bundle), ...bundle.manifest.stop_texts];
  const options = {
    generationConfig: generationConfig(settings),
    initialMessages: initialMessages(bundle, settings),
    // Stop tokens too, since the runner doesn't check a reply's first token.
    stopRegex: stops.length ? new RegExp(anyOf(stops)) : undefined,
    toolOpts: settings.tools?.length ? toolOptions(bundle, settings.tools) : undefined,
    resetOnTurn: !canRewind(bundle),
  };
  return { model, options };
}

/** The files for these settings. It refuses those that the model can't follow. */
export function chatModel(bundle: Bundle, settings: ChatSettings): LLMModel {
  const files = modelFiles(bundle, "text-generation");
  const { device, media } = bundle.manifest;
  if (settings.tools?.length && !device.prompt.tools) throw new Error("This bundle has no pieces for tools.");
  if (settings.tools?.length && !device.prompt.tools?.calls.is_json) {
    throw new Error("This model's calls are not JSON, and this package reads no others.");
  }
  return {
    ...files,
    tokenizerConfigPath: `${bundle.folder}/${configFile(bundle, settings.thinking)}`,
    // These choose the multimodal runner, which such a file needs for plain text too.
    modalities: media.map(({ modality }) => modality),
    preprocessorConfig: settings.pictures && { image: pictureOptions(bundle, settings.pictures) },
  };
}

export function chatFacts({ manifest }: Bundle): ReactNative {
  const { react_native: facts, prompt } = manifest.device;
  if (facts) return facts;
  if (!prompt.turns.first) throw new Error("This model's chat template has no fixed pieces to make prompts of.");
  throw new Error("This bundle is older than its template for React Native. Export the model again.");
}

/** A ring has few slots to spare and a recurrent state none, so neither can go back over a whole reply. */
export function canRewind({ manifest }: Bundle): boolean {
  return manifest.limits.max_rewind === null;
}

export function stopTokens({ manifest }: Bundle): string[] {
  return Object.values(manifest.stop_tokens).filter(Boolean);
}

export function generationConfig({ maxNewTokens = 512, temperature = 0 }: ChatSettings) {
  if (!Number.isInteger(maxNewTokens) || maxNewTokens < 1) throw new Error("maxNewTokens has to be 1 or more.");
  if (!(temperature >= 0 && temperature <= 1)) throw new Error("temperature has to be from 0 to 1.");
  return { echo: false, maxNewTokens, temperature };
}

export function initialMessages(bundle: Bundle, { system }: ChatSettings): llm.ChatMessage[] {
  return system ? [{ role: "system", content: normalized(bundle, system) }] : [];
}

function configFile(bundle: Bundle, thinking: boolean | undefined): string {
  const facts = chatFacts(bundle);
  if (thinking === undefined) return facts.config;
  const choice = thinking ? "on" : "off";
  const thinksByItself = Boolean(bundle.manifest.device.prompt.thinking?.markers);
  if (!facts.thinking[choice] && thinking !== thinksByItself) {
    throw new Error(`This bundle has no pieces for thinking ${choice}.`);
  }
  return facts.thinking[choice] ?? facts.config;
}

function toolOptions(bundle: Bundle, tools: readonly llm.ToolDefinition[]): LLMToolOpts {
  if (!canRewind(bundle)) {
    throw new Error("The library's session rewinds between calls, which this model's cache can't. Use openChat.");
  }
  const parseToolCalls = (generated: string) => {
    const { toolCalls } = readReply(generated, "", bundle.manifest.device.prompt, tools);
    // The template writes no calls of its own, so the message keeps the model's.
    return { toolCalls: toolCalls.map((call) => ({ function: call })), textContent: generated };
  };
  return { tools, parseToolCalls };
}
