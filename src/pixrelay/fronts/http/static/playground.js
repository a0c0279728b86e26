// Whatever comes from the server or the user reaches the page through textContent alone.
// Every URL is relative, so that the page works under any prefix.

const $ = (id) => document.getElementById(id);
const RETRY_MS = 2000;
const LONGEST_ANSWER = 20000; // characters

let key = ""; // kept in memory only
let photo = null;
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

function fail(error, about = "") {
  $("result").hidden = true;
  if (error.status === 401) {
    say("", key ? "That is not this server's API key." : "");
    $("login").hidden = false;
    $("key").focus();
    $("key").select();
  } else {
    say("", about + error.message.replace(/^instances\[0\]: /, ""));
  }
}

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
    await predict();
  } catch (error) {
    if (signal.aborted) return;
    fail(error);
    if (error.status === 503) retry(connect, signal);
  }
}

function retry(work, signal) {
  $("status").textContent = "Trying again…";
  setTimeout(() => signal.aborted || work(), RETRY_MS);
}

async function predict() {
  const model = $("model").value;
  if (!model) return connect();
  if (!photo) return say("");
  const signal = begin();
  const route = `v1/models/${encodeURIComponent(model)}:predict`;
  $("status").textContent = `Sending ${photo.name}…`;
  $("result").ariaBusy = "true";
  try {
    const started = performance.now();
    const reply = await call(`${route}?crops=true`, { method: "POST", body: photo, signal });
    const roundTrip = performance.now() - started;
    const crop = reply.body.crops?.[0];
    const [hasPhoto, hasCrop] = await Promise.all([
      showPicture("sent", URL.createObjectURL(photo)),
      showPicture("crop", crop && `data:image/png;base64,${crop}`),
    ]);
    if (signal.aborted) return;
    $("pictures").hidden = !hasPhoto && !hasCrop;
    $("timing-note").hidden = !hasCrop;
    const top = showAnswer(reply.body.predictions[0]);
    showStages(reply.headers.get("Server-Timing") ?? "", roundTrip);
    showSnippets(model, route);
    $("result").ariaBusy = "false";
    $("result").hidden = false;
    say(top === null ? photo.name : `${photo.name}: ${top}`);
  } catch (error) {
    if (signal.aborted) return;
    fail(error, `${photo.name}: `);
    if (error.status === 503 || error.status === 429) retry(predict, signal);
  }
}

/** Whether there is a picture: a hook makes no crop, and few browsers draw HEIC or TIFF. */
async function showPicture(id, url) {
  const image = $(id).querySelector("img");
  URL.revokeObjectURL(image.src);
  if (url) image.src = url;
  const drawn = Boolean(url) && (await image.decode().then(() => true, () => false));
  $(id).hidden = !drawn;
  if (id === "crop") $("crop-size").textContent = `${image.naturalWidth} × ${image.naturalHeight}`;
  image.classList.toggle("small", image.naturalWidth < 112);
  return drawn;
}

function bar(name, share, value) {
  const [row, label, track, figure] = ["li", "span", "div", "data"].map((tag) => document.createElement(tag));
  label.textContent = name;
  track.className = "bar";
  track.style.setProperty("--share", Math.min(share, 1));
  figure.textContent = value;
  row.append(label, track, figure);
  return row;
}

/** Returns the top class's name; null if the answer is not a classifier's. */
function showAnswer(answer) {
  const isClass = (entry) => typeof entry?.score === "number" && "label" in entry;
  const classes = Array.isArray(answer) && answer.every(isClass) ? answer : [];
  const nameOf = (entry) => entry.label ?? `class ${entry.index}`;
  const percent = (score) => (score < 0.0005 ? "<0.1%" : `${(score * 100).toFixed(1)}%`);
  $("classes").replaceChildren(...classes.map((each) => bar(nameOf(each), each.score, percent(each.score))));
  const text = Array.isArray(answer)
    ? JSON.stringify(answer, null, 1).replace(/\n\s*/g, " ")
    : JSON.stringify(answer ?? null, null, 2);
  $("other").textContent = text.length > LONGEST_ANSWER ? `${text.slice(0, LONGEST_ANSWER)}…` : text;
  $("other").hidden = classes.length > 0;
  return classes.length ? nameOf(classes[0]) : null;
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
function showSnippets(model, route) {
  const base = new URL(".", location.origin + location.pathname).href;
  $("curl").textContent = [
    `curl --data-binary ${shellWord(`@${photo.name}`)}`,
    ...(key ? ['-H "X-API-Key: $PIXRELAY_API_KEY"'] : []),
    shellWord(base + route),
  ].join(" \\\n  ");
  const names = [base.slice(0, -1), ...($("model").hidden ? [] : [model])];
  const settings = names.map((text) => JSON.stringify(text));
  if (key) settings.push('api_key=os.environ["PIXRELAY_API_KEY"]');
  $("python").textContent = [
    ...(key ? ["import os"] : []),
    "import pixrelay",
    `client = pixrelay.Client(${settings.join(", ")})`,
    `print(client.predict(${JSON.stringify(photo.name)}))`,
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

function take(file) {
  if (!file) return;
  photo = file;
  predict();
}

$("choose").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", ({ target }) => {
  take(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
$("model").addEventListener("change", predict);
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  connect();
});
for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copy(button));
}
addEventListener("paste", (event) => take(event.clipboardData.files[0]));
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length) take(event.dataTransfer.files[0]);
  else say("", "That was not a file. Save the picture first, or copy it and paste it here.");
});

connect();
