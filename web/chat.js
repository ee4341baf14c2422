// The chat page. Whatever comes from a model goes into the page as text, never as markup.
import { load } from "./torchwick.js";

/** @typedef {{ question: string, reply: string, isCut: boolean }} Turn */

const CUT = "This reply was cut off, because the conversation is as long as it can be. Press New chat to start again.";
// Each tab keeps its own conversation for each site, until it is closed.
const STORAGE_KEY = `torchwick chat ${new URL(".", location.href).pathname}`;
// Safari ends a composition before it reports the Enter that confirmed it, and gives that Enter this code.
const COMPOSING = 229;

const element = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [log, status, problem, reload, stop] = ["log", "status", "problem", "reload", "stop"].map(element);
const send = /** @type {HTMLButtonElement} */ (element("send"));
const input = /** @type {HTMLTextAreaElement} */ (element("message"));
const progress = /** @type {HTMLProgressElement} */ (element("progress"));

/** @type {import("./torchwick.js").Model | null} */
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
  showProblem();
  try {
    model = await load(".", {
      onProgress({ loaded, total }) {
        progress.value = loaded / total;
        status.textContent = loaded < total ? `Loading ${megabytes(loaded)} of ${megabytes(total)} MB` : "Compiling…";
      },
    });
    document.title = element("name").textContent = model.name;
    showReady();
  } catch (error) {
    showProblem(error);
    status.textContent = "The model is not loaded.";
  }
  [send.disabled, reload.hidden, progress.hidden] = [!model, Boolean(model), true];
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

/** Returns its question's paragraph and its reply's. @param {Turn} turn */
function addTurn(turn) {
  const paragraphs = [addParagraph("user", turn.question), addParagraph("assistant", turn.reply)];
  if (turn.isCut) addParagraph("cut", CUT);
  turns.push(turn);
  log.scrollTop = log.scrollHeight;
  return paragraphs;
}

/** A message without a reply goes back into the box, so that nothing typed is lost. @param {string} text */
function giveBack(text) {
  input.value = [text, input.value].filter(Boolean).join("\n");
}

function save() {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ turns, draft: input.value }));
  } catch {
    // Storage is full or turned off, and only a reload would have needed it.
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "{}");
    input.value ||= saved.draft ?? "";
    for (const turn of saved.turns ?? []) turn.reply || turn.isCut ? addTurn(turn) : giveBack(turn.question);
  } catch {
    // Storage is turned off.
  }
}

/** @param {AsyncIterable<import("./torchwick.js").Piece>} reply @param {Turn} turn @param {HTMLElement} paragraph */
async function stream(reply, turn, paragraph) {
  let [count, first, last, frame] = [0, 0, 0, 0];
  // Replacing this node's text, and not adding to it, would drop the visitor's selection.
  const shown = paragraph.appendChild(new Text());
  // Laying the page out for each token would slow a fast GPU down.
  const draw = () => {
    frame = 0;
    if (!paragraph.isConnected) return;
    following(() => shown.appendData(turn.reply.slice(shown.length)));
    const rate = last > first ? `, ${((1000 * (count - 1)) / (last - first)).toFixed(1)} a second` : "";
    status.textContent = `${count} ${count === 1 ? "token" : "tokens"}${rate}`;
  };
  try {
    for await (const { text, finishReason } of reply) {
      [count, last] = [count + 1, performance.now()];
      [turn.reply, turn.isCut] = [turn.reply + text, finishReason === "length"];
      first ||= last;
      frame ||= requestAnimationFrame(draw);
    }
  } finally {
    cancelAnimationFrame(frame);
    draw();
  }
}

async function answer() {
  const turn = { question: input.value, reply: "", isCut: false };
  if (!model || send.hidden || !turn.question.trim()) return;
  const earlier = turns.flatMap(({ question, reply }) => [
    { role: "user", content: question },
    { role: "assistant", content: reply },
  ]);
  const [question, reply] = addTurn(turn);
  [stopper, input.value, send.hidden, stop.hidden] = [new AbortController(), "", true, false];
  status.textContent = "Reading…";
  showProblem();
  try {
    const messages = [...earlier, { role: "user", content: turn.question }];
    await stream(model.generate(messages, { signal: stopper.signal }), turn, reply);
  } catch (error) {
    const isFull = error instanceof RangeError && error.cause === "length" && earlier.length > 0;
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
    question.remove();
    reply.remove();
    giveBack(turn.question);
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
