// What the chat page needs of a model. torchwick.js has one in the browser, and api.js one on a server.
import type { LoadOptions } from "./torchwick.js";

/** Its images are data URLs. */
export type ChatMessage = { role: string; content: string; images?: string[] };
/** `count` has the reply's tokens so far. Without it, each piece is one. */
export type ChatPiece = { text: string; thought?: string; count?: number; finishReason?: string };

export interface ChatModel {
  readonly name: string;
  readonly variant: string;
  readonly takesImages?: boolean;
  generate(messages: ChatMessage[], options: { signal: AbortSignal }): AsyncIterable<ChatPiece>;
  destroy(): void;
}

/** An error whose cause is "key" asks for an API key. */
export type LoadChatModel = (folder: string, options: LoadOptions & { key?: string }) => Promise<ChatModel>;
