// What the playground's parts share. Text reaches the page through textContent alone.

export const $ = (id) => document.getElementById(id);
export const nameOf = (entry) => entry.label ?? `class ${entry.index}`;
export const percent = (share) => (share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`);
export const isNumbers = (value) => Array.isArray(value) && value.every((each) => typeof each === "number");
export const isScored = (entry) => typeof entry?.score === "number" && "label" in entry;
// The golden angle keeps neighbouring classes apart.
export const colourOf = (entry) => `hsl(${(entry.index * 137.5) % 360} 85% 60%)`;

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function parent(tag, children) {
  const made = element(tag);
  made.append(...children);
  return made;
}

export function bar(name, share, value, colour) {
  const track = element("div", "", "bar");
  track.style.setProperty("--share", Math.min(share, 1));
  if (colour) track.style.setProperty("--accent", colour);
  return parent("li", [element("span", name), track, element("data", value)]);
}
