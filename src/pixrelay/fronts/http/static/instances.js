// Draws what a box may also have: its object's mask, and its keypoints. A hook may answer anything.

import { $, colourOf } from "./elements.js";

const LEAST_SCORE = 0.5; // of a keypoint that is drawn
// COCO's skeleton, as chains of keypoints. cli/drawing.py has the same.
const SKELETON = [
  "left_ankle left_knee left_hip right_hip right_knee right_ankle",
  "left_wrist left_elbow left_shoulder right_shoulder right_elbow right_wrist",
  "left_hip left_shoulder left_ear left_eye nose right_eye right_ear right_shoulder right_hip",
  "left_eye right_eye",
].map((chain) => chain.split(" "));

/** The masks are painted at the size of the preview, since a photo's own may be 100 times that. */
export function showInstanceMasks(entries, { width, height }) {
  const masked = entries.filter(({ mask }) => typeof mask?.counts === "string" && `${mask.size}` === `${height},${width}`);
  if (!masked.length) return;
  const { naturalWidth: columns, naturalHeight: rows } = $("frame").querySelector("img");
  // Runs go down the columns, so they are painted on the transposed picture, where each is one fill.
  const transposed = new OffscreenCanvas(rows, columns).getContext("2d", { willReadFrequently: true });
  const pixels = transposed.createImageData(rows, columns);
  const tints = new Uint32Array(pixels.data.buffer);
  // How many of the preview's pixels have their centres before this position in the photo.
  const columnsBefore = (x) => Math.ceil((x * columns) / width - 0.5);
  const rowsBefore = (y) => Math.ceil((y * rows) / height - 0.5);
  for (const entry of masked.toReversed()) {
    const tint = tintOf(transposed, entry);
    forEachRun(entry.mask.counts, (start, stop) => {
      const [first, last] = [start, stop - 1].map((position) => Math.floor(position / height));
      const end = Math.min(columns, columnsBefore(last + 1));
      for (let column = Math.max(0, columnsBefore(first)); column < end; column++) {
        const top = height * Math.floor(((column + 0.5) * width) / columns);
        const [from, to] = [rowsBefore(Math.max(0, start - top)), rowsBefore(Math.min(height, stop - top))];
        if (from < to) tints.fill(tint, column * rows + from, column * rows + to);
      }
    });
  }
  transposed.putImageData(pixels, 0, 0);
  const context = Object.assign($("mask"), { width: columns, height: rows }).getContext("2d");
  context.setTransform(0, 1, 1, 0, 0, 0);
  context.drawImage(transposed.canvas, 0, 0);
  $("mask").hidden = false;
}

/** The class's colour as one pixel of a canvas. It paints that canvas's corner to find it. */
export function tintOf(context, entry) {
  context.fillStyle = colourOf(entry);
  context.fillRect(0, 0, 1, 1);
  return new Uint32Array(context.getImageData(0, 0, 1, 1).data.buffer)[0];
}

/** Reads COCO's compressed run lengths, which imaging/run_lengths.py explains. */
function forEachRun(text, visit) {
  const latest = [0, 0]; // the lengths of the latest runs outside and inside the mask
  let [runs, position, number, weight] = [0, 0, 0, 1];
  for (let at = 0; at < text.length; at++) {
    const character = text.charCodeAt(at) - 48;
    number += (character & 0x1f) * weight;
    weight *= 32;
    if (character & 0x20) continue;
    if (character & 0x10) number -= weight;
    const length = (latest[runs % 2] = number + (runs > 2 ? latest[runs % 2] : 0));
    if (runs++ % 2 && length > 0) visit(position, position + length);
    position += length;
    number = 0;
    weight = 1;
  }
}

export function showKeypoints(entries, { width, height }) {
  $("keypoints").setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (const entry of entries.filter(({ keypoints }) => Array.isArray(keypoints))) {
    const seen = entry.keypoints.filter((each) => Number.isFinite(each?.x + each?.y) && each.score > LEAST_SCORE);
    const named = new Map(seen.map((each) => [each.name, each]));
    const bones = SKELETON.flatMap((chain) => chain.slice(1).map((name, at) => [named.get(chain[at]), named.get(name)]));
    const figure = shape("g");
    figure.style.setProperty("--accent", colourOf(entry));
    figure.append(...bones.filter(([from, to]) => from && to).map(([from, to]) => line(from, to, "bone")));
    for (const point of seen) {
      // A line of no length is a dot, which keeps its size on the screen however large the photo is.
      const dot = line(point, point, "dot");
      dot.append(Object.assign(shape("title"), { textContent: point.name }));
      figure.append(line(point, point, "rim"), dot);
    }
    $("keypoints").prepend(figure); // the best on top
  }
}

function shape(tag, attributes = {}) {
  const made = document.createElementNS($("keypoints").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function line(from, to, kind) {
  return shape("line", { x1: from.x, y1: from.y, x2: to.x, y2: to.y, class: kind });
}
