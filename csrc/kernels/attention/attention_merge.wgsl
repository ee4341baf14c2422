// Joins the splits of an attention. Each left a row of unscaled outputs, its largest score and its total weight.
// A workgroup takes COLUMNS columns of one row; its threads share the splits.
//
// Defines, beside those of attention_store.wgsl:
//   COLUMNS  of one workgroup
// Hooks: partial

const LOWEST = -0x1.fffffep127f;
const SLICES = THREADS / COLUMNS;

// (output, total, largest)
var<workgroup> slices: array<vec3f, THREADS>;

fn join(a: vec3f, b: vec3f) -> vec3f {
  let largest = max(a.z, b.z);
  return vec3f(a.xy * exp(max(a.z - largest, -200.0)) + b.xy * exp(max(b.z - largest, -200.0)), largest);
}

fn run(group: u32, thread: u32) {
  let pieces = (VALUE_DEPTH + COLUMNS - 1u) / COLUMNS;
  let row = group / pieces;
  let d = group % pieces * COLUMNS + thread % COLUMNS;

  var joined = vec3f(0.0, 0.0, LOWEST);
  for (var split = thread / COLUMNS; split < params.splits && d < VALUE_DEPTH; split += SLICES) {
    let start = (row * params.splits + split) * (VALUE_DEPTH + 2u);
    joined = join(joined, vec3f(partial(start + d), partial(start + VALUE_DEPTH + 1u), partial(start + VALUE_DEPTH)));
  }
  slices[thread] = joined;
  workgroupBarrier();

  if thread < COLUMNS && d < VALUE_DEPTH {
    for (var slice = 1u; slice < SLICES; slice++) {
      joined = join(joined, slices[slice * COLUMNS + thread]);
    }
    store_split(row, 0u, d, joined.x, joined.y, joined.z);
  }
}
