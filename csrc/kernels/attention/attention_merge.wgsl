// Joins the splits of an attention. Each left a row of unscaled outputs, its largest score and its total weight.
// A workgroup takes COLUMNS columns of one row; its threads share the splits.
//
// Defines, beside those of attention_store.wgsl:
//   COLUMNS  of one workgroup, in quads where IN_QUADS
// Hooks: partial

const LOWEST = -0x1.fffffep127f;
const SLICES = THREADS / COLUMNS;

const WIDTH = 1u + 3u * IN_QUADS;

struct Part {
  output: Outputs,
  total: f32,
  largest: f32,
}

var<workgroup> slices: array<Part, THREADS>;

fn join(a: Part, b: Part) -> Part {
  let largest = max(a.largest, b.largest);
  let fades = exp(max(vec2f(a.largest, b.largest) - largest, vec2f(-200.0)));
  return Part(a.output * fades.x + b.output * fades.y, a.total * fades.x + b.total * fades.y, largest);
}

fn outputs_at(i: u32) -> Outputs {
#if IN_QUADS
  return vec4f(partial(i), partial(i + 1u), partial(i + 2u), partial(i + 3u));
#else
  return partial(i);
#end
}

fn run(group: u32, thread: u32) {
  let pieces = (VALUE_DEPTH / WIDTH + COLUMNS - 1u) / COLUMNS;
  let row = group / pieces;
  let d = (group % pieces * COLUMNS + thread % COLUMNS) * WIDTH;

  var joined = Part(Outputs(), 0.0, LOWEST);
  for (var split = thread / COLUMNS; split < params.splits && d < VALUE_DEPTH; split += SLICES) {
    let start = (row * params.splits + split) * (VALUE_DEPTH + 2u);
    joined = join(joined, Part(outputs_at(start + d), partial(start + VALUE_DEPTH + 1u), partial(start + VALUE_DEPTH)));
  }
  slices[thread] = joined;
  workgroupBarrier();

  if thread < COLUMNS && d < VALUE_DEPTH {
    for (var slice = 1u; slice < SLICES; slice++) {
      joined = join(joined, slices[slice * COLUMNS + thread]);
    }
    store_split(row, 0u, d, joined.output, joined.total, joined.largest);
  }
}
