// Attention on subgroup matrices, with f16 operands and f32 sums. A subgroup takes BANDS matrices of rows. For their
// scores it takes one of SLICES slices of the depth and one of ACROSS parts of a tile's keys, and of their outputs, an
// equal part. Two phases alternate: subgroups multiply while the next keys are on their way, and then threads turn
// scores into weights.
//
// The rows of a matrix can be scaled one by one only through memory. So weights are relative to a *reference*, which
// follows a row's largest score only when that has passed it by HEADROOM.
// Where CHECKED, a workgroup whose operands escape f16 stores nothing, and says so.
//
// Defines, beside those of attention_rows.wgsl, attention_staging.wgsl and matrices.wgsl:
//   BANDS, ACROSS                        as above
//   KEY_MATRICES, KEY_STEPS              a subgroup's matrices of keys: as columns of scores, and as depth of outputs
//   VALUE_MATRICES                       those along its part of a value
//   VALUE_TILES                          the pieces of that part that are as long as its part of the keys
//   QUERY_LOADS, KEY_LOADS, VALUE_LOADS  a thread's loads for a round, and for a tile
//   SHUFFLES, EIGHTHS                    the logarithm of the threads that share a row, and each one's scores over 8
//   STAGES_FIRST                         whether keys and values are staged before a tile is weighed, or after
//   PLAIN                                whether a score is the scaled product, with no mask or formula
//   HALVES                               whether keys and values are loaded as f16
//   CHECKED                              whether operands are tested against f16's range
// Hooks: raw_ and decoded_ for each of query, key and value; store_skipped

const OWN_KEYS = KEY_MATRICES * MATRIX_COLUMNS;
const KEYS = ACROSS * OWN_KEYS;
const OWN_COLUMNS = VALUE_MATRICES * MATRIX_COLUMNS;
const SHARERS = 1u << SHUFFLES;
const DOWN = ROWS / (BANDS * MATRIX_ROWS);
// A weight stays far below f16's largest value.
const HEADROOM = 8.0;

// An item holds eight halves or four sums, and each row has one of padding.
const KEY_ITEMS = SLICES * SLICE_ITEMS;
const VALUE_ITEMS = SLICES * ACROSS * OWN_COLUMNS / 8u;
const QUERY_STRIDE = SLICES * ROUND_ITEMS + 1u;
const KEY_STRIDE = KEY_ITEMS + 1u;
const VALUE_STRIDE = VALUE_ITEMS + 1u;
const SUM_STRIDE = KEYS / 4u + 1u;
const WEIGHT_STRIDE = KEYS / 8u + 1u;
const VALUES = KEYS * KEY_STRIDE;
const SUMS = VALUES + KEYS * VALUE_STRIDE;
const WEIGHTS = SUMS + SLICES * ROWS * SUM_STRIDE;

// First the queries. Then keys, values, each slice's sums, and weights.
var<workgroup> staged: array<vec4u, max(ROWS * QUERY_STRIDE, WEIGHTS + ROWS * WEIGHT_STRIDE)>;
var<workgroup> escaped: atomic<u32>;
// The latest tile at which a reference moved.
var<workgroup> moved_at: atomic<u32>;

// The largest magnitudes that the thread has staged: of queries, keys and values.
var<private> magnitudes: vec4f;
var<private> keys: array<Raw_key, KEY_LOADS>;
var<private> values: array<Raw_value, VALUE_LOADS>;

fn as_halves(operand: u32, packet: array<vec4f, 2>) -> vec4u {
#if CHECKED
  magnitudes[operand] = max(magnitudes[operand], max(largest_of(packet[0]), largest_of(packet[1])));
#end
  return packed_halves(packet[0], packet[1]);
}

fn stage_queries(work: Work, round: u32, thread: u32) {
#for l in QUERY_LOADS
  let at_$l = packet_of(thread, ${l}u, ROWS, SLICES * ROUND_ITEMS);
  let item_$l = item_in_row(round, at_$l.y);
  let raw_$l = raw_query(row_number(work, at_$l.x) * DEPTH + column_of(item_$l, DEPTH));
#end
#for l in QUERY_LOADS
  staged[at_$l.x * QUERY_STRIDE + at_$l.y] = select(vec4u(), as_halves(0u, decoded_query(raw_$l)), item_$l < DEPTH / 8u);
#end
}

