// The shown request as a curl command and as Python, to copy.

import { $ } from "./elements.js";

export function route(model, version) {
  return `v1/models/${encodeURIComponent(model)}${version ? `/versions/${version}` : ""}:predict`;
}

function shellWord(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** The key itself stays out of them: they get pasted into chats and screenshots. */
export function showSnippets({ file, model, version, hasVersions, tiling }, needsKey) {
  const options = [...($("cutoff").hidden ? [] : [`threshold=${$("threshold").value}`]), ...tiling];
  const pinned = hasVersions && $("pinned").checked ? version : "";
  $("pin").hidden = !hasVersions;
  $("pin-label").textContent = `Always ask version ${version}`;
  $("needs").textContent =
    `Run these in the folder that holds ${file.name}${needsKey ? ", with the key in PIXRELAY_API_KEY" : ""}. ` +
    "The second needs a Python that has pixrelay, such as a clone's .venv/bin/python.";
  const base = new URL(".", location.origin + location.pathname).href;
  $("curl").textContent = [
    `curl --data-binary ${shellWord(`@${file.name}`)}`,
    ...(needsKey ? ['-H "X-API-Key: $PIXRELAY_API_KEY"'] : []),
    shellWord(base + route(model, pinned) + (options.length ? `?${options.join("&")}` : "")),
  ].join(" \\\n  ");
  const names = [base.slice(0, -1), ...($("model").hidden ? [] : [model])];
  const settings = names.map((text) => JSON.stringify(text));
  if (pinned) settings.push(`version=${JSON.stringify(pinned)}`);
  if (needsKey) settings.push('api_key=os.environ["PIXRELAY_API_KEY"]');
  $("python").textContent = [
    ...(needsKey ? ["import os"] : []),
    "import pixrelay",
    `client = pixrelay.Client(${settings.join(", ")})`,
    `print(client.predict(${[JSON.stringify(file.name), ...options].join(", ")}))`,
  ].join("\n");
}

async function copy(button) {
  const source = $(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
  } catch {
    // There is no navigator.clipboard over plain HTTP, except on localhost.
    getSelection().selectAllChildren(source);
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copy(button));
}
