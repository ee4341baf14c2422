// A model behind OpenAI's API, for the chat page. `torchwick serve` gives the page this in place of torchwick.js.
/** @import { ChatMessage, ChatModel, LoadChatModel } from "./page.js" */

/** A refusal is a TypeError or a RangeError, as it is from a model in the browser.
 * @param {string} path @param {string} key @param {RequestInit} [options] */
async function ask(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  if (/[^ -~]/.test(key)) throw new Error("An API key has only ASCII letters.", { cause: "key" });
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401)
    throw new Error(key ? "That API key is wrong." : "This server needs an API key.", { cause: "key" });
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  if (response.status >= 500) throw new Error(message);
  throw new RangeError(message, /context length/.test(message) ? { cause: "length" } : {});
}

/** The data of each server-sent event. @param {Response} response */
async function* eventsIn(response) {
  const reader = /** @type {ReadableStream<BufferSource>} */ (response.body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ value: "", done: true }));
    if (done) throw new Error("The server broke the reply off.");
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

/** @param {ChatMessage} message */
function forApi({ role, content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: images.length ? [...parts, { type: "text", text: content }] : content };
}

/** @type {LoadChatModel} */
export async function load(_, { key = "" }) {
  const [{ data }, { takesImages }] = await Promise.all(
    ["v1/models", "chat.json"].map(async (path) => (await ask(path, key)).json()),
  );
  /** @type {ChatModel["generate"]} */
  async function* generate(messages, { signal }) {
    const counting = { include_usage: true, continuous_usage_stats: true };
    const request = { model: data[0].id, messages: messages.map(forApi), stream: true, stream_options: counting };
    try {
      const response = await ask("v1/chat/completions", key, { method: "POST", body: JSON.stringify(request), signal });
      for await (const { error, choices: [choice] = [], usage } of eventsIn(response)) {
        if (error) throw new Error(error.message);
        if (!choice || !usage?.completion_tokens) continue;
        const { delta, finish_reason: finishReason } = choice;
        yield {
          text: delta.content ?? "",
          thought: delta.reasoning ?? "",
          count: usage.completion_tokens,
          finishReason,
        };
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }
  return { name: data[0].id, variant: "server", takesImages, generate, destroy() {} };
}
