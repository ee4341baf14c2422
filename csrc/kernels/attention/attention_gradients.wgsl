// Attention's backward pass on subgroup matrices. A workgroup *owns* some lines, whose gradients it sums, and goes
// through the others a tile at a time. It owns queries, or BY_KEYS, keys. A line has two sides: a query and its output's
// gradient, or a key and its value. A subgroup takes BANDS matrices of own lines, and one of SLICES slices of one side.
//
// Two phases alternate: subgroups multiply while the next tile is on its way, and then threads turn the products into
// weights and slopes. Those lie by queries in both passes, so that a thread needs the terms of only one.
//
// Defines, beside those of attention_staging.wgsl and matrices.wgsl:
//   GROUP, DEPTH_0, DEPTH_1          the node's sizes
//   OWN, BANDS                       the own lines, and a subgroup's matrices of them
//   TILE_MATRICES, TILE_STEPS        the matrices in a tile: as columns of products, and as depth of gradients
//   OUTPUT_MATRICES                  those along a subgroup's part of a gradient
//   OWN_LOADS, TILE_LOADS            a thread's loads for one side, in a round and in a tile
//   EIGHTHS                          a thread's weights, over 8
//   MASKED                           whether there is a mask
// Hooks, where n is the side: own_n, other_n, store_n; first_other, end_other, mask, mask_start, scale, shift, boost,
// balance

const TILE = TILE_MATRICES * MATRIX_COLUMNS;
const DOWN = OWN / (BANDS * MATRIX_ROWS);
const PARTS = 2u * SLICES;
const QUERIES = select(OWN, TILE, BY_KEYS == 1u);
const KEYS = select(TILE, OWN, BY_KEYS == 1u);
const SHARERS = KEYS / 8u / EIGHTHS;

// An item holds eight halves or four sums, and each row has one of padding.
const SIDE_ITEMS = SLICES * SLICE_ITEMS;
const OWN_STRIDE = PARTS * ROUND_ITEMS + 1u;
const STRIDE = 2u * SIDE_ITEMS + 1u;
const SUM_STRIDE = KEYS / 4u + 1u;
const WEIGHT_STRIDE = KEYS / 8u + 1u;
const OUTPUT_STRIDE = MATRIX_COLUMNS / 4u + 1u;
const SUMS = 2u * TILE * STRIDE;
const SLOPES = SUMS + PARTS * QUERIES * SUM_STRIDE;
const WEIGHTS = SLOPES + QUERIES * WEIGHT_STRIDE;
const END = WEIGHTS + BY_KEYS * QUERIES * WEIGHT_STRIDE;

// First the own lines. Then two tiles in turn, each part's products, slopes and weights. In the end, gradients.
var<workgroup> staged: array<vec4u, max(END, OWN * max(OWN_STRIDE, PARTS * OUTPUT_STRIDE))>;
// Each own line's first other line, and the one after its last.
var<workgroup> bounds: array<vec2u, OWN>;
var<workgroup> all_bounds: vec2u;

#for side in SIDES
var<private> fetched_$side: array<vec4u, TILE_LOADS>;
#end

struct Work {
  head: u32,
  first_own: u32,
  split: u32,
  // The other lines to go through.
  begin: u32,
  end: u32,
}

// Queries are counted through the group first, so that neighbours see nearly the same keys.
fn query_number(work: Work, line: u32) -> u32 {
  let flat = min(line, GROUP * params.queries - 1u);
  return (work.head * GROUP + flat % GROUP) * params.queries + flat / GROUP;
}

fn key_number(work: Work, line: u32) -> u32 {
  return work.head * params.keys + min(line, params.keys - 1u);
}

fn own_number(work: Work, r: u32) -> u32 {
  return select(query_number(work, work.first_own + r), key_number(work, work.first_own + r), BY_KEYS == 1u);
}

fn other_number(work: Work, line: u32) -> u32 {
  return select(key_number(work, line), query_number(work, line), BY_KEYS == 1u);
}

fn has_own(work: Work, r: u32) -> bool {
  return work.first_own + r < select(GROUP * params.queries, params.keys, BY_KEYS == 1u);
}

