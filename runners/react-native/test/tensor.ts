/** The library's native tensor, and the operations on it that chats and Whisper use. */

import { call } from "./pipe";

const ARRAYS = { float32: Float32Array, uint8: Uint8Array, int32: Int32Array, int64: BigInt64Array };
type DType = keyof typeof ARRAYS;

export interface Packed {
  dtype: DType;
  shape: number[];
  base64: string;
}

export class Tensor {
  readonly numel: number;
  private bytes: Uint8Array | null;

  constructor(
    readonly shape: number[],
    readonly dtype: DType,
  ) {
    this.numel = shape.reduce((product, size) => product * size, 1);
    this.bytes = new Uint8Array(this.numel * ARRAYS[dtype].BYTES_PER_ELEMENT);
  }

  get data(): Uint8Array {
    if (!this.bytes) throw new Error("The tensor has been disposed.");
    return this.bytes;
  }

  setData(source: ArrayBufferView): Tensor {
    if (source.byteLength !== this.data.length) throw new Error(`These bytes are no tensor of [${this.shape}].`);
    this.data.set(new Uint8Array(source.buffer, source.byteOffset, source.byteLength));
    return this;
  }

  getData<T extends ArrayBufferView>(target: T): T {
    new Uint8Array(target.buffer, target.byteOffset, target.byteLength).set(this.data);
    return target;
  }

  copyTo(target: Tensor): Tensor {
    return target.setData(this.data);
  }

  through(operation: (...args: unknown[]) => Tensor, ...args: unknown[]): Tensor {
    return operation(this, ...args);
  }

  throughIf(condition: boolean, operation: (...args: unknown[]) => Tensor, ...args: unknown[]): Tensor {
    return condition ? operation(this, ...args) : this;
  }

  dispose(): void {
    this.bytes = null;
  }

  unpack({ base64 }: Packed): Tensor {
    return this.setData(Buffer.from(base64, "base64"));
  }

  toJSON(): Packed {
    return { dtype: this.dtype, shape: this.shape, base64: Buffer.from(this.data).toString("base64") };
  }
}

/** One of bridge.py's functions from a tensor to a tensor. */
export function operation(name: string) {
  return (source: Tensor, target: Tensor, options: unknown = null) =>
    target.unpack(call(null, name, [source, target.shape, options]));
}
