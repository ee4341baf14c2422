// The chat page. Whatever comes from a model goes into the page as text, never as markup.
import { load } from "./torchwick.js";

const element = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [log, status, problem, reload, stop] = ["log", "status", "problem", "reload", "stop"].map(element);
const send = /** @type {HTMLButtonElement} */ (element("send"));
const input = /** @type {HTMLTextAreaElement} */ (element("message"));
const progress = /** @type {HTMLProgressElement} */ (element("progress"));

/** @type {import("./torchwick.js").Model | null} */
let model = null;
/** @type {import("./torchwick.js").Message[]} */
let messages = [];
let stopper = new AbortController();

/** @param {unknown} [error] */
function showProblem(error) {
  problem.hidden = !error;
  problem.textContent = error instanceof Error ? error.message : String(error ?? "");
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
    status.textContent = model.variant === "software" ? "No GPU was found, so replies will be slow." : "Ready";
  } catch (error) {
    showProblem(error);
    status.textContent = "The model is not loaded.";
  }
  [send.disabled, reload.hidden, progress.hidden] = [!model, Boolean(model), true];
}

/** @param {string} role @param {string} text */
function addBubble(role, text) {
  const bubble = log.appendChild(Object.assign(document.createElement("p"), { className: role, textContent: text }));
  log.scrollTop = log.scrollHeight;
  return bubble;
}

/** @param {AsyncIterable<{ text: string }>} reply @param {HTMLElement} bubble */
async function stream(reply, bubble) {
  let [count, first, last, text, frame] = [0, 0, 0, "", 0];
  // Laying the page out for each token would slow a fast GPU down.
  const draw = () => {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    [bubble.textContent, frame] = [text, 0];
    if (follows) log.scrollTop = log.scrollHeight;
    const rate = last > first ? `, ${((1000 * (count - 1)) / (last - first)).toFixed(1)} a second` : "";
    status.textContent = `${count} ${count === 1 ? "token" : "tokens"}${rate}`;
  };
  try {
    for await (const piece of reply) {
      [count, last, text] = [count + 1, performance.now(), text + piece.text];
      first ||= last;
      frame ||= requestAnimationFrame(draw);
    }
  } finally {
    cancelAnimationFrame(frame);
    draw();
  }
}

async function answer() {
  const content = input.value;
  if (!model || send.hidden || !content.trim()) return;
  const [chat, question, bubble] = [messages, addBubble("user", content), addBubble("assistant", "")];
  [stopper, input.value, send.hidden, stop.hidden] = [new AbortController(), "", true, false];
  status.textContent = "Reading…";
  showProblem();
  try {
    await stream(model.generate([...chat, { role: "user", content }], { signal: stopper.signal }), bubble);
  } catch (error) {
    showProblem(error);
    // Those two are about the text, and loading again would not help.
    reload.hidden = error instanceof RangeError || error instanceof TypeError;
  }
  [send.hidden, stop.hidden] = [false, true];
  if (bubble.textContent)
    return chat.push({ role: "user", content }, { role: "assistant", content: bubble.textContent });
  // A message without a reply goes back into the box, so that nothing typed is lost.
  question.remove();
  bubble.remove();
  input.value = input.value ? `${content}\n${input.value}` : content;
}

element("form").addEventListener("submit", (event) => {
  event.preventDefault();
  answer();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  answer();
});
stop.addEventListener("click", () => stopper.abort());
reload.addEventListener("click", loadModel);
element("clear").addEventListener("click", () => {
  stopper.abort();
  messages = [];
  log.replaceChildren();
  if (model && reload.hidden) showProblem();
  input.focus();
});
loadModel();
