// Attention on subgroup matrices, with f16 operands and f32 sums. Two subgroups take a band of SIZE rows, and every
// other matrix of its scores and outputs each. The rows of a matrix cannot be scaled one by one, so a first sweep over
// the keys finds each row's largest score, and a second weighs the values.
// Where CHECKED, a workgroup whose operands escape f16 stores nothing, and says so.
//
// Defines, beside those of attention_rows.wgsl and matrices.wgsl:
//   SWEEPS                                2
//   KEY_MATRICES, DEPTH_MATRICES          the matrices across a tile of keys, and along a key
//   OWN_KEY_MATRICES, OWN_VALUE_MATRICES  a subgroup's matrices of scores, and of outputs
//   KEY_LOADS, VALUE_LOADS                a thread's loads for a tile
//   CHECKED                               whether operands are tested against f16's range
// Hooks: raw_ and decoded_ for each of query, key and value; store_skipped

const SIZE = MATRIX_ROWS;
const KEYS = KEY_MATRICES * SIZE;
// The threads that share a row's scores.
const SHARERS = THREADS / ROWS;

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

// The largest magnitudes that the thread has staged: of queries, keys and values.
var<private> magnitudes: vec4f;

fn stage_packet(slot: u32, operand: u32, packet: array<vec4f, 2>) {
  staged[slot] = packed_halves(packet[0], packet[1]);
  magnitudes[operand] = max(magnitudes[operand], max(largest_of(packet[0]), largest_of(packet[1])));
}

// Threads past the last packet take that again.
fn packet_of(thread: u32, load: u32, depth: u32) -> vec2u {
  let number = min(thread + load * THREADS, KEYS * depth / 8u - 1u);
  return vec2u(number / (depth / 8u), number % (depth / 8u));
}

// Loads before it waits for the readers of the last tile, so that all its loads are in flight together.
fn stage_tile(work: Work, tile: u32, thread: u32, with_values: bool) {
#for l in KEY_LOADS
  let key_at_$l = packet_of(thread, ${l}u, DEPTH);
  let key_$l = raw_key(clamped_place(work, tile + key_at_$l.x, DEPTH) + 8u * key_at_$l.y);
#end
#for l in VALUE_LOADS
  let value_at_$l = packet_of(thread, ${l}u, VALUE_DEPTH);
  var value_$l = Raw_value();
  if with_values {
    value_$l = raw_value(clamped_place(work, tile + value_at_$l.x, VALUE_DEPTH) + 8u * value_at_$l.y);
  }
#end
  workgroupBarrier();
#for l in KEY_LOADS
  stage_packet(key_at_$l.x * KEY_STRIDE + key_at_$l.y, 1u, decoded_key(key_$l));
#end
#for l in VALUE_LOADS
  if with_values {
    stage_packet(VALUES + value_at_$l.x * VALUE_STRIDE + value_at_$l.y, 2u, decoded_value(value_$l));
  }
#end
  workgroupBarrier();
}

fn staged_sums(r: u32, column: u32) -> vec4f {
  return bitcast<vec4f>(staged[SUMS + r * SUM_STRIDE + column / 4u]);
}

// The largest and the sum of the values of the threads that share this one's row.
fn join_sharers(thread: u32, own: f32) -> vec2f {
  workgroupBarrier();
  staged[SUMS + thread] = vec4u(bitcast<u32>(own));
  workgroupBarrier();
  var joined = vec2f(LOWEST, 0.0);
  for (var sharer = 0u; sharer < SHARERS; sharer++) {
    let other = bitcast<f32>(staged[SUMS + sharer * ROWS + thread % ROWS].x);
    joined = vec2f(max(joined.x, other), joined.y + other);
  }
  return joined;
}

