/** What Python asks an app to do. Each job takes JSON and gives JSON, which Python judges. */

import { readFileSync } from "node:fs";
import {
  type ChatSettings,
  chatOptions,
  embedderOptions,
  embeddingText,
  oneTile,
  openChat,
  readBundle,
  speechOptions,
} from "etkit-react-native";
import {
  createLLMChatSession,
  createTextEmbedder,
  createWhisperSpeechToText,
  type cv,
  type FsmnVadModel,
  llm,
  type WhisperLanguage,
} from "react-native-executorch";
import { converse } from "../example";
import { readJson, type Spelling } from "../src/bundle";
import { chatModel } from "../src/chatOptions";
import { readReply, withThinkingClosed } from "../src/replies";
import { TextStream } from "../src/tokens";
import { UNUSED_VAD_PATH } from "./native";

/** A picture is a file of RGB bytes. */
type Picture = { file: string; width: number; height: number };
type Content = string | (string | Picture)[];
type Step = { say?: Content; results?: string[]; stopAfter?: number; reset?: boolean };
type Conversation = { folder: string; settings: ChatSettings };

function bufferOf({ file, width, height }: Picture): cv.ImageBuffer {
  return { data: readFileSync(file), width, height, format: "rgb", layout: "hwc" };
}

function contentOf(content: Content): llm.ChatMessageContent {
  if (typeof content === "string") return content;
  return content.map((part) => (typeof part === "string" ? part : { kind: "image", image: bufferOf(part) }));
}

/** Each tool answers with its arguments. */
function executable(settings: ChatSettings): ChatSettings<llm.ToolDefinition> {
  return { ...settings, tools: settings.tools?.map((tool) => ({ ...tool, execute: (args) => JSON.stringify(args) })) };
}

/** A step that fails gives its error, and the chat goes on. */
export async function chat({ folder, settings, steps }: Conversation & { steps: Step[] }) {
  const opened = await openChat(folder, settings);
  const replies = [];
  for (const { say = "", results, stopAfter, reset } of steps) {
    const streamed: string[] = [];
    const show = (text: string) => streamed.push(text) === stopAfter && opened.stop();
    if (reset) opened.reset();
    const reply = results ? opened.sendToolResults(results, show) : opened.send(contentOf(say), show);
    replies.push({ ...(await reply.catch((error) => ({ error: error.message }))), streamed });
  }
  opened.dispose();
  return replies;
}

/** The library's own session, and the messages that it ends with. */
export async function session(job: Conversation & { turns: Content[]; override?: object }) {
  const { model, options } = chatOptions(await readBundle(job.folder), executable(job.settings));
  const opened = await createLLMChatSession(model, { ...options, ...job.override });
  for (const turn of job.turns) await opened.sendMessage(contentOf(turn));
  opened.dispose();
  return opened.getHistory();
}

export async function example({ folder }: { folder: string }) {
  const shown: string[] = [];
  await converse(folder, (text) => shown.push(text));
  return shown;
}

/** The prompt in the parts that a session would feed: one for each message, and the reply's opening. */
export async function prompt(job: Conversation & { messages: { role: "user"; content: string }[] }) {
  const model = chatModel(await readBundle(job.folder), job.settings);
  const { chatTemplate } = llm.parseTokenizerConfig(await readJson(model.tokenizerConfigPath));
  const prompter = llm.createChatPreprocessor({ ...model, chatTemplate, tools: executable(job.settings).tools });
  const history = job.messages;
  const parts = history.map((_, index) => prompter.process(history.slice(0, index + 1), 1, { addGenPrompt: false }));
  return [...parts, prompter.process(history, 0, { addGenPrompt: true })];
}

/** The floats that the encoder gets. */
export async function tile({ folder, settings, picture }: Conversation & { picture: Picture }) {
  const bundle = await readBundle(folder);
  const prompter = llm.createChatPreprocessor({
    ...chatModel(bundle, settings),
    chatTemplate: "{{ messages[0].content }}",
  });
  const image = await oneTile(bundle, bufferOf(picture));
  return prompter.process([{ role: "user", content: [{ kind: "image", image }] }], 1)[1];
}

/** A template's prompt for one message, at the moment `now`. */
export function rendered({ chatTemplate, text, now }: { chatTemplate: string; text: string; now: string }) {
  const clock = Date;
  globalThis.Date = class extends clock {
    constructor() {
      super(now);
    }
  } as DateConstructor;
  try {
    return llm.createChatPreprocessor({ chatTemplate }).render([{ role: "user", content: text }]).text;
  } finally {
    globalThis.Date = clock;
  }
}

export async function reply({ folder, settings, before, said }: Conversation & { before: string; said: string }) {
  const { prompt } = (await readBundle(folder)).manifest.device;
  return readReply(withThinkingClosed(said, before, prompt), before, prompt, settings.tools ?? []);
}

export function pieces({ spelling, tokens, stopTexts }: { spelling: Spelling; tokens: string[]; stopTexts: string[] }) {
  const shown: string[] = [];
  const stream = new TextStream(spelling, stopTexts, (text) => shown.push(text));
  for (const token of tokens) stream.add(token);
  stream.close();
  return shown;
}

export async function transcribe(job: { folder: string; samples: number[]; language: WhisperLanguage }) {
  const options = speechOptions(await readBundle(job.folder), { modelPath: UNUSED_VAD_PATH } as FsmnVadModel);
  const recognizer = await createWhisperSpeechToText(options);
  const text = await recognizer.transcribe(Float32Array.from(job.samples), { language: job.language });
  recognizer.dispose();
  return { text, languages: options.supportedLanguages };
}

export async function embed({ folder, text, promptName }: { folder: string; text: string; promptName?: string }) {
  const bundle = await readBundle(folder);
  const embedder = await createTextEmbedder(embedderOptions(bundle));
  const embedding = await embedder.embed(embeddingText(bundle, text, promptName));
  embedder.dispose();
  return [...embedding];
}
