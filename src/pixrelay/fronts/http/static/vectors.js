// Compares an embedder's vectors: the photos' with each other, and with a text's.

import { $, element, isNumbers, parent } from "./elements.js";

const dot = (a, b) => a.reduce((sum, each, at) => sum + each * b[at], 0);
// A hook's vectors may have any length.
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);
const withVectors = (results) => results.filter(({ task, answer }) => task === "embedding" && isNumbers(answer));

function thumbnail({ file, url }) {
  return Object.assign(new Image(), url && { src: url }, { alt: file.name, title: file.name });
}

export function showLikeness(results) {
  const photos = withVectors(results);
  $("likeness").hidden = !photos.length;
  $("likeness-hint").hidden = photos.length > 1;
  const heading = (photo) => parent("th", [thumbnail(photo)]);
  const cell = (a, b) => {
    const value = cosine(a.answer, b.answer);
    const made = element("td", value.toFixed(2));
    made.style.setProperty("--share", Math.max(0, value));
    return made;
  };
  const rows = photos.map((a) => parent("tr", [heading(a), ...photos.map((b) => cell(a, b))]));
  const top = parent("tr", [element("th"), ...photos.map(heading)]);
  $("cosines").replaceChildren(...(rows.length > 1 ? [top, ...rows] : []));
}

/** Without a vector, only the note is shown, if there is one. */
export function showRanking(results, vector, note = "") {
  const ranked = (vector ? withVectors(results) : [])
    .map((photo) => [photo, cosine(photo.answer, vector)])
    .sort(([, a], [, b]) => b - a);
  const item = ([photo, value]) =>
    parent("li", [thumbnail(photo), element("data", value.toFixed(3)), element("span", photo.file.name)]);
  $("ranks").replaceChildren(...ranked.map(item));
  $("ranking-note").textContent = note;
  $("ranking").ariaBusy = "false";
  $("ranking").hidden = !ranked.length && !note;
}