fn find_work(group: u32, thread: u32) -> Work {
  // Under a causal mask, early keys and late queries have the most work, so they start first.
  let rest = group / params.splits;
  let block = select(params.blocks - 1u - rest / params.heads, rest / params.heads, BY_KEYS == 1u);
  var work = Work(rest % params.heads, block * OWN, group % params.splits, 0u, 0u);
  if thread < OWN {
    let own = own_number(work, thread);
    bounds[thread] = vec2u(vec2i(first_other(own), end_other(own))) * select(1u, GROUP, BY_KEYS == 1u);
  }
  workgroupBarrier();

  if thread == 0u {
    var joined = bounds[0];
    for (var r = 1u; r < OWN; r++) {
      joined = vec2u(min(joined.x, bounds[r].x), max(joined.y, bounds[r].y));
    }
    all_bounds = joined;
  }
  let seen = workgroupUniformLoad(&all_bounds);
  let tiles = (max(seen.y, seen.x) - seen.x + TILE - 1u) / TILE;
  let span = (tiles + params.splits - 1u) / params.splits * TILE;
  work.begin = seen.x + work.split * span;
  work.end = min(work.begin + span, seen.y);
  return work;
}

fn stage_own(work: Work, round: u32, thread: u32) {
#for l in OWN_LOADS
  let at_$l = packet_of(thread, ${l}u, OWN, SLICES * ROUND_ITEMS);
  let item_$l = item_in_row(round, at_$l.y);
#for side in SIDES
  let own_${side}_$l = own_$side(own_number(work, at_$l.x) * DEPTH_$side + column_of(item_$l, DEPTH_$side));
#end
#end
#for l in OWN_LOADS
#for side in SIDES
  let padded_${side}_$l = select(vec4u(), own_${side}_$l, item_$l < DEPTH_$side / 8u);
  staged[at_$l.x * OWN_STRIDE + ${side}u * SLICES * ROUND_ITEMS + at_$l.y] = padded_${side}_$l;
#end
#end
}

fn fetch_tile(work: Work, tile: u32, thread: u32) {
#for l in TILE_LOADS
  let at_$l = packet_of(thread, ${l}u, TILE, SIDE_ITEMS);
#for side in SIDES
  fetched_$side[$l] = other_$side(other_number(work, tile + at_$l.x) * DEPTH_$side + column_of(at_$l.y, DEPTH_$side));
#end
#end
}

fn stage_tile(room: u32, thread: u32) {
#for l in TILE_LOADS
  let at_$l = packet_of(thread, ${l}u, TILE, SIDE_ITEMS);
#for side in SIDES
  staged[room + at_$l.x * STRIDE + ${side}u * SIDE_ITEMS + at_$l.y] = fetched_$side[$l];
#end
#end
}

struct Terms {
  scale: f32,
  shift: f32,
  boost: f32,
  balance: f32,
  mask_start: u32,
}

fn terms_of(work: Work, line: u32) -> Terms {
  let number = query_number(work, line);
  return Terms(scale(number), shift(number), boost(number), balance(number), u32(mask_start(number)));
}

// A thread's query, and its first key, among those of a tile's weights.
fn corner_of(thread: u32) -> vec2u {
  return vec2u(thread / SHARERS % QUERIES, thread % SHARERS * 8u * EIGHTHS);
}

// The other lines that all of a thread's own lines see.
fn common_bounds(corner: vec2u) -> vec2u {
#if BY_KEYS
  var seen = bounds[corner.y];
  for (var key = 1u; key < 8u * EIGHTHS; key++) {
    seen = vec2u(max(seen.x, bounds[corner.y + key].x), min(seen.y, bounds[corner.y + key].y));
  }
  return seen;
#else
  return bounds[corner.x];
#end
}

// For the weights from `at` on.
fn are_seen(tile: u32, at: vec2u) -> vec4<bool> {
#if BY_KEYS
  let lines = vec4u(tile + at.x);
  let firsts = vec4u(bounds[at.y].x, bounds[at.y + 1u].x, bounds[at.y + 2u].x, bounds[at.y + 3u].x);
  let ends = vec4u(bounds[at.y].y, bounds[at.y + 1u].y, bounds[at.y + 2u].y, bounds[at.y + 3u].y);
  return (lines >= firsts) & (lines < ends);
#else
  let lines = tile + at.y + vec4u(0u, 1u, 2u, 3u);
  return (lines >= vec4u(bounds[at.x].x)) & (lines < vec4u(bounds[at.x].y));
#end
}

