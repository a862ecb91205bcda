/** What the library's C++ installs in an app, on bridge.py. Import it before the library. */

import { call } from "./pipe";
import { operation, type Packed, Tensor } from "./tensor";

/** The library loads a model for voice activity with every Whisper, and runs it only on streams. */
export const UNUSED_VAD_PATH = "unused-vad.pte";

function unusedVad() {
  const constant = (value: number) => ({ kind: "constant", value });
  const frames = { kind: "range", range: { min: 1, max: 1000, step: 1 } };
  const floats = (...shape: unknown[]) => [{ kind: "Tensor", dtype: "float32", shape }];
  const forward = { inputs: floats(frames, constant(512)), outputs: floats(constant(1), frames, constant(2)) };
  return { schema: { forward: { ...forward, runtimeConstraints: [] } }, dispose() {} };
}

function opened(kind: string, ...args: unknown[]) {
  const handle = call<number>(null, "open", [kind, ...args]);
  const method =
    <T>(name: string) =>
    (...values: unknown[]) =>
      call<T>(handle, name, values);
  return { handle, method, dispose: () => call(null, "close", [handle]) };
}

function loadModel(path: string) {
  if (path === UNUSED_VAD_PATH) return unusedVad();
  const { method, dispose } = opened("model", path);
  const execute = (name: string, inputs: Tensor[], outputs: Tensor[]) =>
    method<Packed[]>("execute")(name, inputs).map((packed, index) => outputs[index]?.unpack(packed));
  return { schema: method("schema")(), execute, dispose };
}

function loadTokenizer(path: string) {
  const { method, dispose } = opened("tokenizer", path);
  return {
    encode: (text: string) => Int32Array.from(method<number[]>("encode")(text)),
    decode: (ids: Int32Array) => method("decode")([...ids]),
    tokenToId: method("token_to_id"),
    getVocabSize: method("vocab_size"),
    dispose,
  };
}

function createLLMRunner(modelPath: string, tokenizerPath: string, modalities: string[]) {
  const { handle, method, dispose } = opened("runner", modelPath, tokenizerPath, modalities);
  let isStopped = false;
  const generate = (prompt: unknown, config: unknown, onToken: (token: string) => void) =>
    call(handle, "generate", [prompt, config], (token) => {
      isStopped = false; // each stop() reaches the runner once, during the token at which it was called
      onToken(token);
      return isStopped;
    });
  const stop = () => {
    isStopped = true;
  };
  return {
    generate,
    stop,
    prefill: method("prefill"),
    reset: method("reset"),
    getKVCacheState: method("state"),
    dispose,
  };
}

Object.assign(globalThis, {
  __rnexecutorch_jsi__: {
    createTensor: (...args: ConstructorParameters<typeof Tensor>) => new Tensor(...args),
    loadModel,
    llm: { createLLMRunner },
    nlp: { loadTokenizer },
    math: { argmax: operation("argmax") },
    cv: {
      resize: operation("resize"),
      toChannelsFirst: operation("channels_first"),
      normalize: operation("normalize"),
    },
  },
});
