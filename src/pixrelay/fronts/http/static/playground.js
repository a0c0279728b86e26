// Whatever comes from the server or the user reaches the page through textContent alone.
// Every URL is relative, so that the page works under any prefix.

import { $, bar, element, showAnswer, showLikeness } from "./answers.js";

const RETRY_MS = 2000;
const MOST_PHOTOS = 12;

let key = ""; // kept in memory only
let files = [];
let results = []; // one for each file: its answer, or why it has none
let shown = null;
let task = "";
let current = new AbortController();

/** Ends the work in progress, so that a slow reply can't overwrite a newer one. */
function begin() {
  current.abort();
  current = new AbortController();
  return current.signal;
}

async function call(path, options) {
  // A header holds bytes, and the server reads them as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { "X-API-Key": token } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw Object.assign(new Error("The server can't be reached."), { status: 503 });
  });
  const body = await response.json().catch(() => null);
  if (!response.ok || !body) {
    const message = body?.error ?? `The reply has status ${response.status}, and is not JSON.`;
    throw Object.assign(new Error(message), { status: response.status });
  }
  return { body, headers: response.headers };
}

function say(status, error = "") {
  $("status").textContent = status;
  $("error").textContent = error;
  $("error").hidden = !error;
}

function fail(error) {
  $("result").hidden = $("photos").hidden = true;
  if (error.status === 401) {
    const waiting = files.length ? `Enter the server's API key to send ${files[0].name}.` : "";
    say("", key ? "That is not this server's API key." : waiting);
    $("login").hidden = false;
    $("key").focus();
    $("key").select();
  } else {
    say("", error.message);
  }
}

/** Lists the models each time, since the server may have restarted with others. */
async function connect() {
  const signal = begin();
  try {
    const { models } = (await call("v1/models", { signal })).body;
    if (!models.length) throw Object.assign(new Error("No model is listed yet."), { status: 503 });
    const chosen = $("model").value;
    $("model").replaceChildren(...models.map((name) => new Option(name, name, false, name === chosen)));
    $("model").hidden = models.length === 1;
    $("only-model").textContent = models.length === 1 ? models[0] : "";
    if ($("login").contains(document.activeElement)) $("choose").focus();
    $("login").hidden = true;
    await predict(signal);
  } catch (error) {
    if (signal.aborted) return;
    fail(error);
    if (error.status === 503 || error.status === 429) {
      $("status").textContent = "Trying again…";
      setTimeout(() => signal.aborted || connect(), RETRY_MS);
    }
  }
}

async function predict(signal) {
  if (!files.length) return say("");
  $("result").ariaBusy = "true";
  const about = await call(`v2/models/${encodeURIComponent($("model").value)}`, { signal });
  const { task: newTask, traffic } = about.body.properties ?? {};
  const sent = [];
  for (const file of files.slice(0, MOST_PHOTOS)) {
    say(`Sending ${file.name}…`);
    // The version that answers the first photo gets the others, so that they can be compared.
    const first = sent.find((result) => !result.error);
    const result = await send(file, newTask, traffic && first?.version, signal);
    if (first && !result.error && (result.version !== first.version || result.digest !== first.digest)) throw replaced();
    sent.push(result);
  }
  signal.throwIfAborted();
  for (const { url } of results) URL.revokeObjectURL(url);
  results = sent.map((result) => ({ ...result, url: URL.createObjectURL(result.file) }));
  task = newTask;
  const version = traffic && results.find((result) => !result.error)?.version;
  $("version").textContent = version ? `of version ${version}` : "";
  $("photos").replaceChildren(...results.map(tab));
  $("photos").hidden = results.length < 2;
  showLikeness(results, task);
  await show(results.find((result) => !result.error) ?? results[0]);
}

/** With this status, `connect` sends all the photos again. */
function replaced() {
  return Object.assign(new Error("The model was replaced while the photos were being sent."), { status: 503 });
}

function route(version) {
  return `v1/models/${encodeURIComponent($("model").value)}${version ? `/versions/${version}` : ""}:predict`;
}

