// Attention with a running softmax, as two tiled matmuls for each KEYS keys. A team of LANES threads takes ROWS_EACH
// rows. A thread takes a quad of their scores, and then COLUMNS_EACH quads of their outputs.
//
// Defines, beside those of attention_rows.wgsl:
//   ROWS_EACH, COLUMNS_EACH              a thread's rows, and its quads of outputs in each
//   STEP, VALUE_KEYS                     the depth of keys, and the number of values, that are staged at once
//   QUERY_LOADS, KEY_LOADS, VALUE_LOADS  a thread's loads for each of those stages
//   UNROLL                               the quads of depth in one turn of the inner loop
//   ONLY_SKIPPED                         whether it does only the work that the matrix kernel skipped
// Hooks: raw_ and decoded_ for each of query, key and value; skipped

const LANES = 16u;
const KEYS = 4u * LANES;
const TEAMS = THREADS / LANES;
const STEP_QUADS = STEP / 4u;
const VALUE_QUADS = COLUMNS_EACH * LANES;
const QUERIES_SIZE = STEP_QUADS * (ROWS + 1u);

// In turn: a step of the depth of the queries and keys, and VALUE_KEYS values.
var<workgroup> staged: array<vec4f, max(QUERIES_SIZE + STEP_QUADS * (KEYS + 9u), VALUE_KEYS * VALUE_QUADS)>;
var<workgroup> weights: array<vec4f, ROWS * (LANES + 1u)>;
// Each lane's part of a row's largest score, and in the end of its total weight.
var<workgroup> parts: array<f32, ROWS * (LANES + 1u)>;
// Each row's largest score so far, and the factor by which that fades the earlier weights.
var<workgroup> running: array<vec2f, ROWS>;

fn query_slot(r: u32, quad: u32) -> u32 {
  return quad * (ROWS + 1u) + r;
}

// Every fourth key lies side by side, and the padding spreads writes over the banks.
fn key_slot(number: u32, quad: u32) -> u32 {
  return QUERIES_SIZE + quad * (KEYS + 9u) + number % 4u * (LANES + 2u) + number / 4u;
}

// These load before they wait for the readers of the last step, so that all their loads are in flight together.
fn stage_queries_and_keys(work: Work, tile: u32, d: u32, thread: u32) {
  let quad = thread % STEP_QUADS;
  let line = thread / STEP_QUADS;
  const APART = THREADS / STEP_QUADS;
  // The last step is filled with zeros.
  let inside = DEPTH % STEP == 0u || d + 4u * quad < DEPTH;
  let column = select(0u, d + 4u * quad, inside);
#for l in QUERY_LOADS
  let query_$l = raw_query(row_number(work, (line + ${l}u * APART) % ROWS) * DEPTH + column);
#end
#for l in KEY_LOADS
  let key_$l = raw_key(key_place(work, tile + line + ${l}u * APART) + column);
#end
  workgroupBarrier();
#for l in QUERY_LOADS
  staged[query_slot((line + ${l}u * APART) % ROWS, quad)] = select(vec4f(), decoded_query(query_$l)[0], inside);
#end
#for l in KEY_LOADS
  staged[key_slot(line + ${l}u * APART, quad)] = select(vec4f(), decoded_key(key_$l)[0], inside);
#end
  workgroupBarrier();
}

fn stage_values(work: Work, first: u32, thread: u32) {
  let column = min(thread % VALUE_QUADS * 4u, VALUE_DEPTH - 4u);
#for l in VALUE_LOADS
  let value_$l = raw_value(value_place(work, first + (thread + ${l}u * THREADS) / VALUE_QUADS) + column);
#end
  workgroupBarrier();
#for l in VALUE_LOADS
  staged[thread + ${l}u * THREADS] = decoded_value(value_$l)[0];
#end
  workgroupBarrier();
}

fn update_running(thread: u32) {
  workgroupBarrier();
  if thread < ROWS {
    let before = running[thread].x;
    var largest = before;
    for (var lane = 0u; lane < LANES; lane++) {
      largest = max(largest, parts[thread * (LANES + 1u) + lane]);
    }
    running[thread] = vec2f(largest, exp(max(before - largest, -200.0)));
  }
  workgroupBarrier();
}

fn total_of(r: u32) -> f32 {
  var total = 0.0;
  for (var lane = 0u; lane < LANES; lane++) {
    total += parts[r * (LANES + 1u) + lane];
  }
  return total;
}

