// Under Node there is one thread, so a worklet is a plain call.
export const createWorkletRuntime = () => ({});

export async function runOnRuntimeAsync<A>(_runtime: unknown, work: (argument: A) => unknown, argument: A) {
  return work(argument);
}

/** With LATE_CALLBACKS, they arrive after the worklet's result, as they may between threads. */
export function scheduleOnRN<A>(callback: (argument: A) => void, argument: A): void {
  if (process.env.LATE_CALLBACKS) setImmediate(callback, argument);
  else callback(argument);
}

export function createSynchronizable<T>(initial: T) {
  let value = initial;
  return {
    getBlocking: () => value,
    setBlocking: (changed: T) => {
      value = changed;
    },
  };
}
