// Whatever comes from the server or the user reaches the page through textContent alone.
// Every URL is relative, so that the page works under any prefix.

import { showAnswer } from "./answers.js";
import { $, bar, element, isNumbers } from "./elements.js";
import { forgetReplacement, showModels } from "./models.js";
import { decodeMask } from "./overlays.js";
import { route, showSnippets } from "./snippets.js";
import { showLikeness, showRanking } from "./vectors.js";

const RETRY_MS = 2000;
const TYPING_MS = 250;
const MOST_PHOTOS = 12;

let key = ""; // kept in memory only
let files = [];
let results = []; // one for each file: its answer, or why it has none
let shown = null;
let isStale = false; // newer results are on their way
let followsSlider = false; // the photos are sent again for each threshold
let current = new AbortController();
let ranking = new AbortController();

/** Ends the work in progress, so that a slow reply can't overwrite a newer one. */
function begin() {
  current.abort();
  ranking.abort();
  current = new AbortController();
  setStale(true);
  return current.signal;
}

function setStale(value) {
  $("result").ariaBusy = isStale = value;
}

async function call(path, options) {
  // A header holds bytes, and the server reads them as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { "X-API-Key": token } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw Object.assign(new Error("The server can't be reached."), { status: 503 });
  });
  const body = await response.json().catch(() => null);
  options.signal.throwIfAborted();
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
  shown = null;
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
    const { states } = (await call("v2/models?states=true", { signal })).body;
    if (!Object.keys(states).length) throw Object.assign(new Error("No model is listed yet."), { status: 503 });
    const model = showModels(states);
    if ($("login").contains(document.activeElement)) $("choose").focus();
    $("login").hidden = true;
    // Asking about a model that is not loaded would make the server fetch it.
    const isWanted = files.length || states[model] === "ready";
    if (isWanted && states[model] === "unloaded") say(`Loading ${model}…`);
    const about = isWanted ? (await call(`v2/models/${encodeURIComponent(model)}`, { signal })).body : {};
    const { task, traffic, pipeline, tiling: configured, text_tower: tower } = about.properties ?? {};
    $("search").hidden = !(tower && task === "embedding");
    $("tiling").hidden = task !== "detection";
    const tiling = $("tiling").hidden ? [] : tilingOptions();
    // Usually, every box that the slider could show comes at once. But a pipeline would run its second
    // model on each of them, and tiles would merge the faint boxes into the others.
    followsSlider = Boolean(pipeline || configured || tiling.length);
    const threshold = task === "detection" ? [`threshold=${$("threshold")[followsSlider ? "value" : "min"]}`] : [];
    const query = `?${["crops=true", "previews=true", ...threshold, ...tiling].join("&")}`;
    if (files.length) await predict({ model, task, hasVersions: Boolean(traffic), tiling, query }, signal);
    else say("");
  } catch (error) {
    if (signal.aborted) return;
    fail(error);
    if (error.status === 503 || error.status === 429) {
      $("status").textContent = "Trying again…";
      setTimeout(() => signal.aborted || connect(), RETRY_MS);
    }
  }
}

/** Each as `name=value`, which both a query and Python take. */
function tilingOptions() {
  return ["tile", "overlap"].filter((id) => $(id).value).map((id) => `${id}=${$(id).valueAsNumber}`);
}

async function predict(about, signal) {
  const sent = [];
  for (const file of files.slice(0, MOST_PHOTOS)) {
    say(`Sending ${file.name}…`);
    sent.push({ ...about, file, ...(await send(file, about, firstAnswered(sent), signal)) });
  }
  signal.throwIfAborted();
  results = sent;
  setStale(false);
  const first = firstAnswered(results);
  // The slider is hidden with the answer, so a threshold that asked too much could never be raised.
  if (!first && followsSlider) $("threshold").value = $("threshold").defaultValue;
  $("photos").replaceChildren(...results.map(tab));
  $("photos").hidden = results.length < 2;
  showLikeness(results);
  showRanking(results, null);
  const same = results.find(({ file, error }) => file === shown?.file && !error); // under other options
  await Promise.all([show(same ?? first ?? results[0]), rank()]);
}

function firstAnswered(some) {
  return some.find((result) => !result.error);
}

/** The version that answered the `first` photo gets all else, so that the answers can be compared. */
async function ask(model, first, query, body, signal) {
  // With this status, `connect` sends all the photos again.
  const replaced = Object.assign(new Error("The model was replaced while the photos were being sent."), { status: 503 });
  const path = route(model, first?.hasVersions && first.version) + query;
  const reply = await call(path, { method: "POST", body, signal }).catch((error) => {
    throw error.status === 404 ? replaced : error;
  });
  const [version, digest] = ["X-Model-Version", "X-Model-Digest"].map((name) => reply.headers.get(name));
  // A pipeline draws its models' versions for each request, so each photo names its own.
  const members = decodeURIComponent(reply.headers.get("X-Pipeline-Models") ?? "");
  if (first && (version !== first.version || (digest !== first.digest && !members))) throw replaced;
  return { ...reply, version, digest, members };
}