fn products_at(side: u32, at: vec2u) -> vec4f {
  let first = SUMS + (side * SLICES * QUERIES + at.x) * SUM_STRIDE + at.y / 4u;
  var products = bitcast<vec4f>(staged[first]);
#for s in SLICES
  if $s > 0 {
    products += bitcast<vec4f>(staged[first + ${s}u * QUERIES * SUM_STRIDE]);
  }
#end
  return products;
}

fn weights_at(terms: Terms, first_key: u32, at: vec2u) -> vec4f {
  var scores = products_at(0u, at) * terms.scale;
#if MASKED
#for j in FOUR
  let key_$j = min(first_key + at.y + ${j}u, params.keys - 1u);
  scores[$j] = masked(scores[$j], mask(terms.mask_start + key_$j * params.mask_stride));
#end
  // A huge mask rounds a score coarsely, and not always as it did in the forward pass.
  return terms.boost * exp(select(scores - terms.shift, vec4f(), scores > vec4f(terms.shift)));
#else
  return terms.boost * exp(scores - terms.shift);
#end
}

fn weigh(work: Work, terms: Terms, seen: vec2u, tile: u32, corner: vec2u) {
  let first_key = select(tile, work.first_own, BY_KEYS == 1u);
  let others = tile + select(vec2u(corner.y, corner.y + 8u * EIGHTHS), vec2u(corner.x, corner.x + 1u), BY_KEYS == 1u);
#for e in EIGHTHS
  let low_at_$e = corner + vec2u(0u, 8u * ${e}u);
  let high_at_$e = low_at_$e + vec2u(0u, 4u);
  var low_$e = weights_at(terms, first_key, low_at_$e);
  var high_$e = weights_at(terms, first_key, high_at_$e);
  let low_gain_$e = products_at(1u, low_at_$e) * bitcast<f32>(params.scale) - terms.balance;
  let high_gain_$e = products_at(1u, high_at_$e) * bitcast<f32>(params.scale) - terms.balance;
#end
  if others.x < seen.x || others.y > seen.y {
#for e in EIGHTHS
    low_$e = select(vec4f(), low_$e, are_seen(tile, low_at_$e));
    high_$e = select(vec4f(), high_$e, are_seen(tile, high_at_$e));
#end
  }
  let first = corner.x * WEIGHT_STRIDE + corner.y / 8u;
#for e in EIGHTHS
  staged[SLOPES + first + ${e}u] = packed_halves(low_$e * low_gain_$e, high_$e * high_gain_$e);
#if BY_KEYS
  staged[WEIGHTS + first + ${e}u] = packed_halves(low_$e, high_$e);
#end
#end
}

// Each part has left one matrix of its columns.
fn store_gradients(work: Work, thread: u32, matrix: u32) {
  const QUADS = MATRIX_COLUMNS / 4u;
  workgroupBarrier();
  for (var number = thread; number < PARTS * OWN * QUADS; number += THREADS) {
    let line = number / QUADS;
    let part = line / OWN;
    let sums = bitcast<vec4f>(staged[line * OUTPUT_STRIDE + number % QUADS]);
    let own = work.split * params.owned + own_number(work, line % OWN);
    let column = (part % (PARTS >> BY_KEYS) * OUTPUT_MATRICES + matrix) * MATRIX_COLUMNS + number % QUADS * 4u;
#for side in OUTPUTS
    if has_own(work, line % OWN) && part / (PARTS >> BY_KEYS) == ${side}u && column < DEPTH_$side {
      store_$side(own * DEPTH_$side + column, sums);
    }
#end
  }
  workgroupBarrier();
}

