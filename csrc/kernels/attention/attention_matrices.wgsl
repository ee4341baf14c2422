// Attention on subgroup matrices, with f16 operands and f32 sums. A subgroup takes a band of SIZE rows. Two phases
// alternate: subgroups multiply while the next keys are on their way, and then threads turn scores into weights.
//
// The rows of a matrix can be scaled one by one only through memory. So weights are relative to a *reference*, which
// follows a row's largest score only when that has passed it by HEADROOM.
// Where CHECKED, a workgroup whose operands escape f16 stores nothing, and says so.
//
// Defines, beside those of attention_rows.wgsl and matrices.wgsl:
//   KEY_MATRICES                    the matrices across a tile of keys
//   DEPTH_MATRICES                  those along a key
//   VALUE_TILES                     the pieces of a value that are as long as a tile of keys
//   KEY_LOADS, VALUE_LOADS          a thread's loads for a tile
//   SHUFFLES, EIGHTHS               the logarithm of the threads that share a row, and each one's scores over 8
//   PLAIN                           whether a score is the scaled product, with no mask or formula
//   CHECKED                         whether operands are tested against f16's range; otherwise they are f16 already
// Hooks: raw_ and decoded_ for each of query, key and value; store_skipped

const SIZE = MATRIX_ROWS;
const KEYS = KEY_MATRICES * SIZE;
const SHARERS = THREADS / ROWS;
// A weight stays far below f16's largest value.
const HEADROOM = 8.0;

// An item holds eight halves or four sums, and each row has one of padding.
const KEY_STRIDE = DEPTH / 8u + 1u;
const VALUE_STRIDE = VALUE_DEPTH / 8u + 1u;
const SUM_STRIDE = KEYS / 4u + 1u;
const WEIGHT_STRIDE = KEYS / 8u + 1u;
const VALUES = KEYS * KEY_STRIDE;
const SUMS = VALUES + KEYS * VALUE_STRIDE;
const WEIGHTS = SUMS + ROWS * SUM_STRIDE;

// First the queries. Then keys, values, sums and weights.
var<workgroup> staged: array<vec4u, max(ROWS * KEY_STRIDE, WEIGHTS + ROWS * WEIGHT_STRIDE)>;
var<workgroup> escaped: atomic<u32>;
// The latest tile at which a reference moved.
var<workgroup> moved_at: atomic<u32>;

// The largest magnitudes that the thread has staged: of queries, keys and values.
var<private> magnitudes: vec4f;
var<private> keys: array<Raw_key, KEY_LOADS>;
var<private> values: array<Raw_value, VALUE_LOADS>;

fn stage_packet(slot: u32, operand: u32, packet: array<vec4f, 2>) {
  staged[slot] = packed_halves(packet[0], packet[1]);
#if CHECKED
  magnitudes[operand] = max(magnitudes[operand], max(largest_of(packet[0]), largest_of(packet[1])));
#end
}

// Threads past the last packet take that again.
fn packet_of(thread: u32, load: u32, depth: u32) -> vec2u {
  let number = min(thread % THREADS + load * THREADS, KEYS * depth / 8u - 1u);
  return vec2u(number / (depth / 8u), number % (depth / 8u));
}

fn fetch_keys(work: Work, tile: u32, thread: u32) {
#for l in KEY_LOADS
  let at_$l = packet_of(thread, ${l}u, DEPTH);
  keys[$l] = raw_key(clamped_place(work, tile + at_$l.x, DEPTH) + 8u * at_$l.y);
#end
}

fn fetch_values(work: Work, tile: u32, thread: u32) {
#for l in VALUE_LOADS
  let at_$l = packet_of(thread, ${l}u, VALUE_DEPTH);
  values[$l] = raw_value(clamped_place(work, tile + at_$l.x, VALUE_DEPTH) + 8u * at_$l.y);
#end
}

