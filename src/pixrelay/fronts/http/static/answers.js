// Shows an answer: as bars, on its photo, or as text. Text reaches the page through textContent alone.

export const $ = (id) => document.getElementById(id);
const LONGEST_TEXT = 20000; // characters
const MOST_NUMBERS = 16; // of a list that is shown whole
const OVERLAY_SIDE = 1024;
const BACKGROUNDS = [null, "background", "__background__"];

const nameOf = (entry) => entry.label ?? `class ${entry.index}`;
const percent = (share) => (share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`);
// The golden angle keeps neighbouring classes apart.
const colourOf = (entry) => `hsl(${(entry.index * 137.5) % 360} 85% 60%)`;
const isScored = (entry) => typeof entry?.score === "number" && "label" in entry;
const isNumbers = (value) => Array.isArray(value) && value.every((each) => typeof each === "number");

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function bar(name, share, value, colour) {
  const [row, track] = [element("li"), element("div", "", "bar")];
  track.style.setProperty("--share", Math.min(share, 1));
  if (colour) track.style.setProperty("--accent", colour);
  row.append(element("span", name), track, element("data", value));
  return row;
}

/** Returns a few words for the status line, if it has any. A hook may answer anything. */
export async function showAnswer(answer, task) {
  const scored = Array.isArray(answer) && answer.every(isScored) ? answer : null;
  const hasBoxes = task === "detection" && scored?.every((entry) => entry.box);
  const hasMask = task === "segmentation" && typeof answer?.mask === "string" && answer.classes?.length;
  const isPicture = /^image\/(png|jpeg|webp|gif)$/.test(answer?.content_type) && answer.b64;
  $("result").classList.toggle("large", Boolean(hasBoxes || hasMask));
  $("cutoff").hidden = !hasBoxes;
  $("boxes").replaceChildren();
  $("classes").replaceChildren();
  $("mask").hidden = true;
  $("file-answer").hidden = !isPicture;
  $("other").hidden = Boolean(hasBoxes || hasMask || isPicture || scored?.length);
  if (hasBoxes) return showBoxes(scored);
  if (hasMask) return showMask(answer);
  if (isPicture) $("file-answer").src = `data:${answer.content_type};base64,${answer.b64}`;
  else if (!scored?.length) showText(answer);
  else $("classes").append(...scored.map((each) => bar(nameOf(each), each.score, percent(each.score))));
  return scored?.length ? nameOf(scored[0]) : "";
}

function showBoxes(entries) {
  const threshold = $("threshold").valueAsNumber;
  const shown = entries.filter((entry) => entry.score > threshold);
  const { naturalWidth: width, naturalHeight: height } = $("sent").querySelector("img");
  $("threshold-value").textContent = threshold.toFixed(2);
  for (const entry of shown) {
    const { xmin, ymin, xmax, ymax } = entry.box;
    const box = element("div", "", "box");
    const insets = [ymin / height, 1 - xmax / width, 1 - ymax / height, xmin / width];
    box.style.inset = insets.map((share) => `${100 * share}%`).join(" ");
    box.style.setProperty("--accent", colourOf(entry));
    box.append(element("span", `${nameOf(entry)} ${Math.round(entry.score * 100)}%`));
    $("boxes").prepend(box); // the best on top
    $("classes").append(bar(nameOf(entry), entry.score, percent(entry.score), colourOf(entry)));
  }
  return `${shown.length} ${shown.length === 1 ? "box" : "boxes"}`;
}

async function showMask({ mask, classes }) {
  const tinted = classes.filter((entry) => entry.index || !BACKGROUNDS.includes(entry.label));
  const colour = (entry) => (tinted.includes(entry) ? colourOf(entry) : "var(--muted)");
  $("classes").append(...classes.map((each) => bar(nameOf(each), each.share, percent(each.share), colour(each))));
  const file = Uint8Array.from(atob(mask), (character) => character.charCodeAt(0));
  if (file[24] !== 8) return `${nameOf(classes[0])} (a browser can't read a mask of over 255 classes)`;

  const picture = await createImageBitmap(new Blob([file]));
  const scale = Math.min(1, OVERLAY_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const context = Object.assign($("mask"), { width, height }).getContext("2d", { willReadFrequently: true });
  const tints = new Uint32Array(256);
  for (const entry of tinted) {
    context.fillStyle = colourOf(entry);
    context.fillRect(0, 0, 1, 1);
    tints[entry.index] = new Uint32Array(context.getImageData(0, 0, 1, 1).data.buffer)[0];
  }
  context.imageSmoothingEnabled = false; // a blend of two indexes would be a third class
  context.drawImage(picture, 0, 0, width, height);
  const pixels = context.getImageData(0, 0, width, height);
  new Uint32Array(pixels.data.buffer).forEach((_, at, all) => (all[at] = tints[pixels.data[4 * at]]));
  context.putImageData(pixels, 0, 0);
  $("mask").hidden = false;
  return nameOf(classes[0]);
}

function showText(answer) {
  const text = JSON.stringify(answer ?? null, (_, value) => summary(value) ?? value, 2);
  $("other").textContent = text.length > LONGEST_TEXT ? `${text.slice(0, LONGEST_TEXT)}…` : text;
}

/** A large tensor's shape and first numbers. */
function summary(value) {
  const shape = [];
  let row = value;
  for (; Array.isArray(row?.[0]); row = row[0]) shape.push(row.length);
  if (!isNumbers(row) || shape.reduce((size, side) => size * side, row.length) <= MOST_NUMBERS) return null;
  return `${[...shape, row.length].join(" × ")} numbers: ${row.slice(0, 4).join(", ")}, …`;
}

/** The cosine of each pair of an embedder's vectors. */
export function showLikeness(results, task) {
  const vectors = task === "embedding" ? results.filter(({ answer }) => isNumbers(answer)) : [];
  $("likeness").hidden = !vectors.length;
  $("likeness-hint").hidden = vectors.length > 1;
  const row = (cells) => {
    const line = element("tr");
    line.append(...cells);
    return line;
  };
  const heading = ({ file, url }) => {
    const cell = element("th");
    cell.append(Object.assign(new Image(), { src: url, alt: file.name, title: file.name }));
    return cell;
  };
  const cosine = (a, b) => {
    const value = a.answer.reduce((sum, each, at) => sum + each * b.answer[at], 0);
    const cell = element("td", value.toFixed(2));
    cell.style.setProperty("--share", Math.max(0, value));
    return cell;
  };
  const rows = vectors.map((a) => row([heading(a), ...vectors.map((b) => cosine(a, b))]));
  $("cosines").replaceChildren(...(rows.length > 1 ? [row([element("th"), ...vectors.map(heading)]), ...rows] : []));
}
