/** A bundle's folder, and the parts of its etkit.json that this package reads. */

import RNBlobUtil from "react-native-blob-util";

const FORMAT_VERSION = 2;

export type Task = "text-generation" | "automatic-speech-recognition" | "feature-extraction";

export interface Preparation {
  rule: "stretch" | "crop" | "tile" | "fit" | "fill";
  resample: string;
  longest_edge?: number;
  split?: boolean;
}

export interface Medium {
  modality: "image" | "audio";
  unit_shape: number[];
  preparation: Preparation | null;
}

export interface Prompt {
  turns: Record<string, Record<string, string>>;
  special_tokens: string[];
  thinking?: { markers: { open: string; close: string } | null };
  tools?: { calls: { open: string[]; close: string[]; is_json: boolean } };
  unpooled_tokens?: Record<string, number>;
}

export type Spelling = "byte_level" | "pieces" | null;

export interface ReactNative {
  config: string;
  thinking: { on?: string; off?: string };
  spelling: Spelling;
  picture: { start: string; end: string; alpha: number[]; beta: number[] } | null;
}

export interface Manifest {
  format_version: number;
  task: Task;
  methods: Record<string, string>;
  stop_tokens: Record<string, string>;
  stop_texts: string[];
  limits: { stock_context: number; max_input_length: number; max_rewind: number | null };
  media: Medium[];
  speech: { languages: Record<string, number> } | null;
  files: Record<string, { sha256: string; size: number }>;
  device: {
    tokenizer: { file: string | null; notes: string[]; normalize: string | null };
    prompt: Prompt;
    react_native?: ReactNative | null;
  };
}

export interface Bundle {
  readonly folder: string;
  readonly manifest: Manifest;
}

/** `folder` is on the device, and has the files that `etkit export` wrote. */
export async function readBundle(folder: string): Promise<Bundle> {
  const path = folder.startsWith("file://") ? decodeURIComponent(folder.slice("file://".length)) : folder;
  if (!(await RNBlobUtil.fs.exists(`${path}/etkit.json`))) {
    throw new Error(`${path} has no etkit.json. Give the folder that \`etkit export\` wrote.`);
  }
  const manifest = (await readJson(`${path}/etkit.json`).catch(() => null)) as Manifest | null;
  if (!manifest?.format_version) throw new Error(`${path}/etkit.json is damaged. Copy the bundle again.`);
  if (manifest.format_version !== FORMAT_VERSION) {
    const versions = `format ${manifest.format_version}, and this package reads format ${FORMAT_VERSION}`;
    throw new Error(`${path} has ${versions}. Take the bundle and the package from one release of etkit.`);
  }
  if (!manifest.device) throw new Error(`${path} is not for phones. Export it with the default backend.`);
  for (const name of [...Object.values(manifest.methods), manifest.device.tokenizer.file]) {
    if (name) await requireWhole(`${path}/${name}`, manifest.files[name]?.size);
  }
  return { folder: path, manifest };
}

/** The runtime gives only a code for a file that was cut short. */
async function requireWhole(file: string, size: number | undefined): Promise<void> {
  const found = await RNBlobUtil.fs.stat(file).catch(() => null);
  if (Number(found?.size) !== size) throw new Error(`${file} is missing or incomplete. Copy the bundle again.`);
}

export async function readJson(path: string): Promise<unknown> {
  return JSON.parse(await RNBlobUtil.fs.readFile(path, "utf8"));
}

/** The two files that each of the library's tasks takes. */
export function modelFiles({ folder, manifest }: Bundle, task: Task): { modelPath: string; tokenizerPath: string } {
  if (manifest.task !== task) throw new Error(`This bundle is for ${manifest.task}, not for ${task}.`);
  const { file, notes } = manifest.device.tokenizer;
  if (file === null) throw new Error(notes[0]);
  if (new Set(Object.values(manifest.methods)).size > 1) {
    throw new Error("The library wants every method in one file. Export the model without --split.");
  }
  return { modelPath: `${folder}/model.pte`, tokenizerPath: `${folder}/${file}` };
}

/** ExecuTorch's tokenizer gets Unicode's forms wrong, so the bundle's file leaves them to the app. */
export function normalized({ manifest }: Bundle, text: string): string {
  const form = manifest.device.tokenizer.normalize;
  return form ? text.normalize(form) : text;
}
