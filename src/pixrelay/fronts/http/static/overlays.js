// Draws boxes and masks on the photo, and lists them beside it.

import { $, bar, colourOf, element, isNumbers, isScored, nameOf, percent } from "./elements.js";
import { showInstanceMasks, showKeypoints, tintOf } from "./instances.js";

const OVERLAY_SIDE = 1024;
const BACKGROUNDS = [null, "background", "__background__"];
const LABEL_ROWS = [0, -1, 1, -2, 2, -3, 3, -4, 4]; // from its box's top, the nearest first
const LISTED_CLASSES = 3; // of a pipeline's classifier, for each box

const captionOf = (entry) => `${nameOf(entry)} ${Math.round(entry.score * 100)}%`;
const classesOf = ({ classes }) => (Array.isArray(classes) ? classes.filter(isScored) : []);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

/** The boxes are in the pixels of the upright photo, whose size the preview states. */
export function showBoxes(entries, preview) {
  const threshold = $("threshold").valueAsNumber;
  const shown = entries.filter((entry) => entry.score > threshold);
  $("threshold-value").textContent = threshold.toFixed(2);
  $("classes").append(...shown.map(listed));
  if (preview) {
    showInstanceMasks(shown, preview);
    showKeypoints(shown, preview);
  }
  for (const entry of preview ? shown : []) {
    const { xmin, ymin, xmax, ymax } = entry.box;
    const { width, height } = preview;
    const box = element("div", "", "box");
    const insets = [ymin / height, 1 - xmax / width, 1 - ymax / height, xmin / width];
    box.style.inset = insets.map((share) => `${100 * share}%`).join(" ");
    box.style.setProperty("--accent", colourOf(entry));
    const [best] = classesOf(entry);
    box.append(element("span", captionOf(entry) + (best ? ` (${captionOf(best)})` : "")));
    $("boxes").prepend(box); // the best on top
  }
  placeLabels();
  return `${shown.length} ${shown.length === 1 ? "box" : "boxes"}`;
}

/** A box's bar, and under it what a pipeline's second model made of its crop. */
function listed(entry) {
  const item = bar(nameOf(entry), entry.score, percent(entry.score), colourOf(entry));
  const likely = classesOf(entry).filter(({ score }, rank) => !rank || score >= 0.005); // others would read 0%
  const notes = likely.slice(0, LISTED_CLASSES).map(captionOf);
  if (isNumbers(entry.embedding)) notes.push(`a vector of ${entry.embedding.length} numbers`);
  if (notes.length) item.append(element("small", notes.join(" · ")));
  return item;
}

/** The best box chooses first. A label that finds no free place is only in the list. */
function placeLabels() {
  const frame = $("boxes").getBoundingClientRect();
  const labels = [...$("boxes").querySelectorAll("span")].reverse();
  for (const { style } of labels) Object.assign(style, { translate: "", maxWidth: `${frame.width}px` });
  const measured = labels.map((label) => [label, label.getBoundingClientRect(), label.parentNode.getBoundingClientRect()]);
  const taken = [];
  for (const [label, { left, top, width, height }, box] of measured) {
    const places = LABEL_ROWS.flatMap((row) =>
      [box.left, box.right - width].map((x) => ({
        x: clamp(x, frame.left, frame.right - width),
        y: clamp(box.top + row * height, frame.top, frame.bottom - height),
        width,
        height,
      })),
    );
    const free = places.find((place) => !taken.some((other) => overlap(place, other)));
    label.style.visibility = free ? "" : "hidden";
    if (!free) continue;
    taken.push(free);
    label.style.translate = `${free.x - left}px ${free.y - top}px`;
  }
}

/** By more than rounding, so that labels may touch. */
function overlap(a, b) {
  const across = Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x);
  const down = Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y);
  return across > 0.1 && down > 0.1;
}

new ResizeObserver(placeLabels).observe($("boxes"));

/** Decoded beforehand, so that drawing takes one step and no other photo's mask can come between. */
export async function decodeMask(answer) {
  try {
    const file = Uint8Array.from(atob(answer.mask), (character) => character.charCodeAt(0));
    return file[24] === 8 ? await createImageBitmap(new Blob([file])) : null;
  } catch {
    return null; // a hook may answer anything
  }
}

export function showMask(classes, picture) {
  const tinted = classes.filter((entry) => entry.index || !BACKGROUNDS.includes(entry.label));
  const colour = (entry) => (tinted.includes(entry) ? colourOf(entry) : "var(--muted)");
  $("classes").append(...classes.map((each) => bar(nameOf(each), each.share, percent(each.share), colour(each))));
  if (!picture) return `${nameOf(classes[0])} (a browser can't read a mask of over 255 classes)`;

  const scale = Math.min(1, OVERLAY_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const context = Object.assign($("mask"), { width, height }).getContext("2d", { willReadFrequently: true });
  const tints = new Uint32Array(256);
  for (const entry of tinted) tints[entry.index] = tintOf(context, entry);
  context.imageSmoothingEnabled = false; // a blend of two indexes would be a third class
  context.drawImage(picture, 0, 0, width, height);
  const pixels = context.getImageData(0, 0, width, height);
  new Uint32Array(pixels.data.buffer).forEach((_, at, all) => (all[at] = tints[pixels.data[4 * at]]));
  context.putImageData(pixels, 0, 0);
  $("mask").hidden = false;
  return nameOf(classes[0]);
}
