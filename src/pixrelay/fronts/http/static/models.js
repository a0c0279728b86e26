// The list of models to choose from, and what the user should know about it.

import { $ } from "./elements.js";

const BEST_FIRST = ["ready", "unloaded", "loading", "failed"];
const MOST_NAMED = 5;

let listed = "";
let replacement = ""; // says that the chosen model has gone, until the user acts again

/** Keeps the chosen model if it is still there, and returns the name of the one to ask. */
export function showModels(states) {
  const names = Object.keys(states);
  const before = $("model").value;
  const best = BEST_FIRST.map((state) => names.find((name) => states[name] === state)).find(Boolean);
  const chosen = names.includes(before) ? before : best;
  if (before && chosen !== before) replacement = `${before} is no longer served, so the page now asks ${chosen}.`;
  const failed = names.filter((name) => states[name] === "failed");
  // Replacing the options would close the list while the user looks through it.
  if (listed !== (listed = JSON.stringify([names, failed]))) {
    const text = (name) => (states[name] === "failed" ? `${name} (failed to load)` : name);
    $("model").replaceChildren(...names.map((name) => new Option(text(name), name, false, name === chosen)));
  }
  $("model").hidden = names.length === 1;
  $("only-model").textContent = names.length === 1 ? chosen : "";
  const more = failed.length > MOST_NAMED ? ` and ${failed.length - MOST_NAMED} more` : "";
  const broken = failed.length ? `Failed to load: ${failed.slice(0, MOST_NAMED).join(", ")}${more}. The log says why.` : "";
  $("notice").textContent = [replacement, broken].join("\n").trim();
  $("notice").hidden = !$("notice").textContent;
  return chosen;
}

export function forgetReplacement() {
  replacement = "";
}