fn stage_keys(thread: u32) {
#for l in KEY_LOADS
  let at_$l = packet_of(thread, ${l}u, DEPTH);
  stage_packet(at_$l.x * KEY_STRIDE + at_$l.y, 1u, decoded_key(keys[$l]));
#end
}

fn stage_values(thread: u32) {
#for l in VALUE_LOADS
  let at_$l = packet_of(thread, ${l}u, VALUE_DEPTH);
  stage_packet(VALUES + at_$l.x * VALUE_STRIDE + at_$l.y, 2u, decoded_value(values[$l]));
#end
}

// Where a thread's part of its row's sums starts.
fn own_sums(thread: u32) -> u32 {
  return SUMS + thread / SHARERS * SUM_STRIDE + thread % SHARERS * 2u * EIGHTHS;
}

struct Softmax {
  reference: f32,
  // Of the thread's own weights.
  total: f32,
  // What the earlier outputs must be scaled by, since the latest tile.
  fade: f32,
}

fn weigh(work: Work, tile: u32, thread: u32, before: Softmax) -> Softmax {
  let r = thread / SHARERS;
  let column = thread % SHARERS * 8u * EIGHTHS;
  let first = tile + column;
#for e in EIGHTHS
  var low_$e = bitcast<vec4f>(staged[own_sums(thread) + 2u * ${e}u]);
  var high_$e = bitcast<vec4f>(staged[own_sums(thread) + 2u * ${e}u + 1u]);
#end
  if PLAIN == 1u && first >= bounds[r].x && first + 8u * EIGHTHS <= min(bounds[r].y, work.end) {
#for e in EIGHTHS
    low_$e *= bitcast<f32>(params.scale);
    high_$e *= bitcast<f32>(params.scale);
#end
  } else {
#for e in EIGHTHS
    low_$e = scores_of(work, r, first + 8u * ${e}u, low_$e);
    high_$e = scores_of(work, r, first + 8u * ${e}u + 4u, high_$e);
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
#for e in EIGHTHS
  let weights_$e = array(weights_of(low_$e, after.reference), weights_of(high_$e, after.reference));
  after.total += dot(weights_$e[0] + weights_$e[1], vec4f(1.0));
  staged[WEIGHTS + r * WEIGHT_STRIDE + column / 8u + ${e}u] = packed_halves(weights_$e[0], weights_$e[1]);
#end
  return after;
}

fn fade_own_sums(thread: u32, fade: f32) {
  workgroupBarrier();
  for (var item = own_sums(thread); item < own_sums(thread) + 2u * EIGHTHS; item++) {
    staged[item] = bitcast<vec4u>(fade * bitcast<vec4f>(staged[item]));
  }
  workgroupBarrier();
}

fn store_own_sums(work: Work, thread: u32, first_column: u32, total: f32, reference: f32) {
  workgroupBarrier();
  for (var quad = 0u; quad < 2u * EIGHTHS; quad++) {
    let column = first_column + thread % SHARERS * 8u * EIGHTHS + 4u * quad;
    store_outputs(work, thread / SHARERS, column, bitcast<vec4f>(staged[own_sums(thread) + quad]), total, reference);
  }
  workgroupBarrier();
}

fn run(group: u32, thread: u32, subgroup: u32) {
  if thread == 0u {
    atomicStore(&escaped, 0u);
    atomicStore(&moved_at, 0xffffffffu);
  }
  let work = find_work(group, thread);
  for (var item = thread; item < ROWS * DEPTH / 8u; item += THREADS) {
    let r = item / (DEPTH / 8u);
    stage_packet(item + r, 0u, decoded_query(raw_query(row_number(work, r) * DEPTH + item * 8u % DEPTH)));
  }
  workgroupBarrier();
  let band = subgroup * SIZE;
  let sums_at = SUMS + band * SUM_STRIDE;
#for d in DEPTH_MATRICES
  let query_$d = subgroupMatrixLoad<Left, row_major>(&staged, band * KEY_STRIDE + ${d}u * SIZE / 8u, KEY_STRIDE);
#end
  workgroupBarrier();
  if work.begin < work.end {
    fetch_keys(work, work.begin, thread);
    stage_keys(thread);
  }
  workgroupBarrier();

  var softmax = Softmax(LOWEST, 0.0, 1.0);
#for t in VALUE_TILES
#for k in KEY_MATRICES
  var output_${t}_$k = Sums();
#end
#end
  for (var tile = work.begin; tile < work.end; tile += KEYS) {
    fetch_keys(work, tile + KEYS, thread);
    fetch_values(work, tile, thread);
#for k in KEY_MATRICES
    var sums_$k = Sums();
#end
#for d in DEPTH_MATRICES
#for k in KEY_MATRICES
    let key_at_${k}_$d = ${k}u * SIZE * KEY_STRIDE + ${d}u * SIZE / 8u;
    let key_${k}_$d = subgroupMatrixLoad<Right, col_major>(&staged, key_at_${k}_$d, KEY_STRIDE);
    sums_$k = subgroupMatrixMultiplyAccumulate(query_$d, key_${k}_$d, sums_$k);
#end
#end
#for k in KEY_MATRICES
    subgroupMatrixStore<row_major>(&staged, sums_at + ${k}u * SIZE / 4u, sums_$k, SUM_STRIDE);
#end
    workgroupBarrier();

    softmax = weigh(work, tile, thread, softmax);
    stage_keys(thread);
    stage_values(thread);
    if workgroupUniformLoad(&moved_at) == tile && tile > work.begin {
#for t in VALUE_TILES
#for k in KEY_MATRICES
      subgroupMatrixStore<row_major>(&staged, sums_at + ${k}u * SIZE / 4u, output_${t}_$k, SUM_STRIDE);
#end
      fade_own_sums(thread, softmax.fade);
#for k in KEY_MATRICES
      output_${t}_$k = subgroupMatrixLoad<Sums, row_major>(&staged, sums_at + ${k}u * SIZE / 4u, SUM_STRIDE);
#end
      workgroupBarrier();
#end
    }

#for n in KEY_MATRICES
    let weights_at_$n = WEIGHTS + band * WEIGHT_STRIDE + ${n}u * SIZE / 8u;
    let weights_$n = subgroupMatrixLoad<Left, row_major>(&staged, weights_at_$n, WEIGHT_STRIDE);
#for t in VALUE_TILES
#for k in KEY_MATRICES
    let value_at_${n}_${t}_$k = VALUES + ${n}u * SIZE * VALUE_STRIDE + (${t}u * KEYS + ${k}u * SIZE) / 8u;
    let value_${n}_${t}_$k = subgroupMatrixLoad<Right, row_major>(&staged, value_at_${n}_${t}_$k, VALUE_STRIDE);
    output_${t}_$k = subgroupMatrixMultiplyAccumulate(weights_$n, value_${n}_${t}_$k, output_${t}_$k);
#end
#end
#end
  }

#if CHECKED
  if escapes_f16(magnitudes) {
    atomicStore(&escaped, 1u);
  }
  let any_escaped = workgroupUniformLoad(&escaped);
  if thread == 0u {
    store_skipped(group, i32(any_escaped));
  }
  if any_escaped != 0u {
    return;
  }
#end
  var total = softmax.total;
#for step in SHUFFLES
  total += subgroupShuffleXor(total, 1u << ${step}u);
#end
  // The outputs leave through the room of the sums.
#for t in VALUE_TILES
#for k in KEY_MATRICES
  subgroupMatrixStore<row_major>(&staged, sums_at + ${k}u * SIZE / 4u, output_${t}_$k, SUM_STRIDE);
#end
  store_own_sums(work, thread, ${t}u * KEYS, total, softmax.reference);
#end
}