fn fetch_keys(work: Work, tile: u32, thread: u32) {
#for l in KEY_LOADS
  let at_$l = packet_of(thread, ${l}u, KEYS, KEY_ITEMS);
  keys[$l] = raw_key(key_place(work, tile + at_$l.x) + column_of(at_$l.y, DEPTH));
#end
}

// What is staged when `tile` is weighed: its values, and the next tile's keys. The branch keeps NVIDIA's compiler from
// moving the loads past the matmuls that hide their wait.
fn fetch(work: Work, tile: u32, thread: u32) {
  if tile < work.end {
    fetch_keys(work, tile + KEYS, thread);
#for l in VALUE_LOADS
    let at_$l = packet_of(thread, ${l}u, KEYS, VALUE_ITEMS);
    values[$l] = raw_value(value_place(work, tile + at_$l.x) + column_of(at_$l.y, VALUE_DEPTH));
#end
  }
}

fn stage_keys(thread: u32) {
#for l in KEY_LOADS
  let at_$l = packet_of(thread, ${l}u, KEYS, KEY_ITEMS);
#if HALVES
  staged[at_$l.x * KEY_STRIDE + at_$l.y] = keys[$l];
#else
  staged[at_$l.x * KEY_STRIDE + at_$l.y] = as_halves(1u, decoded_key(keys[$l]));
#end
#end
}

fn stage_values(thread: u32) {
#for l in VALUE_LOADS
  let at_$l = packet_of(thread, ${l}u, KEYS, VALUE_ITEMS);
#if HALVES
  staged[VALUES + at_$l.x * VALUE_STRIDE + at_$l.y] = values[$l];
#else
  staged[VALUES + at_$l.x * VALUE_STRIDE + at_$l.y] = as_halves(2u, decoded_value(values[$l]));
#end
#end
}

// Whole subgroups may have no part of a row.
fn has_sums(thread: u32) -> bool {
  return ROWS * SHARERS == THREADS || thread < ROWS * SHARERS;
}

// Where a quad of a thread's part of its row's sums lies.
fn own_sums(thread: u32, slice: u32, quad: u32) -> u32 {
  return SUMS + (slice * ROWS + thread / SHARERS) * SUM_STRIDE + thread % SHARERS * 2u * EIGHTHS + quad;
}

fn own_products(thread: u32, quad: u32) -> vec4f {
  var products = bitcast<vec4f>(staged[own_sums(thread, 0u, quad)]);
#for s in SLICES
  if $s > 0 {
    products += bitcast<vec4f>(staged[own_sums(thread, ${s}u, quad)]);
  }
#end
  return products;
}

struct Softmax {
  reference: f32,
  // Of the thread's own weights.
  total: f32,
  // What the earlier outputs must be scaled by, since the latest tile.
  fade: f32,
}

@diagnostic(off, subgroup_uniformity)
fn weigh(work: Work, row: Row, tile: u32, thread: u32, before: Softmax) -> Softmax {
  let column = thread % SHARERS * 8u * EIGHTHS;
  let first = tile + column;
#for e in EIGHTHS
  var low_$e = own_products(thread, 2u * ${e}u);
  var high_$e = own_products(thread, 2u * ${e}u + 1u);
#end
  if first >= row.begin && first + 8u * EIGHTHS <= row.end {
#for e in EIGHTHS
#if PLAIN
    low_$e *= bitcast<f32>(params.scale);
    high_$e *= bitcast<f32>(params.scale);
#else
    low_$e = inner_scores_of(row, first + 8u * ${e}u, low_$e);
    high_$e = inner_scores_of(row, first + 8u * ${e}u + 4u, high_$e);
#end
#end
  } else {
#for e in EIGHTHS
    low_$e = scores_of(row, first + 8u * ${e}u, low_$e);
    high_$e = scores_of(row, first + 8u * ${e}u + 4u, high_$e);
#end
  }
  var largest = LOWEST;
#for e in EIGHTHS
  largest = max(largest, largest_score(max(low_$e, high_$e)));
#end
#for step in SHUFFLES
  largest = max(largest, subgroupShuffleXor(largest, 1u << ${step}u));
#end

  var after = Softmax(before.reference, before.total, 1.0);
  if largest > before.reference + HEADROOM {
    let fade = exp(max(before.reference - largest, -200.0));
    after = Softmax(largest, before.total * fade, fade);
    atomicStore(&moved_at, tile);
  }
  var totals = vec4f(after.total, 0.0, 0.0, 0.0);
#for e in EIGHTHS
  let weights_$e = array(exp(low_$e - after.reference), exp(high_$e - after.reference));
  totals += weights_$e[0] + weights_$e[1];
  staged[WEIGHTS + thread / SHARERS * WEIGHT_STRIDE + column / 8u + ${e}u] = packed_halves(weights_$e[0], weights_$e[1]);
#end
  after.total = totals.x + totals.y + (totals.z + totals.w);
  return after;
}

