// For kernels whose workgroup takes ROWS queries that share a head of keys, and one split of the keys that they see.
//
// Defines:
//   GROUP, DEPTH, VALUE_DEPTH  the node's sizes
//   ROWS                       the queries of one workgroup
//   BOUNDED                    whether queries may differ in how many keys they see
// Hooks: first_key, end_key, mask, mask_start, score; key_start and value_start, unless the keys are paged

const SHORTEST_SPAN = 64u;

// Each row's first key, and the one after its last.
var<workgroup> bounds: array<vec2u, ROWS>;
var<workgroup> all_bounds: vec2u;

struct Work {
  head: u32,
  // What `key_place` and `value_place` need to know of the head.
  origins: vec2u,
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

fn head_and_block(group: u32) -> vec2u {
  let rest = group / params.splits;
#if BOUNDED
  // Later queries see more keys; starting them first evens out the end of the dispatch.
  return vec2u(rest % params.heads, params.blocks - 1u - rest / params.heads);
#else
  // Workgroups that run together find their head's keys in the GPU's cache.
  return vec2u(rest / params.blocks, rest % params.blocks);
#end
}

fn find_work(group: u32, thread: u32) -> Work {
  let at = head_and_block(group);
#if PAGE
  let origins = vec2u(origin_of(at.x));
#else
  let origins = vec2u(vec2i(key_start(at.x), value_start(at.x)));
#end
  var work = Work(at.x, origins, at.y, group % params.splits, 0u, 0u);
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

struct Row {
  first_pair: u32,
  mask_start: u32,
  // The keys that it sees in this split.
  begin: u32,
  end: u32,
}

fn row_of(work: Work, r: u32) -> Row {
  let number = row_number(work, r);
  return Row(number * params.keys, u32(mask_start(number)), bounds[r].x, min(bounds[r].y, work.end));
}

// For a key within the row's bounds.
fn inner_score_of(row: Row, key_number: u32, product: f32) -> f32 {
  let scored = score(row.first_pair + key_number, product * bitcast<f32>(params.scale));
  return masked(scored, mask(row.mask_start + key_number * params.mask_stride));
}

fn score_of(row: Row, key_number: u32, product: f32) -> f32 {
  let inner = inner_score_of(row, min(key_number, params.keys - 1u), product);
  return select(HIDDEN, inner, key_number >= row.begin && key_number < row.end);
}

// These take four keys in a row.
fn inner_scores_of(row: Row, first: u32, products: vec4f) -> vec4f {
  return vec4f(inner_score_of(row, first, products.x), inner_score_of(row, first + 1u, products.y),
               inner_score_of(row, first + 2u, products.z), inner_score_of(row, first + 3u, products.w));
}

fn scores_of(row: Row, first: u32, products: vec4f) -> vec4f {
  return vec4f(score_of(row, first, products.x), score_of(row, first + 1u, products.y),
               score_of(row, first + 2u, products.z), score_of(row, first + 3u, products.w));
}

fn largest_score(scores: vec4f) -> f32 {
  return max(max(scores.x, scores.y), max(scores.z, scores.w));
}

fn weights_of(scores: vec4f, largest: f32) -> vec4f {
  let below = scores - largest;
  return vec4f(softmax_weight(below.x), softmax_weight(below.y), softmax_weight(below.z), softmax_weight(below.w));
}

// Keys past the end have no weight, so they may read the last again.
fn key_place(work: Work, key_number: u32) -> u32 {
#if PAGE
  return place_of(work.origins.x, min(key_number, work.end - 1u), DEPTH);
#else
  return work.origins.x + min(key_number, work.end - 1u) * params.key_stride;
#end
}

fn value_place(work: Work, key_number: u32) -> u32 {
#if PAGE
  return place_of(work.origins.y, min(key_number, work.end - 1u), VALUE_DEPTH);
#else
  return work.origins.y + min(key_number, work.end - 1u) * params.value_stride;
#end
}

fn store_outputs(work: Work, r: u32, column: u32, outputs: vec4f, total: f32, largest: f32) {
  if has_row(work, r) && column < VALUE_DEPTH {
#if IN_QUADS
    store_split(row_number(work, r), work.split, column, outputs, total, largest);
#else
    for (var j = 0u; j < 4u; j++) {
      store_split(row_number(work, r), work.split, column + j, outputs[j], total, largest);
    }
#end
  }
}