fn run(group: u32, thread: u32, subgroup: u32) {
  if thread == 0u {
    atomicStore(&escaped, 0u);
  }
  let work = find_work(group, thread);
  for (var item = thread; item < ROWS * DEPTH / 8u; item += THREADS) {
    let r = item / (DEPTH / 8u);
    stage_packet(item + r, 0u, decoded_query(raw_query(row_number(work, r) * DEPTH + item * 8u % DEPTH)));
  }
  workgroupBarrier();
  let band = subgroup / 2u * SIZE;
  let shift = subgroup % 2u * SIZE;
#for d in DEPTH_MATRICES
  let query_$d = subgroupMatrixLoad<Left, row_major>(&staged, band * KEY_STRIDE + ${d}u * SIZE / 8u, KEY_STRIDE);
#end

  let r = thread % ROWS;
  let first = thread / ROWS * (KEYS / SHARERS);
  var largest = LOWEST;
  var total = 0.0;
#for c in OWN_VALUE_MATRICES
  var output_$c = Sums();
#end
#for sweep in SWEEPS
  for (var tile = work.begin; tile < work.end; tile += KEYS) {
    stage_tile(work, tile, thread, $sweep == 1);
#for k in OWN_KEY_MATRICES
    let keys_$k = 2u * ${k}u * SIZE + shift;
    var sums_$k = Sums();
#for d in DEPTH_MATRICES
    let key_at_${k}_$d = keys_$k * KEY_STRIDE + ${d}u * SIZE / 8u;
    let key_${k}_$d = subgroupMatrixLoad<Right, col_major>(&staged, key_at_${k}_$d, KEY_STRIDE);
    sums_$k = subgroupMatrixMultiplyAccumulate(query_$d, key_${k}_$d, sums_$k);
#end
    subgroupMatrixStore<row_major>(&staged, SUMS + band * SUM_STRIDE + keys_$k / 4u, sums_$k, SUM_STRIDE);
#end
    workgroupBarrier();

    for (var eighth = 0u; eighth < KEYS / SHARERS / 8u; eighth++) {
      let column = first + 8u * eighth;
      let low = scores_of(work, r, tile + column, staged_sums(r, column));
      let high = scores_of(work, r, tile + column + 4u, staged_sums(r, column + 4u));
#if sweep
      let weights = array(weights_of(low, largest), weights_of(high, largest));
      total += dot(weights[0] + weights[1], vec4f(1.0));
      staged[WEIGHTS + r * WEIGHT_STRIDE + column / 8u] = packed_halves(weights[0], weights[1]);
#else
      largest = max(largest, largest_score(max(low, high)));
#end
    }
#if sweep
    workgroupBarrier();
#for k in KEY_MATRICES
    let weights_at_$k = WEIGHTS + band * WEIGHT_STRIDE + ${k}u * SIZE / 8u;
    let weights_$k = subgroupMatrixLoad<Left, row_major>(&staged, weights_at_$k, WEIGHT_STRIDE);
#for c in OWN_VALUE_MATRICES
    let value_at_${k}_$c = VALUES + ${k}u * SIZE * VALUE_STRIDE + (2u * ${c}u * SIZE + shift) / 8u;
    let value_${k}_$c = subgroupMatrixLoad<Right, row_major>(&staged, value_at_${k}_$c, VALUE_STRIDE);
    output_$c = subgroupMatrixMultiplyAccumulate(weights_$k, value_${k}_$c, output_$c);
#end
#end
#end
  }
#if sweep
#if CHECKED
  if escapes_f16(magnitudes) {
    atomicStore(&escaped, 1u);
  }
#end
  total = join_sharers(thread, total).y;
#else
  largest = join_sharers(thread, largest).x;
#end
#end

#if CHECKED
  let any_escaped = workgroupUniformLoad(&escaped);
  if thread == 0u {
    store_skipped(group, i32(any_escaped));
  }
  if any_escaped != 0u {
    return;
  }
#end
  // The outputs leave through the room of the sums, and a row's total and largest score through that of the weights.
  if thread < ROWS {
    staged[WEIGHTS + r] = bitcast<vec4u>(vec4f(total, largest, 0.0, 0.0));
  }
#for c in OWN_VALUE_MATRICES
  workgroupBarrier();
  subgroupMatrixStore<row_major>(&staged, SUMS + band * SUM_STRIDE + shift / 4u, output_$c, SUM_STRIDE);
  workgroupBarrier();
  for (var quad = thread; quad < ROWS * SIZE / 2u; quad += THREADS) {
    let at = vec2u(quad / (SIZE / 2u), quad * 4u % (2u * SIZE));
    let state = bitcast<vec4f>(staged[WEIGHTS + at.x]);
    store_outputs(work, at.x, 2u * ${c}u * SIZE + at.y, staged_sums(at.x, at.y), state.x, state.y);
  }
#end
}
