export type Message = { role: string; content: string };
export type Elements = Float32Array | BigInt64Array | Int32Array | Int16Array | Int8Array | Uint8Array;
export type Dtype = "float32" | "int64" | "int32" | "int16" | "int8" | "uint8" | "bool";
export type TensorInfo = { name: string; dtype: Dtype; shape: number[] };

/** The model's generation config gives the defaults for sampling. */
export interface GenerateOptions {
  /** By default, until the conversation is as long as the export allows. */
  maxNewTokens?: number;
  /** 0 is greedy. */
  temperature?: number;
  /** 0 is no limit. */
  topK?: number;
  topP?: number;
  seed?: number;
  /** Ends the reply, without an error. */
  signal?: AbortSignal;
}

export interface Piece {
  token: number;
  text: string;
  /** Only on a reply's last piece: "stop" for an end token, and "length" if the reply was cut. */
  finishReason?: "stop" | "length";
}

export interface Model {
  readonly name: string;
  /** The kernels that were picked for this adapter. "software" means that there is no GPU. */
  readonly variant: string;
  /** Of `run`. A text model has none. */
  readonly inputs: TensorInfo[];
  readonly outputs: TensorInfo[];
  /** For a text model. It reads only what follows the part that the prompt shares with the last call's text. */
  generate(
    prompt: Message[] | string | ArrayLike<number> | ArrayLike<bigint>,
    options?: GenerateOptions,
  ): AsyncGenerator<Piece, void>;
  /** For any other module. Elements are in row-major order. */
  run(inputs: Elements[]): Promise<Elements[]>;
  /** Frees the GPU's memory. */
  destroy(): void;
}

/** Progress counts bytes, whether they come from the network or from the browser's storage. */
export type LoadOptions = { onProgress?: (progress: { loaded: number; total: number }) => void };
export function load(folder: string | URL, options?: LoadOptions): Promise<Model>;