/** Throws an error that is about the server. One about this file is returned. */
async function send(file, task, version, signal) {
  const body = await file.arrayBuffer().catch(() => null);
  if (!body) return { file, error: "it can't be read. If it is a folder, drop the photos that are in it." };
  // Every box that the slider could show comes at once.
  const query = `crops=true${task === "detection" ? `&threshold=${$("threshold").min}` : ""}`;
  try {
    const started = performance.now();
    const reply = await call(`${route(version)}?${query}`, { method: "POST", body, signal });
    const [timing, roundTrip] = [reply.headers.get("Server-Timing") ?? "", performance.now() - started];
    const model = { version: reply.headers.get("X-Model-Version"), digest: reply.headers.get("X-Model-Digest") };
    return { file, answer: reply.body.predictions[0], crop: reply.body.crops?.[0], timing, roundTrip, ...model };
  } catch (error) {
    if (signal.aborted || [401, 429, 503].includes(error.status)) throw error;
    if (version && error.status === 404) throw replaced();
    const isJson = error.status === 400 && /^\s*[[{]/.test(await file.slice(0, 64).text());
    const forPeople = "this is JSON, not a photo. The API page shows how to send JSON.";
    return { file, error: isJson ? forPeople : error.message.replace(/^instances\[0\]: /, "") };
  }
}

function tab(result) {
  const button = element("button", result.file.name, result.error ? "failed" : "");
  button.addEventListener("click", () => show(result));
  return button;
}

async function show(result) {
  const { file, answer, crop, error } = (shown = result);
  [...$("photos").children].forEach((button, at) => (button.ariaPressed = results[at] === result));
  const unsent = files.length > MOST_PHOTOS ? `Only the first ${MOST_PHOTOS} of ${files.length} files were sent.` : "";
  if (error) {
    $("result").hidden = true;
    return say(unsent, `${file.name}: ${error}`);
  }
  const [hasPhoto, hasCrop] = await Promise.all([
    showPicture("sent", result.url),
    showPicture("crop", crop && `data:image/png;base64,${crop}`),
  ]);
  if (shown !== result) return;
  $("frame").hidden = !hasPhoto;
  $("undrawn").hidden = hasPhoto;
  $("crop").hidden = $("timing-note").hidden = !hasCrop;
  $("pictures").hidden = !hasPhoto && !hasCrop;
  const gist = await showAnswer(answer, task);
  showStages(result.timing, result.roundTrip);
  showSnippets(file);
  $("result").ariaBusy = "false";
  $("result").hidden = false;
  const failed = results.filter((each) => each.error).map((each) => `${each.file.name}: ${each.error}`);
  say(gist ? `${file.name}: ${gist}` : file.name, [unsent, ...failed].join("\n").trim());
}

/** Whether there is a picture: a hook makes no crop, and few browsers draw HEIC or TIFF. */
async function showPicture(id, url) {
  const image = $(id).querySelector("img");
  if (url && image.src !== url) image.src = url;
  const drawn = Boolean(url) && (await image.decode().then(() => true, () => false));
  if (id === "crop") $("crop-size").textContent = `${image.naturalWidth} × ${image.naturalHeight}`;
  image.classList.toggle("small", image.naturalWidth < 112);
  return drawn;
}

function showStages(header, roundTrip) {
  const stages = [...header.matchAll(/([\w-]+);dur=([\d.]+)/g)].map(([, name, ms]) => [
    name === "total" ? "server total" : name,
    Number(ms),
  ]);
  stages.push(["round trip", roundTrip]);
  $("stages").replaceChildren(...stages.map(([name, ms]) => bar(name, ms / roundTrip, `${ms.toFixed(1)} ms`)));
}

function shellWord(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** The key itself stays out of them: they get pasted into chats and screenshots. */
function showSnippets(photo) {
  const threshold = $("cutoff").hidden ? "" : `threshold=${$("threshold").value}`;
  $("needs").textContent =
    `Run these in the folder that holds ${photo.name}${key ? ", with the key in PIXRELAY_API_KEY" : ""}. ` +
    "The second needs a Python that has pixrelay, such as a clone's .venv/bin/python.";
  const base = new URL(".", location.origin + location.pathname).href;
  $("curl").textContent = [
    `curl --data-binary ${shellWord(`@${photo.name}`)}`,
    ...(key ? ['-H "X-API-Key: $PIXRELAY_API_KEY"'] : []),
    shellWord(base + route() + (threshold && `?${threshold}`)),
  ].join(" \\\n  ");
  const names = [base.slice(0, -1), ...($("model").hidden ? [] : [$("model").value])];
  const settings = names.map((text) => JSON.stringify(text));
  if (key) settings.push('api_key=os.environ["PIXRELAY_API_KEY"]');
  $("python").textContent = [
    ...(key ? ["import os"] : []),
    "import pixrelay",
    `client = pixrelay.Client(${settings.join(", ")})`,
    `print(client.predict(${JSON.stringify(photo.name)}${threshold && `, ${threshold}`}))`,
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

function take(chosen) {
  if (!chosen.length) return;
  files = [...chosen];
  connect();
}

$("choose").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", ({ target }) => {
  take(target.files);
  target.value = ""; // so that the same file can be chosen again
});
$("model").addEventListener("change", connect);
$("threshold").addEventListener("input", () => show(shown));
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  connect();
});
for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copy(button));
}
addEventListener("paste", (event) => take(event.clipboardData.files));
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length) take(event.dataTransfer.files);
  else say("", "That was not a file. Save the picture first, or copy it and paste it here.");
});

connect();
