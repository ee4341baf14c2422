// The chat page. Whatever comes from a model goes into the page as text, never as markup.
/** @import { ChatModel, ChatPiece, LoadChatModel } from "./page.js" */
import * as runtime from "./torchwick.js";

/** @typedef {{ question: string, images?: string[], thought?: string, reply: string, isCut: boolean }} Turn */

/** @type {LoadChatModel} */
const load = runtime.load;

const CUT = "This reply was cut off, because the conversation is as long as it can be. Press New chat to start again.";
// Each tab keeps its own conversation for each site, until it is closed.
const STORAGE_KEY = `torchwick chat ${new URL(".", location.href).pathname}`;
// Safari ends a composition before it reports the Enter that confirmed it, and gives that Enter this code.
const COMPOSING = 229;
const MOST_IMAGE_MEGABYTES = 20;

const element = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [log, status, problem, reload, stop] = ["log", "status", "problem", "reload", "stop"].map(element);
const send = /** @type {HTMLButtonElement} */ (element("send"));
const input = /** @type {HTMLTextAreaElement} */ (element("message"));
const progress = /** @type {HTMLProgressElement} */ (element("progress"));

const [unlock, attach, waiting] = ["unlock", "attach", "waiting"].map(element);
const [key, files] = /** @type {HTMLInputElement[]} */ (["key", "files"].map(element));

/** @type {ChatModel | null} */
let model = null;
/** @type {Turn[]} The last one may still be growing. */
let turns = [];
let stopper = new AbortController();

/** @param {unknown} [error] */
function showProblem(error) {
  problem.hidden = !error;
  problem.textContent = error instanceof Error ? error.message : String(error ?? "");
}

function showReady() {
  status.textContent = model?.variant === "software" ? "No GPU was found, so replies will be slow." : "Ready";
}

async function loadModel() {
  const megabytes = (/** @type {number} */ bytes) => Math.round(bytes / 1e6).toLocaleString();
  model?.destroy();
  [model, send.disabled, reload.hidden, progress.hidden, status.textContent] = [null, true, true, false, "Loading…"];
  unlock.hidden = true;
  showProblem();
  try {
    model = await load(".", {
      key: key.value.trim(),
      onProgress({ loaded, total }) {
        progress.value = loaded / total;
        status.textContent = loaded < total ? `Loading ${megabytes(loaded)} of ${megabytes(total)} MB` : "Compiling…";
      },
    });
    document.title = element("name").textContent = model.name;
    document.body.classList.toggle("served", model.variant === "server");
    showReady();
  } catch (error) {
    unlock.hidden = !(error instanceof Error && error.cause === "key");
    showProblem(error);
    status.textContent = "The model is not loaded.";
  }
  [send.disabled, reload.hidden, progress.hidden] = [!model, Boolean(model) || !unlock.hidden, true];
  attach.hidden = !model?.takesImages;
  if (!unlock.hidden) key.focus();
}

/** Scrolls along, unless the visitor has scrolled up. @param {() => void} change */
function following(change) {
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (follows) log.scrollTop = log.scrollHeight;
}

/** @param {string} className @param {string} textContent */
function addParagraph(className, textContent) {
  return log.appendChild(Object.assign(document.createElement("p"), { className, textContent, dir: "auto" }));
}

const pictureOf = (/** @type {string} */ src) => Object.assign(new Image(), { src, alt: "A picture" });
const waitingImages = () => [...waiting.querySelectorAll("img")].map(({ src }) => src);

/** For the next message. A click takes it away again. @param {string} url */
function addWaiting(url) {
  const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: "Remove the picture" });
  button.addEventListener("click", () => button.remove());
  waiting.appendChild(button).append(pictureOf(url));
}

/** @param {Iterable<File>} given */
function addFiles(given) {
  for (const file of model?.takesImages ? given : []) {
    if (!file.type.startsWith("image/") || file.size > 1e6 * MOST_IMAGE_MEGABYTES) {
      showProblem(`${file.name} is not a picture of at most ${MOST_IMAGE_MEGABYTES} MB.`);
      continue;
    }
    const reader = new FileReader();
    reader.addEventListener("load", () => addWaiting(String(reader.result)));
    reader.readAsDataURL(file);
  }
}

/** It is folded away. Returns its text. @param {HTMLElement} reply @param {string} thought */
function addThought(reply, thought) {
  const details = Object.assign(document.createElement("details"), { className: "thought", dir: "auto" });
  details.append(Object.assign(document.createElement("summary"), { textContent: "Thinking" }));
  reply.before(details);
  return details.appendChild(new Text(thought));
}

/** Returns its question's paragraph and its reply's. @param {Turn} turn */
function addTurn(turn) {
  const paragraphs = [addParagraph("user", turn.question), addParagraph("assistant", turn.reply)];
  paragraphs[0].prepend(...(turn.images ?? []).map(pictureOf));
  if (turn.thought) addThought(paragraphs[1], turn.thought);
  if (turn.isCut) addParagraph("cut", CUT);
  turns.push(turn);
  log.scrollTop = log.scrollHeight;
  return paragraphs;
}