fn attend(group: u32, thread: u32) {
  if thread < ROWS {
    running[thread] = vec2f(LOWEST, 0.0);
  }
  let work = find_work(group, thread);
  // Each 2 x 2 neighbours share their rows and keys in pairs, which halves the cost of a read.
  let team = thread / (2u * LANES) * 2u + thread % 2u;
  let lane = thread / 2u % LANES;
#for r in ROWS_EACH
  let row_$r = team + ${r}u * TEAMS;
  var total_$r = 0.0;
#for c in COLUMNS_EACH
  var output_${r}_$c = vec4f();
#end
#end

  for (var tile = work.begin; tile < work.end; tile += KEYS) {
#for r in ROWS_EACH
    var scores_$r = vec4f();
#end
    for (var d = 0u; d < DEPTH; d += STEP) {
      stage_queries_and_keys(work, tile, d, thread);
      for (var start = 0u; start < STEP_QUADS; start += UNROLL) {
#for u in UNROLL
        {
#for j in FOUR
          let key_$j = staged[key_slot(${j}u, start + ${u}u) + lane];
#end
#for r in ROWS_EACH
          let query_$r = staged[query_slot(row_$r, start + ${u}u)];
#for j in FOUR
          scores_$r = fma(vec4f(query_$r[$j]), vec4f(key_0[$j], key_1[$j], key_2[$j], key_3[$j]), scores_$r);
#end
#end
        }
#end
      }
    }

#for r in ROWS_EACH
    scores_$r = scores_of(row_of(work, row_$r), tile + 4u * lane, scores_$r);
    parts[row_$r * (LANES + 1u) + lane] = largest_score(scores_$r);
#end
    update_running(thread);
#for r in ROWS_EACH
    let state_$r = running[row_$r];
    let weights_$r = weights_of(scores_$r, state_$r.x);
    weights[row_$r * (LANES + 1u) + lane] = weights_$r;
    total_$r = fma(total_$r, state_$r.y, dot(weights_$r, vec4f(1.0)));
#for c in COLUMNS_EACH
    output_${r}_$c *= state_$r.y;
#end
#end

    for (var first = 0u; first < KEYS; first += VALUE_KEYS) {
      stage_values(work, tile + first, thread);
      for (var quad = 0u; quad < VALUE_KEYS / 4u; quad++) {
#for r in ROWS_EACH
        let shares_$r = weights[row_$r * (LANES + 1u) + first / 4u + quad];
#end
#for j in FOUR
#for c in COLUMNS_EACH
        let value_${j}_$c = staged[(4u * quad + ${j}u) * VALUE_QUADS + ${c}u * LANES + lane];
#for r in ROWS_EACH
        output_${r}_$c = fma(vec4f(shares_$r[$j]), value_${j}_$c, output_${r}_$c);
#end
#end
#end
      }
    }
  }

#for r in ROWS_EACH
  parts[row_$r * (LANES + 1u) + lane] = total_$r;
#end
  workgroupBarrier();
#for r in ROWS_EACH
  total_$r = total_of(row_$r);
#for c in COLUMNS_EACH
  store_outputs(work, row_$r, 4u * (${c}u * LANES + lane), output_${r}_$c, total_$r, running[row_$r].x);
#end
#end
}

#if ONLY_SKIPPED
var<workgroup> any_skipped: atomic<u32>;

// The matrix kernel may have larger blocks of rows, which split their keys elsewhere. So all splits are done again.
fn was_skipped(group: u32) -> bool {
  let at = head_and_block(group);
  let first = (at.x * params.matrix_blocks + at.y * ROWS / params.matrix_rows) * params.splits;
  var flags = 0;
  for (var split = 0u; split < params.splits; split++) {
    flags |= skipped(first + split);
  }
  return flags != 0;
}

// Mostly nothing was skipped, and starting a workgroup for each block would be all the cost. So a few share them.
fn run(group: u32, thread: u32) {
  let count = params.heads * params.blocks * params.splits;
  if thread == 0u {
    atomicStore(&any_skipped, 0u);
  }
  workgroupBarrier();
  for (var each = group + thread * params.workgroups; each < count; each += THREADS * params.workgroups) {
    if was_skipped(each) {
      atomicStore(&any_skipped, 1u);
    }
  }
  if workgroupUniformLoad(&any_skipped) == 0u {
    return;
  }
  for (var each = group; each < count; each += params.workgroups) {
    if was_skipped(each) {
      attend(each, thread);
      workgroupBarrier();
    }
  }
}
#else
fn run(group: u32, thread: u32) {
  attend(group, thread);
}
#end
