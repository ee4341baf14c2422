// The files of an export. docs/export-format.md says what each field means.
import type { TensorInfo } from "../torchwick.js";

export type DataFile = { path: string; bytes: number; sha256: string };
export type Manifest = {
  format: string;
  version: number;
  exporter: string;
  name: string;
  text?: Text;
  module?: Module;
  variants: { name: string; needs: Needs; probe: DataFile | null; program: DataFile }[];
  weights: Record<string, { offset: number; bytes: number }>;
  shards: DataFile[];
};
export type Needs = {
  fallbackAdapter: boolean;
  features: GPUFeatureName[];
  languageFeatures: string[];
  subgroupSize: number;
  limits: Record<string, number>;
};

export type Module = { plan: string } & Record<"inputs" | "outputs", (TensorInfo & { memory: string })[]>;
export type Tokenizer = { file: DataFile; specialTokens: object; chatTemplate: string | null };
export type Text = {
  maxLength: number;
  vocabulary: number;
  endTokens: number[];
  sampling: { draws: boolean; temperature: number; topK: number; topP: number };
  readers: { plan: string; width: number; reach: number }[];
  greedy: string;
  draws: { plan: string; ranked: number }[];
  snapshots: { save: string; restore: string; clear: string } | null;
  ropeChange: { after: number; rereads: boolean } | null;
  tokenizer: Tokenizer | null;
};

export type ProgramFile = {
  gridWidth: number;
  shaders: { name: string; writable: boolean[]; source: string }[];
  buffers: { name: string; offset: number; bytes: number }[];
  plans: Record<string, Dispatch[]>;
};
export type Dispatch = {
  shader: number;
  bindings: [buffer: number, offset: number, bytes: number][];
  parameters: number[];
  workgroups: number;
  work: number;
  mayDoLess: boolean;
};
