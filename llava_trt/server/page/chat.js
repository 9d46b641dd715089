// Text from the user and the model only ever reaches the page as text nodes.
import { readPicture } from "./pictures.js";

const $ = (id) => document.getElementById(id);
const STORED = `chat ${location.pathname}`;
const LOST = "The server cannot be reached. Check that it is running, then send your message again.";
const FULL = "This conversation is full, so the model cannot take that message. Choose New chat to start another.";
const FULL_CODES = ["context_length_exceeded", "too_many_images", "request_too_large"];

// A turn is { text, pictures, answer, facts }. `pictures` are those that wait in the box.
let chat = { turns: [], pictures: [] };
let card = {};
let running = null;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showError(message) {
  following(() => Object.assign($("error"), { textContent: message, hidden: !message }));
}

function lost() {
  throw new Error(LOST);
}

async function api(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if ($("key").value) headers.set("Authorization", `Bearer ${$("key").value.trim()}`);
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(lost);
  if (response.status === 401) $("login").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { code: body?.error?.code });
}

async function showModel() {
  [card] = (await (await api("models")).json()).data;
  const check = card.self_check ?? { status: "none", summary: "This back end is the reference for the engines." };
  $("model").textContent = card.id;
  $("backend").textContent = `back end: ${card.backend}`;
  $("check").dataset.status = check.status;
  $("check").querySelector("summary").textContent = `self-check: ${check.status.replace("_", " ")}`;
  $("check").querySelector("p").textContent = check.summary;
  $("backend").hidden = $("check").hidden = false;
  $("login").hidden = true;
}

function showAttached() {
  const buttons = chat.pictures.map((picture) => {
    const image = element("img", { src: picture.url, alt: picture.name });
    const button = element("button", { type: "button", title: `Remove ${picture.name}` }, image);
    button.onclick = () => {
      chat.pictures = chat.pictures.filter((other) => other !== picture);
      showAttached();
    };
    return button;
  });
  following(() => $("attached").replaceChildren(...buttons));
}

async function attachFiles(files) {
  const [current, refusals] = [chat, []];
  for (const file of [...files]) {
    try {
      const picture = await readPicture(file, card);
      current.pictures.push(picture);
    } catch (error) {
      refusals.push(`Cannot use ${file.name}. ${error.message}`);
    }
    showAttached();
    showError(refusals.join("\n"));
  }
}

function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

// A reader who has scrolled up is left there.
function following(change) {
  const atEnd = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 40;
  change();
  if (atEnd) scrollToEnd();
}

// Returns the question's element and the answer's.
function showTurn({ text, pictures, answer, facts }) {
  const images = pictures.map(({ url, name }) => element("img", { src: url, alt: name, onload: scrollToEnd }));
  const notes = pictures
    .filter((picture) => picture.reduced)
    .map(({ name }) => element("small", {}, `The model now sees a smaller copy of ${name}, kept over the reload.`));
  const articles = [
    element("article", { className: "user" }, ...images, ...notes, element("p", {}, text)),
    element("article", { className: "assistant" }, element("p", {}, answer), element("small", {}, facts)),
  ];
  $("log").append(...articles);
  scrollToEnd();
  return articles;
}

// Nothing came of the question, so it goes back to be edited.
function takeBack({ text, pictures }) {
  $("text").value = [text, $("text").value].filter(Boolean).join("\n");
  chat.pictures.unshift(...pictures);
  showAttached();
}

// Session storage ends with the tab, and holds about 5 MB. What does not fit is tried with less of each picture.
function save() {
  const whole = (picture) => [picture];
  const smaller = (picture) => [picture.small ? { name: picture.name, url: picture.small, reduced: true } : picture];
  const turns = [...chat.turns, { text: $("text").value, pictures: chat.pictures, answer: "", facts: "" }];
  for (const keep of [whole, smaller, () => []]) {
    const kept = turns.map((turn) => ({ ...turn, pictures: turn.pictures.flatMap(keep) }));
    const dropped = kept.some((turn, at) => turn.pictures.length < turns[at].pictures.length);
    try {
      sessionStorage.removeItem(STORED);
      return sessionStorage.setItem(STORED, JSON.stringify({ turns: kept, dropped }));
    } catch {
      // The storage is full, or the browser has turned it off.
    }
  }
}

