/** Resizing with Pillow's filters, which the model was trained with. OpenCV's of the same names skip pixels. */

import { cv, tensor } from "react-native-executorch";

// Averaging down to this many times the wanted size hardly changes the result, and native code does that part.
const LEFT_FOR_THE_FILTER = 3;
const REACH: Record<string, number> = { bicubic: 2, lanczos: 3 }; // in pixels, to each side

const { resize } = cv; // a worklet copies all that it names to its thread

type Picture = cv.ImageBuffer;

function weightAt(filter: string, offset: number): number {
  "worklet";
  const x = Math.abs(offset);
  const angle = Math.PI * x;
  if (x === 0) return 1;
  if (filter === "lanczos") return (3 * Math.sin(angle) * Math.sin(angle / 3)) / angle ** 2;
  if (filter === "bicubic") return x < 1 ? 1 + x * x * (1.5 * x - 2.5) : 2 - x * (4 - x * (2.5 - 0.5 * x));
  return 1 - x;
}

/** Resizes each row to `length`, and writes it as a column. Twice over, that resizes a picture. */
function rowsToColumns(picture: Picture, length: number, filter: string): Picture {
  "worklet";
  const { data, width, height } = picture;
  const channels = data.length / (width * height);
  const spread = Math.max(1, width / length);
  const reach = spread * (REACH[filter] ?? 1);
  const result = new Uint8ClampedArray(length * height * channels);
  for (let x = 0; x < length; x++) {
    const centre = ((x + 0.5) * width) / length;
    const first = Math.max(0, Math.round(centre - reach));
    const count = Math.min(width, Math.round(centre + reach)) - first;
    const weights = Array.from({ length: count }, (_, tap) => weightAt(filter, (first + tap + 0.5 - centre) / spread));
    const total = weights.reduce((sum, weight) => sum + weight);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < channels; channel++) {
        const start = (y * width + first) * channels + channel;
        let sum = 0;
        for (let tap = 0; tap < count; tap++)
          sum += (weights[tap] as number) * (data[start + tap * channels] as number);
        result[(x * height + y) * channels + channel] = sum / total;
      }
    }
  }
  return { ...picture, data: new Uint8Array(result.buffer), width: height, height: length };
}

function averaged(picture: Picture, width: number, height: number): Picture {
  "worklet";
  const channels = picture.data.length / (picture.width * picture.height);
  const source = tensor("uint8", [picture.height, picture.width, channels], picture.data);
  const target = tensor("uint8", [height, width, channels]);
  try {
    resize(source, target, { interpolation: "area" });
    return { ...picture, data: target.getData(new Uint8Array(target.numel)), width, height };
  } finally {
    source.dispose();
    target.dispose();
  }
}

/** `filter` is "lanczos" or "bicubic". Any other is taken for "bilinear". */
export function resized(picture: Picture, width: number, height: number, filter: string): Picture {
  "worklet";
  if (picture.width === width && picture.height === height) return picture;
  const [mostWidth, mostHeight] = [LEFT_FOR_THE_FILTER * width, LEFT_FOR_THE_FILTER * height];
  const isLarge = picture.width > mostWidth && picture.height > mostHeight;
  const source = isLarge ? averaged(picture, mostWidth, mostHeight) : picture;
  return rowsToColumns(rowsToColumns(source, width, filter), height, filter);
}

export function middle(picture: Picture, width: number, height: number): Picture {
  "worklet";
  const channels = picture.data.length / (picture.width * picture.height);
  const [left, top] = [Math.floor((picture.width - width) / 2), Math.floor((picture.height - height) / 2)];
  const data = new Uint8Array(width * height * channels);
  for (let y = 0; y < height; y++) {
    const start = ((top + y) * picture.width + left) * channels;
    data.set(picture.data.subarray(start, start + width * channels), y * width * channels);
  }
  return { ...picture, data, width, height };
}
