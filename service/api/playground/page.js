// Wires the form to the server.

import { asCurl, call, generate, useKey } from "./api.js";
import { EXAMPLES } from "./examples.js";
import { Answer, drawAblation, element } from "./view.js";

const $ = (id) => document.getElementById(id);
let running = null;

function steering() {
  return { context: $("context").value, content: $("content").value, gate: $("gate").value || undefined };
}

function request() {
  const sampling = { temperature: $("temperature").valueAsNumber, max_new_tokens: $("tokens").valueAsNumber };
  return { ...steering(), ...sampling };
}

function report(error) {
  $("problem").textContent = error?.message ?? "";
  $("key-form").hidden = error?.code !== "unauthorized";
}

async function connect() {
  try {
    const [info, models] = await Promise.all([call("info"), call("v1/models")]);
    $("models").textContent = `${info.content_model.name}, steered by ${info.context_model.name}`;
    const names = models.data.filter(({ kind }) => kind === "gate").map(({ id }) => id);
    $("gate").replaceChildren(...names.map((name) => new Option(name, name)));
    report(null);
  } catch (error) {
    report(error);
    if (error.code === "unavailable") setTimeout(connect, 1000);
  }
}

async function answer(id, body, signal) {
  const view = new Answer($(id));
  const started = performance.now();
  try {
    const done = await generate(body, (token) => view.add(token), signal);
    const seconds = ((performance.now() - started) / 1000).toFixed(1);
    const cut = done.finish_reason === "length" ? ", cut at the limit" : "";
    view.say(`${done.usage.generated_tokens} tokens in ${seconds} s${cut}`);
    return done;
  } catch (error) {
    if (signal.reason !== "replaced") view.say(signal.aborted ? "Stopped." : error.message, true);
    return null;
  }
}

async function explain(asked, done, signal) {
  if (!done?.text || !asked.context.trim()) return;
  try {
    drawAblation(await call("ablate", { ...asked, target: done.text }, signal), $("legend"), $("chart"));
    $("ablation").hidden = false;
  } catch (error) {
    if (!signal.aborted) report(error);
  }
}

async function run() {
  running?.abort("replaced");
  const own = (running = new AbortController());
  const [asked, body] = [steering(), request()];
  $("run").textContent = "Stop";
  $("ablation").hidden = $("curl").hidden = true;
  $("problem").textContent = "";
  await Promise.all([
    answer("steered", { ...body, record_gates: true }, own.signal).then((done) => explain(asked, done, own.signal)),
    answer("bare", { ...body, context: "" }, own.signal),
    answer("prompted", { ...body, context_mode: "prompt" }, own.signal),
  ]);
  if (running !== own) return;
  running = null;
  $("run").textContent = "Run";
}

function fill({ context, content }) {
  $("context").value = context;
  $("content").value = content;
}

$("request").onsubmit = (event) => {
  event.preventDefault();
  if (running && event.submitter) running.abort();
  else run();
};

$("request").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
};

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  connect();
};

// The command is shown too, since a page on plain HTTP has no clipboard except on localhost.
$("copy").onclick = async () => {
  $("curl").textContent = asCurl(request());
  $("curl").hidden = false;
  getSelection().selectAllChildren($("curl"));
  await navigator.clipboard?.writeText($("curl").textContent).catch(() => {});
};

for (const example of EXAMPLES) {
  const onclick = () => {
    fill(example);
    $("request").requestSubmit();
  };
  $("examples").append(element("button", { type: "button", onclick }, example.name));
}
fill(EXAMPLES[0]);
connect();