const isAboutServer = (error) => [401, 429, 503].includes(error.status);
const reasonOf = (error) => error.message.replace(/^instances\[0\]: /, "");

/** Throws an error that is about the server. One about this file is returned. */
async function send(file, { model, query }, first, signal) {
  const data = await file.arrayBuffer().catch(() => null);
  if (!data) return { error: "it can't be read. If it is a folder, drop the photos that are in it." };
  try {
    const started = performance.now();
    const { body, headers, ...answeredBy } = await ask(model, first, query, data, signal);
    const [timing, roundTrip] = [headers.get("Server-Timing") ?? "", performance.now() - started];
    const [answer, crop, preview] = [body.predictions[0], body.crops?.[0], body.previews?.[0]];
    const url = preview && `data:image/jpeg;base64,${preview.b64}`;
    return { answer, crop, preview, url, timing, roundTrip, ...answeredBy };
  } catch (error) {
    if (signal.aborted || isAboutServer(error)) throw error;
    const isJson = error.status === 400 && /^\s*[[{]/.test(await file.slice(0, 64).text());
    return { error: isJson ? "this is JSON, not a photo. The API page shows how to send JSON." : reasonOf(error) };
  }
}

/** Orders the photos by the text. Each key that is typed calls it again, hence the `delay`. */
async function rank(delay = 0) {
  ranking.abort();
  const { signal } = (ranking = new AbortController());
  const [text, first] = [$("text").value.trim(), firstAnswered(results)];
  if (isStale) return; // the photos that are on their way will be ranked
  if (!text || !first || $("search").hidden) return showRanking(results, null);
  $("ranking").ariaBusy = "true";
  await new Promise((resolve) => setTimeout(resolve, delay));
  try {
    const { body } = await ask(first.model, first, "", JSON.stringify({ instances: [{ text }] }), signal);
    const [vector] = body.predictions;
    showRanking(results, isNumbers(vector) && vector);
  } catch (error) {
    if (signal.aborted) return;
    showRanking(results, null, reasonOf(error));
    if (isAboutServer(error)) setTimeout(() => signal.aborted || connect(), RETRY_MS);
  }
}

function tab(result) {
  const button = element("button", result.file.name, result.error ? "failed" : "");
  button.addEventListener("click", () => show(result));
  return button;
}

async function show(result) {
  const { file, answer, task, crop, error } = (shown = result);
  [...$("photos").children].forEach((button, at) => (button.ariaPressed = results[at] === result));
  const unsent = files.length > MOST_PHOTOS ? `Only the first ${MOST_PHOTOS} of ${files.length} files were sent.` : "";
  if (error) {
    $("result").hidden = true;
    if (!isStale) say(unsent, `${file.name}: ${error}`);
    return;
  }
  const [hasPhoto, hasCrop, mask] = await Promise.all([
    showPicture("sent", result.url),
    showPicture("crop", crop && `data:image/png;base64,${crop}`),
    task === "segmentation" && decodeMask(answer),
  ]);
  if (shown !== result) return;
  $("sent").hidden = !hasPhoto;
  $("crop").hidden = $("timing-note").hidden = !hasCrop;
  $("pictures").hidden = !hasPhoto && !hasCrop;
  $("result").hidden = false;
  const by = [result.hasVersions && `of version ${result.version}`, result.members && `from ${result.members}`];
  $("version").textContent = by.filter(Boolean).join(" ");
  const gist = showAnswer(result, mask);
  showStages(result.timing, result.roundTrip);
  showSnippets(result, Boolean(key));
  const failed = results.filter((each) => each.error).map((each) => `${each.file.name}: ${each.error}`);
  if (!isStale) say(gist ? `${file.name}: ${gist}` : file.name, [unsent, ...failed].join("\n").trim());
}

/** Whether there is a picture: a hook makes no crop, and may take a file that is no photo. */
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

function take(chosen) {
  if (!chosen.length) return;
  files = [...chosen];
  forgetReplacement();
  connect();
}

$("choose").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", ({ target }) => {
  take(target.files);
  target.value = ""; // so that the same file can be chosen again
});
$("model").addEventListener("change", () => {
  forgetReplacement();
  connect();
});
for (const id of ["threshold", "pinned"]) $(id).addEventListener("input", () => show(shown));
$("threshold").addEventListener("change", () => followsSlider && connect());
$("tiling").addEventListener("change", connect);
$("text").addEventListener("input", () => rank(TYPING_MS));
$("search").addEventListener("submit", (event) => {
  event.preventDefault();
  rank();
});
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  connect();
});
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
