// Shows an answer: as bars, on its photo, or as text.

import { $, bar, isNumbers, isScored, nameOf, percent } from "./elements.js";
import { showBoxes, showMask } from "./overlays.js";

const LONGEST_TEXT = 20000; // characters
const MOST_NUMBERS = 16; // of a list that is shown whole

/** Returns a few words for the status line, if it has any. A hook may answer anything. */
export function showAnswer({ answer, task, preview }, mask) {
  const scored = Array.isArray(answer) && answer.every(isScored) ? answer : null;
  const hasBoxes = task === "detection" && scored?.every((entry) => entry.box);
  const hasMask = task === "segmentation" && typeof answer?.mask === "string" && answer.classes?.length;
  const isPicture = /^image\/(png|jpeg|webp|gif)$/.test(answer?.content_type) && answer.b64;
  $("result").classList.toggle("large", Boolean(hasBoxes || hasMask));
  $("cutoff").hidden = !hasBoxes;
  for (const id of ["boxes", "keypoints", "classes"]) $(id).replaceChildren();
  $("mask").hidden = true;
  $("file-answer").hidden = !isPicture;
  $("other").hidden = Boolean(hasBoxes || hasMask || isPicture || scored?.length);
  if (hasBoxes) return showBoxes(scored, preview);
  if (hasMask) return showMask(answer.classes, mask);
  if (isPicture) $("file-answer").src = `data:${answer.content_type};base64,${answer.b64}`;
  else if (!scored?.length) showText(answer);
  else $("classes").append(...scored.map((each) => bar(nameOf(each), each.score, percent(each.score))));
  return scored?.length ? nameOf(scored[0]) : "";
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