function restore() {
  let stored;
  try {
    stored = JSON.parse(sessionStorage.getItem(STORED));
  } catch {
    return;
  }
  const turns = stored?.turns ?? [];
  const answered = (turn) => turn.answer || turn.facts;
  $("text").value = "";
  turns.filter((turn) => !answered(turn)).reverse().forEach(takeBack);
  chat.turns = turns.filter(answered).map((turn) => ({ ...turn, facts: turn.facts || "stopped" }));
  chat.turns.forEach(showTurn);
  if (stored?.dropped) showError("The images were too large to keep over the reload. Add again any that you need.");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  const next = () => reader.read().catch(lost);
  for (let read = await next(); !read.done; read = await next()) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

function messagesOf({ text, pictures, answer }) {
  const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text || !content.length) content.push({ type: "text", text });
  return [{ role: "user", content }, { role: "assistant", content: answer }];
}

// Streams the last turn's answer into it and into `output`, and returns a line about it.
async function streamAnswer(turns, output, signal) {
  const messages = turns.flatMap(messagesOf).slice(0, -1);
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  const started = performance.now();
  const response = await api("chat/completions", { method: "POST", body, signal });
  const facts = [`first token after ${((performance.now() - started) / 1000).toFixed(2)} s`];
  const turn = turns.at(-1);
  for await (const { choices: [choice], usage } of events(response)) {
    turn.answer = (turn.answer + (choice?.delta.content ?? "")).trimStart();
    following(() => (output.textContent = turn.answer));
    if (choice?.finish_reason === "length") facts.push("cut at the token limit");
    if (usage) facts.unshift(`${usage.completion_tokens} tokens`);
  }
  return facts.join(" · ");
}

// The server sees one long prompt, whose images it knows only by number.
function explain(error, turns) {
  if (turns.length > 1 && FULL_CODES.includes(error.code)) return FULL;
  const pictures = turns.flatMap((turn) => turn.pictures);
  return error.message.replace(/\bimage (\d+)\b/, (words, number) => pictures[number - 1]?.name ?? words);
}

// Send stays in its place, so that the second half of a double click cannot land on Stop.
function setRunning(controller) {
  running = controller;
  $("stop").hidden = !controller;
  $("send").disabled = Boolean(controller);
}

async function send() {
  const turn = { text: $("text").value.trim(), pictures: chat.pictures, answer: "", facts: "" };
  if (running || !(turn.text || turn.pictures.length)) return;
  // "New chat" replaces the list, and this turn then ends in the old one.
  const { turns } = chat;
  turns.push(turn);
  chat.pictures = [];
  $("text").value = "";
  showAttached();
  showError("");
  setRunning(new AbortController());
  const [question, answer] = showTurn(turn);
  const [output, facts] = answer.children;
  answer.ariaBusy = "true";
  try {
    turn.facts = await streamAnswer(turns, output, running.signal);
    following(() => (facts.textContent = turn.facts));
  } catch (error) {
    facts.textContent = turn.facts = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) showError(explain(error, turns));
    if (!turn.answer && turns === chat.turns) {
      question.remove();
      answer.remove();
      takeBack(turns.pop());
    }
    scrollToEnd();
  } finally {
    answer.ariaBusy = "false";
    setRunning(null);
    $("text").focus();
    save();
  }
}

function handle(target, name, action) {
  target.addEventListener(name, (event) => {
    event.preventDefault();
    action(event);
  });
}

handle($("composer"), "submit", send);
handle($("login"), "submit", () => showModel().then(() => showError(""), (error) => showError(error.message)));
handle($("stop"), "click", () => running?.abort());
handle($("attach"), "click", () => $("file").click());
handle($("file"), "change", () => attachFiles($("file").files).then(() => ($("file").value = "")));
handle($("clear"), "click", () => {
  running?.abort();
  chat = { turns: [], pictures: [] };
  $("log").replaceChildren();
  $("text").value = "";
  showAttached();
  showError("");
  save();
});
// Leaving cuts the connection, which would otherwise pass for a lost server.
addEventListener("beforeunload", () => running?.abort());
addEventListener("pagehide", save);
handle(document, "dragover", () => document.body.classList.add("dragging"));
handle(document, "dragleave", () => document.body.classList.remove("dragging"));
handle(document, "drop", (event) => {
  document.body.classList.remove("dragging");
  attachFiles(event.dataTransfer.files);
});
document.addEventListener("paste", (event) => attachFiles(event.clipboardData.files));
$("text").addEventListener("keydown", (event) => {
  // Enter also confirms a word in an input method.
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
});

restore();
showModel().catch((error) => $("login").hidden && showError(error.message));