fn run(group: u32, thread: u32, subgroup: u32) {
  let work = find_work(group, thread);
  let corner = corner_of(thread);
  let seen = common_bounds(corner);
  var terms = terms_of(work, select(work.first_own, work.begin, BY_KEYS == 1u) + corner.x);
  fetch_tile(work, work.begin, thread);
  let part = subgroup / DOWN;
#for b in BANDS
  let band_$b = (subgroup % DOWN * BANDS + ${b}u) * MATRIX_ROWS;
#for c in OUTPUT_MATRICES
  var output_${b}_$c = Sums();
#end
#end
#for h in ROUNDS
  stage_own(work, ${h}u, thread);
  workgroupBarrier();
#for b in BANDS
#for d in ROUND_MATRICES
  let line_at_${b}_${h}_$d = band_$b * OWN_STRIDE + part * ROUND_ITEMS + ${d}u * MATRIX_DEPTH / 8u;
  let line_${b}_${h}_$d = subgroupMatrixLoad<Left, row_major>(&staged, line_at_${b}_${h}_$d, OWN_STRIDE);
#end
#end
  workgroupBarrier();
#end
  stage_tile(0u, thread);
  workgroupBarrier();
  fetch_tile(work, work.begin + TILE, thread);

  var room = 0u;
  for (var tile = work.begin; tile < work.end; tile += TILE) {
#for k in TILE_MATRICES
#for b in BANDS
    var sums_${b}_$k = Sums();
#end
#end
#for h in ROUNDS
#for d in ROUND_MATRICES
#for k in TILE_MATRICES
    {
      let along = part * SLICE_ITEMS + ${h}u * ROUND_ITEMS + ${d}u * MATRIX_DEPTH / 8u;
      let other = subgroupMatrixLoad<Right, col_major>(&staged, room + ${k}u * MATRIX_COLUMNS * STRIDE + along, STRIDE);
#for b in BANDS
      sums_${b}_$k = subgroupMatrixMultiplyAccumulate(line_${b}_${h}_$d, other, sums_${b}_$k);
#end
    }
#end
#end
#end
#for k in TILE_MATRICES
#for b in BANDS
#if BY_KEYS
    let sums_at_${b}_$k = SUMS + (part * QUERIES + ${k}u * MATRIX_COLUMNS) * SUM_STRIDE + band_$b / 4u;
    subgroupMatrixStore<col_major>(&staged, sums_at_${b}_$k, sums_${b}_$k, SUM_STRIDE);
#else
    let sums_at_${b}_$k = SUMS + (part * QUERIES + band_$b) * SUM_STRIDE + ${k}u * MATRIX_COLUMNS / 4u;
    subgroupMatrixStore<row_major>(&staged, sums_at_${b}_$k, sums_${b}_$k, SUM_STRIDE);
#end
#end
#end
    workgroupBarrier();

    stage_tile(TILE * STRIDE - room, thread);
    if QUERIES * SHARERS == THREADS || thread < QUERIES * SHARERS {
      weigh(work, terms, seen, tile, corner);
    }
    workgroupBarrier();

    // Both matmuls hide the wait for these.
    if tile + TILE < work.end {
      fetch_tile(work, tile + 2u * TILE, thread);
#if BY_KEYS
      terms = terms_of(work, tile + TILE + corner.x);
#end
    }
    // A key's gradient weighs queries by slopes, and a value's weighs gradients by weights. A query's has all parts.
#for n in TILE_STEPS
#for b in BANDS
#if BY_KEYS
    let left_at_${b}_$n = SLOPES + (part / SLICES * QUERIES + ${n}u * MATRIX_DEPTH) * WEIGHT_STRIDE + band_$b / 8u;
    let left_${b}_$n = subgroupMatrixLoad<Left, col_major>(&staged, left_at_${b}_$n, WEIGHT_STRIDE);
#else
    let left_at_${b}_$n = SLOPES + band_$b * WEIGHT_STRIDE + ${n}u * MATRIX_DEPTH / 8u;
    let left_${b}_$n = subgroupMatrixLoad<Left, row_major>(&staged, left_at_${b}_$n, WEIGHT_STRIDE);
#end
#end
#for c in OUTPUT_MATRICES
    let right_at_${n}_$c = room + ${n}u * MATRIX_DEPTH * STRIDE + (part * OUTPUT_MATRICES + ${c}u) * MATRIX_COLUMNS / 8u;
    let right_${n}_$c = subgroupMatrixLoad<Right, row_major>(&staged, right_at_${n}_$c, STRIDE);
#for b in BANDS
    output_${b}_$c = subgroupMatrixMultiplyAccumulate(left_${b}_$n, right_${n}_$c, output_${b}_$c);
#end
#end
#end
    room = TILE * STRIDE - room;
  }

  workgroupBarrier();
#for c in OUTPUT_MATRICES
#for b in BANDS
  subgroupMatrixStore<row_major>(&staged, (part * OWN + band_$b) * OUTPUT_STRIDE, output_${b}_$c, OUTPUT_STRIDE);
#end
  store_gradients(work, thread, ${c}u);
#end
}