fn fade_own_sums(thread: u32, fade: f32) {
  workgroupBarrier();
  for (var number = 0u; number < SLICES * 2u * EIGHTHS && has_sums(thread); number++) {
    let item = own_sums(thread, number % SLICES, number / SLICES);
    staged[item] = bitcast<vec4u>(fade * bitcast<vec4f>(staged[item]));
  }
  workgroupBarrier();
}

// Neighbours take neighbouring quads, so that their stores join.
fn store_sums(work: Work, thread: u32, first_column: u32) {
  const QUADS = KEYS / 4u;
  workgroupBarrier();
  for (var number = thread; number < SLICES * ROWS * QUADS; number += THREADS) {
    let line = number / QUADS;
    let part = 4u * (line / ROWS * QUADS + number % QUADS) / OWN_KEYS;
    let column = first_column + 4u * number % OWN_KEYS;
    let sums = bitcast<vec4f>(staged[SUMS + line * SUM_STRIDE + number % QUADS]);
    let softmax = bitcast<vec4f>(staged[WEIGHTS + line % ROWS]);
    if column < OWN_COLUMNS {
      store_outputs(work, line % ROWS, part * OWN_COLUMNS + column, sums, softmax.x, softmax.y);
    }
  }
  workgroupBarrier();
}

fn run(group: u32, thread: u32, subgroup: u32) {
  if thread == 0u {
    atomicStore(&escaped, 0u);
    atomicStore(&moved_at, 0xffffffffu);
  }
  let work = find_work(group, thread);
  let row = row_of(work, thread / SHARERS % ROWS);
  if work.begin < work.end {
    fetch_keys(work, work.begin, thread);
  }
  let band = subgroup % DOWN * BANDS * MATRIX_ROWS;
  let part = subgroup / DOWN % (SLICES * ACROSS);
  let slice = part / ACROSS;
  let keys_at = part % ACROSS * OWN_KEYS * KEY_STRIDE + slice * SLICE_ITEMS;
  let values_at = VALUES + part * OWN_COLUMNS / 8u;
#for b in BANDS
  let band_$b = band + ${b}u * MATRIX_ROWS;
  let sums_at_$b = SUMS + (slice * ROWS + band_$b) * SUM_STRIDE + part % ACROSS * OWN_KEYS / 4u;
#for t in VALUE_TILES
#for k in KEY_MATRICES
  var output_${b}_${t}_$k = Sums();
#end
#end
#end
#for h in ROUNDS
  stage_queries(work, ${h}u, thread);
  workgroupBarrier();
#for b in BANDS
#for d in ROUND_MATRICES
  let query_at_${b}_${h}_$d = band_$b * QUERY_STRIDE + slice * ROUND_ITEMS + ${d}u * MATRIX_DEPTH / 8u;
  let query_${b}_${h}_$d = subgroupMatrixLoad<Left, row_major>(&staged, query_at_${b}_${h}_$d, QUERY_STRIDE);
#end
#end
  workgroupBarrier();
#end
  stage_keys(thread);
  workgroupBarrier();
  fetch(work, work.begin, thread);

  var softmax = Softmax(LOWEST, 0.0, 1.0);
  for (var tile = work.begin; tile < work.end; tile += KEYS) {
#for k in KEY_MATRICES
#for b in BANDS
    var sums_${b}_$k = Sums();
#end
#end
#for h in ROUNDS
#for d in ROUND_MATRICES
#for k in KEY_MATRICES
    {
      let at = keys_at + ${k}u * MATRIX_COLUMNS * KEY_STRIDE + ${h}u * ROUND_ITEMS + ${d}u * MATRIX_DEPTH / 8u;
      let key = subgroupMatrixLoad<Right, col_major>(&staged, at, KEY_STRIDE);
#for b in BANDS
      sums_${b}_$k = subgroupMatrixMultiplyAccumulate(query_${b}_${h}_$d, key, sums_${b}_$k);
#end
    }
#end
#end
#end
#for k in KEY_MATRICES
#for b in BANDS
    subgroupMatrixStore<row_major>(&staged, sums_at_$b + ${k}u * MATRIX_COLUMNS / 4u, sums_${b}_$k, SUM_STRIDE);
#end
#end
    workgroupBarrier();

#if STAGES_FIRST
    stage_keys(thread);
    stage_values(thread);
#end
    if has_sums(thread) {
      softmax = weigh(work, row, tile, thread, softmax);
    }
#if STAGES_FIRST
#else
    stage_keys(thread);
    stage_values(thread);
#end
    if workgroupUniformLoad(&moved_at) == tile && tile > work.begin {
#for t in VALUE_TILES
#for k in KEY_MATRICES
#for b in BANDS
      subgroupMatrixStore<row_major>(&staged, sums_at_$b + ${k}u * MATRIX_COLUMNS / 4u, output_${b}_${t}_$k, SUM_STRIDE);
#end
#end
      fade_own_sums(thread, softmax.fade);
#for k in KEY_MATRICES
      if $t * KEY_MATRICES + $k < VALUE_MATRICES {
#for b in BANDS
        output_${b}_${t}_$k = subgroupMatrixLoad<Sums, row_major>(&staged, sums_at_$b + ${k}u * MATRIX_COLUMNS / 4u, SUM_STRIDE);
#end
      }
#end
      workgroupBarrier();
#end
    }

    fetch(work, tile + KEYS, thread);
#for n in KEY_STEPS
#for b in BANDS
    let weights_at_${b}_$n = WEIGHTS + band_$b * WEIGHT_STRIDE + ${n}u * MATRIX_DEPTH / 8u;
    let weights_${b}_$n = subgroupMatrixLoad<Left, row_major>(&staged, weights_at_${b}_$n, WEIGHT_STRIDE);
#end
#for t in VALUE_TILES
#for k in KEY_MATRICES
    if $t * KEY_MATRICES + $k < VALUE_MATRICES {
      let at = values_at + ${n}u * MATRIX_DEPTH * VALUE_STRIDE + (${t}u * OWN_KEYS + ${k}u * MATRIX_COLUMNS) / 8u;
      let value = subgroupMatrixLoad<Right, row_major>(&staged, at, VALUE_STRIDE);
#for b in BANDS
      output_${b}_${t}_$k = subgroupMatrixMultiplyAccumulate(weights_${b}_$n, value, output_${b}_${t}_$k);
#end
    }
#end
#end
#end
  }

#if CHECKED
  if escapes_f16(magnitudes) {
    atomicStore(&escaped, 1u);
  }
#end
  let any_escaped = workgroupUniformLoad(&escaped);
#if CHECKED
  if thread == 0u {
    store_skipped((work.head * params.blocks + work.block) * params.splits + work.split, i32(any_escaped));
  }
#end
  if any_escaped != 0u {
    return;
  }
  var total = softmax.total;
#for step in SHUFFLES
  total += subgroupShuffleXor(total, 1u << ${step}u);
#end
  // The totals leave through the room of the weights, and the outputs through that of the sums.
  if thread % SHARERS == 0u && has_sums(thread) {
    staged[WEIGHTS + thread / SHARERS] = bitcast<vec4u>(vec4f(total, softmax.reference, 0.0, 0.0));
  }
#for t in VALUE_TILES
#for k in KEY_MATRICES
#for b in BANDS
  subgroupMatrixStore<row_major>(&staged, sums_at_$b + ${k}u * MATRIX_COLUMNS / 4u, output_${b}_${t}_$k, SUM_STRIDE);
#end
#end
  store_sums(work, thread, ${t}u * OWN_KEYS);
#end
}
