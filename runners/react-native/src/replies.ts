/** A reply's thinking, text and calls, by the markers in etkit.json. */

import type { Prompt } from "./bundle";
import type { Tool } from "./chatOptions";
import { anyOf } from "./text";

export interface Call {
  name: string;
  arguments: Record<string, unknown>;
}

export interface Reply {
  /** What the model says, without its thinking and its calls. */
  text: string;
  thinking: string | null;
  toolCalls: Call[];
  malformedCalls: { text: string; problem: string }[];
}

/** `before` is the end of the prompt, which may open the thinking. */
export function readReply(generated: string, before: string, prompt: Prompt, tools: readonly Tool[]): Reply {
  const reply: Reply = { ...withoutThinking(generated, before, prompt), toolCalls: [], malformedCalls: [] };
  if (!tools.length || !prompt.tools) return reply;
  const { open, close } = prompt.tools.calls;
  const opening = anyOf(open) || '^\\s*(?=\\{\\s*"name")';
  const closing = close.length ? `${anyOf(close)}|$` : "$";
  const rest = reply.text.replace(new RegExp(`(?:${opening})([^]*?)(?:${closing})`, "g"), (whole, inside: string) => {
    try {
      reply.toolCalls.push(...callsIn(inside, tools));
    } catch (error) {
      reply.malformedCalls.push({ text: whole.trim(), problem: (error as Error).message });
    }
    return "";
  });
  return rest === reply.text ? reply : { ...reply, text: rest.trim() };
}

/** A model that ends its reply without closing its thinking has answered there. */
export function withThinkingClosed(generated: string, before: string, prompt: Prompt): string {
  const markers = prompt.thinking?.markers;
  const { thinking } = withoutThinking(generated, before, prompt);
  if (!markers || !thinking || generated.includes(markers.close)) return generated;
  return markers.open + markers.close + thinking;
}

function withoutThinking(text: string, before: string, prompt: Prompt): Pick<Reply, "text" | "thinking"> {
  const markers = prompt.thinking?.markers;
  if (!markers) return { text, thinking: null };
  const open = markers.open.trim();
  const opensItself = text.trimStart().startsWith(open);
  if (!opensItself && !before.trimEnd().endsWith(open)) return { text, thinking: null };
  const [thinking = "", ...said] = (opensItself ? text.trimStart().slice(open.length) : text).split(markers.close);
  return { text: said.join(markers.close).trim(), thinking: thinking.trim() || null };
}

function callsIn(json: string, tools: readonly Tool[]): Call[] {
  const found = JSON.parse(json);
  return (Array.isArray(found) && found.length ? found : [found]).map((call) => {
    const tool = tools.find((candidate) => candidate.function.name === call?.name);
    if (!tool) throw new Error("it names none of the tools");
    const values = call.arguments ?? call.parameters ?? {};
    const required = tool.function.parameters?.required ?? [];
    if (typeof values !== "object" || Array.isArray(values) || !required.every((name) => name in values)) {
      throw new Error("it lacks an argument");
    }
    return { name: call.name, arguments: values };
  });
}
