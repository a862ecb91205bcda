/** The library makes one tile of a fixed size from a picture. Models that need more are refused. */

import { type cv, type llm, wrapAsync } from "react-native-executorch";
import type { Bundle, Preparation } from "./bundle";
import { middle, resized } from "./resizing";

export function pictureOptions(bundle: Bundle, detail: "high" | "low"): llm.LLMImagePreprocessorConfig {
  const { rule, width, height, picture } = tileFacts(bundle);
  if (rule.split && detail !== "low") {
    throw new Error('This model cuts a picture into tiles, and the library makes only one. Pass pictures: "low".');
  }
  return {
    visionToken: { start: picture.start, end: picture.end },
    targetShape: [3, height, width],
    preprocessorOpts: {
      resizeMode: rule.rule === "crop" ? "crop" : "stretch",
      interpolation: "area", // for a picture that `oneTile` hasn't sized: of OpenCV's filters, the nearest to Pillow's
      normalizeOpts: { alpha: picture.alpha, beta: picture.beta },
    },
  };
}

/** An upright picture as the model's own processor sizes it. The library then has nothing left to resize. */
export async function oneTile(bundle: Bundle, picture: cv.ImageBuffer): Promise<cv.ImageBuffer> {
  const { rule, width, height } = tileFacts(bundle);
  const channels = picture.data.length / (picture.width * picture.height);
  if (![1, 3, 4].includes(channels)) {
    throw new Error(`${picture.data.length} bytes are no picture of ${picture.width}x${picture.height}.`);
  }
  return wrapAsync(sized)(picture, rule, width, height);
}

function tileFacts({ manifest }: Bundle) {
  const medium = manifest.media.find(({ modality }) => modality === "image");
  if (!medium?.preparation) throw new Error("This bundle has no image encoder.");
  const picture = manifest.device.react_native?.picture;
  if (!picture) {
    throw new Error("This model's pictures are not one tile of a fixed size, and the library makes nothing else.");
  }
  const [height, width] = medium.unit_shape.slice(2) as [number, number];
  return { rule: medium.preparation, width, height, picture };
}

function sized(picture: cv.ImageBuffer, rule: Preparation, width: number, height: number): cv.ImageBuffer {
  "worklet";
  const sides = [picture.width, picture.height];
  if (rule.rule === "crop") {
    const [across = 0, down = 0] = sides.map((side) => Math.floor((width * side) / Math.min(...sides)));
    return middle(resized(picture, across, down, rule.resample), width, height);
  }
  let source = picture;
  if (rule.rule === "tile") {
    // The processor first scales the longer side. That matters only where it leaves the other shorter than the tile.
    const scaled = sides.map((side) => Math.floor(((rule.longest_edge ?? 0) * side) / Math.max(...sides)));
    const [across = 0, down = 0] = scaled.map((side) => Math.max(1, side + (side % 2)));
    if (across < width || down < height) source = resized(picture, across, down, rule.resample);
  }
  return resized(source, width, height, rule.resample);
}