/** A message without a reply goes back into the box, so that nothing typed is lost. @param {Turn} turn */
function giveBack({ question, images = [] }) {
  input.value = [question, input.value].filter(Boolean).join("\n");
  images.forEach(addWaiting);
}

function save() {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ turns, draft: input.value, key: key.value }));
  } catch {
    // Storage is full or turned off, and only a reload would have needed it.
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "{}");
    input.value ||= saved.draft ?? "";
    key.value = saved.key ?? "";
    for (const turn of saved.turns ?? []) turn.reply || turn.isCut ? addTurn(turn) : giveBack(turn);
  } catch {
    // Storage is turned off.
  }
}

/** @param {AsyncIterable<ChatPiece>} reply @param {Turn} turn @param {HTMLElement} paragraph */
async function stream(reply, turn, paragraph) {
  let [count, first, last, frame] = [0, 0, 0, 0];
  // Replacing this node's text, and not adding to it, would drop the visitor's selection.
  const shown = paragraph.appendChild(new Text());
  /** @type {Text | undefined} */
  let thought;
  // Laying the page out for each token would slow a fast GPU down.
  const draw = () => {
    frame = 0;
    if (!paragraph.isConnected) return;
    following(() => {
      if (turn.thought) thought ??= addThought(paragraph, "");
      thought?.appendData(turn.thought?.slice(thought.length) ?? "");
      shown.appendData(turn.reply.slice(shown.length));
    });
    const rate = last > first ? `, ${((1000 * (count - 1)) / (last - first)).toFixed(1)} a second` : "";
    status.textContent = `${count} ${count === 1 ? "token" : "tokens"}${rate}`;
  };
  try {
    for await (const piece of reply) {
      [count, last] = [piece.count ?? count + 1, performance.now()];
      turn.thought += piece.thought ?? "";
      // Models leave an empty line after a thought.
      turn.reply += turn.thought && !turn.reply ? piece.text.trimStart() : piece.text;
      turn.isCut = piece.finishReason === "length";
      first ||= last;
      frame ||= requestAnimationFrame(draw);
    }
  } finally {
    cancelAnimationFrame(frame);
    draw();
  }
}

async function answer() {
  const turn = { question: input.value, images: waitingImages(), thought: "", reply: "", isCut: false };
  if (!model || send.hidden || !turn.question.trim()) return;
  const messages = [...turns, turn]
    .flatMap(({ question, images, reply }) => [
      { role: "user", content: question, ...(images?.length && { images }) },
      { role: "assistant", content: reply },
    ])
    .slice(0, -1);
  const [question, reply] = addTurn(turn);
  waiting.replaceChildren();
  [stopper, input.value, send.hidden, stop.hidden] = [new AbortController(), "", true, false];
  status.textContent = "Reading…";
  showProblem();
  try {
    await stream(model.generate(messages, { signal: stopper.signal }), turn, reply);
  } catch (error) {
    const isFull = error instanceof RangeError && error.cause === "length" && messages.length > 1;
    showProblem(isFull ? `${error.message} Press New chat to start again.` : error);
    // Those two are about the text, and loading again would not help.
    reload.hidden = error instanceof RangeError || error instanceof TypeError;
  }
  if (document.activeElement === stop) input.focus();
  [send.hidden, stop.hidden] = [false, true];
  // New chat has dropped this turn.
  if (!turns.includes(turn)) return;
  if (turn.isCut) following(() => addParagraph("cut", CUT));
  else if (!turn.reply) {
    turns.pop();
    if (turn.thought) reply.previousElementSibling?.remove();
    question.remove();
    reply.remove();
    giveBack(turn);
  }
  save();
}

/** Send and Stop take each other's place, so the second click of a double click would undo the first.
 * @param {HTMLElement} button @param {() => void} act */
function onClick(button, act) {
  button.addEventListener("click", (event) => {
    event.preventDefault();
    input.focus();
    if (event.detail <= 1) act();
  });
}

onClick(send, answer);
element("form").addEventListener("submit", (event) => {
  event.preventDefault();
  answer();
});
onClick(stop, () => stopper.abort());
onClick(reload, loadModel);
onClick(attach, () => files.click());
files.addEventListener("change", () => {
  addFiles([...(files.files ?? [])]);
  files.value = "";
});
input.addEventListener("paste", (event) => addFiles([...(event.clipboardData?.files ?? [])]));
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  loadModel();
});
onClick(element("clear"), () => {
  stopper.abort();
  turns = [];
  log.replaceChildren();
  save();
  if (!model || !reload.hidden) return;
  showProblem();
  showReady();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === COMPOSING) return;
  event.preventDefault();
  answer();
});
// A phone may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);
restore();
loadModel();
