// For kernels whose workgroup takes ROWS queries that share a head of keys, and one split of the keys that they see.
//
// Defines:
//   GROUP, DEPTH, VALUE_DEPTH  the node's sizes
//   ROWS                       the queries of one workgroup
// Hooks: first_key, end_key, mask, score

// The score of a key that is not seen, and the least of one that is. Both are finite: WGSL promises no infinity.
const HIDDEN = -0x1.fffffep127f;
const LOWEST = -0x1.fffffcp127f;
const SHORTEST_SPAN = 64u;

// Each row's first key, and the one after its last.
var<workgroup> bounds: array<vec2u, ROWS>;
var<workgroup> all_bounds: vec2u;

struct Work {
  head: u32,
  origin: u32,
  block: u32,
  split: u32,
  // The keys to read.
  begin: u32,
  end: u32,
}

// Rows go through the group before the queries, so that those of a workgroup see nearly the same keys.
fn row_number(work: Work, r: u32) -> u32 {
  let flat = min(work.block * ROWS + r, GROUP * params.queries - 1u);
  return (work.head * GROUP + flat % GROUP) * params.queries + flat / GROUP;
}

fn has_row(work: Work, r: u32) -> bool {
  return work.block * ROWS + r < GROUP * params.queries;
}

fn find_work(group: u32, thread: u32) -> Work {
  // Later queries see more keys; starting them first evens out the end of the dispatch.
  let rest = group / params.splits;
  let head = rest % params.heads;
  var work = Work(head, origin_of(head), params.blocks - 1u - rest / params.heads, group % params.splits, 0u, 0u);
  if thread < ROWS {
    let row = row_number(work, thread);
    bounds[thread] = min(vec2u(max(vec2i(first_key(row), end_key(row)), vec2i())), vec2u(params.keys));
  }
  workgroupBarrier();

  if thread == 0u {
    var joined = bounds[0];
    for (var r = 1u; r < ROWS; r++) {
      joined = vec2u(min(joined.x, bounds[r].x), max(joined.y, bounds[r].y));
    }
    all_bounds = joined;
  }
  // Loops with barriers must be known to run alike in all threads.
  let seen = workgroupUniformLoad(&all_bounds);
  let span = max((max(seen.y, seen.x) - seen.x + params.splits - 1u) / params.splits, SHORTEST_SPAN);
  work.begin = seen.x + work.split * span;
  work.end = min(work.begin + span, seen.y);
  return work;
}

fn score_of(work: Work, r: u32, key_number: u32, product: f32) -> f32 {
  let pair = row_number(work, r) * params.keys + min(key_number, work.end - 1u);
  let bias = mask(pair);
  let visible = key_number >= bounds[r].x && key_number < min(bounds[r].y, work.end) && !is_minus_infinity(bias);
  let bounded = select(bias, LOWEST, bitcast<u32>(bias) == bitcast<u32>(HIDDEN));
  return select(HIDDEN, score(pair, product * bitcast<f32>(params.scale)) + bounded, visible);
}

// The scores of four keys in a row.
fn scores_of(work: Work, r: u32, first: u32, products: vec4f) -> vec4f {
  return vec4f(score_of(work, r, first, products.x), score_of(work, r, first + 1u, products.y),
               score_of(work, r, first + 2u, products.z), score_of(work, r, first + 3u, products.w));
}

fn largest_score(scores: vec4f) -> f32 {
  return max(max(scores.x, scores.y), max(scores.z, scores.w));
}

fn weights_of(scores: vec4f, largest: f32) -> vec4f {
  let below = scores - largest;
  return vec4f(softmax_weight(below.x), softmax_weight(below.y), softmax_weight(below.z), softmax_weight(below.w));
}

// Keys past the end have no weight, so they may read the last again.
fn clamped_place(work: Work, key_number: u32, depth: u32) -> u32 {
  return place_of(work.origin, min(key_number, work.end - 1u), depth);
}

fn store_outputs(work: Work, r: u32, column: u32, outputs: vec4f, total: f32, largest: f32) {
  if has_row(work, r) && column < VALUE_DEPTH {
    for (var j = 0u; j < 4u; j++) {
      store_split(row_number(work, r), work.split, column + j, outputs[j], total, largest);
    }
  }
}
