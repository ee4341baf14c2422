// Linear attention, a step at a time. The rows of a head's state never mix, so a workgroup takes some of them, and
// keeps them in registers through all the steps.
//
// Defines:
//   HEADS, DEPTH, VALUE_DEPTH  the node's sizes
//   LANES, SHUFFLES            the threads of the team that shares a row, and that number's logarithm
//   WOVEN                      the teams whose lanes alternate. Neighbours that read one quad halve the cost of that.
//   UNROLL                     the steps in a turn of the loop, so that one's output overlaps with the next
//   QUADS                      the quads of a row that one thread holds
//   LOOPS                      whether those are too many to unroll, and so are an array; ROWS is then 1
//   ROWS, PASSES               a team takes ROWS rows at once, PASSES times; more than one only with OUTPUT_SUM
//   STAGED                     the steps whose inputs are in workgroup memory at once
//   ERASES, NORMALIZES         whether the node has an erasure, and a norm's epsilon
//   COLUMN_DECAYS              whether each column of the state has its own decay; `decay` is then 1
//   OUTPUT_SUM                 whether outputs need their head's sum; the workgroup then has a whole head and all steps
//   OUTPUT, FINAL_STATE        whether those stores exist
//   STATE_IN_QUADS             whether store_state takes a quad
// Hooks: query, key, value, decay, column_decay, erasure, norm_epsilon, initial_state, output_term, store_output,
// store_state

const TEAMS = THREADS / LANES;
// The rows that the workgroup takes.
const WIDTH = PASSES * ROWS * TEAMS;
const BLOCKS = (VALUE_DEPTH + WIDTH - 1u) / WIDTH;
// A staged query or key is padded with zeros to what a team holds. One more quad spreads the steps over the banks.
const PADDED = QUADS * LANES;
const STRIDE = PADDED + 1u;

// Each step's query, and then its key.
var<workgroup> vectors: array<vec4f, 2u * STAGED * STRIDE>;
// The factor by which each of those is scaled.
var<workgroup> factors: array<f32, 2u * STAGED>;
// Each step's decay and erasure.
var<workgroup> gates: array<vec2f, STAGED>;
#if COLUMN_DECAYS
var<workgroup> column_decays: array<vec4f, STAGED * STRIDE>;
#end
var<workgroup> values: array<f32, STAGED * WIDTH>;
var<workgroup> outputs: array<f32, STAGED * WIDTH>;
#if OUTPUT_SUM
var<workgroup> terms: array<f32, STAGED * WIDTH>;
#end

struct Work {
  batch: u32,
  head: u32,
  first_row: u32,
}

// Steps past the end read the last again.
fn step_number(work: Work, step: u32) -> u32 {
  return (work.batch * params.steps + min(step, params.steps - 1u)) * HEADS + work.head;
}

// Rows and quads past the end read the last again, and are not stored.
fn state_place(work: Work, row: u32, quad: u32) -> u32 {
  let number = (work.batch * HEADS + work.head) * VALUE_DEPTH + min(work.first_row + row, VALUE_DEPTH - 1u);
  return number * DEPTH + min(4u * quad, DEPTH - 4u);
}

// What a thread loads for the next steps. It asks for all of it before it waits for any.
const VECTOR_LOADS = (STAGED * PADDED + THREADS - 1u) / THREADS;
const VALUE_LOADS = (STAGED * WIDTH + THREADS - 1u) / THREADS;

// A step past the end neither decays the state nor writes to it.
fn stage(work: Work, first: u32, thread: u32) {
  var queries: array<vec4f, VECTOR_LOADS>;
  var keys: array<vec4f, VECTOR_LOADS>;
  var decays: array<vec4f, VECTOR_LOADS>;
  for (var l = 0u; l < VECTOR_LOADS; l++) {
    let slot = thread + l * THREADS;
    if STAGED * PADDED % THREADS != 0u && slot >= STAGED * PADDED {
      break;
    }
    let at = step_number(work, first + slot / PADDED) * DEPTH + min(slot % PADDED * 4u, DEPTH - 4u);
    queries[l] = query(at)[0];
    keys[l] = key(at)[0];
#if COLUMN_DECAYS
    decays[l] = select(vec4f(1.0), column_decay(at)[0], first + slot / PADDED < params.steps);
#end
  }
  // Counting down gives this work to other threads than the above, where there are enough.
  let from_last = THREADS - 1u - thread;
  var own_values: array<f32, VALUE_LOADS>;
  for (var l = 0u; l < VALUE_LOADS; l++) {
    let slot = from_last + l * THREADS;
    if STAGED * WIDTH % THREADS != 0u && slot >= STAGED * WIDTH {
      break;
    }
    let row = min(work.first_row + slot % WIDTH, VALUE_DEPTH - 1u);
    own_values[l] = value(step_number(work, first + slot / WIDTH) * VALUE_DEPTH + row);
  }
  let gated = (thread + 3u * THREADS / 4u) % THREADS;
  var gate = vec2f(1.0, 0.0);
  if gated < STAGED && first + gated < params.steps {
    let number = step_number(work, first + gated);
    gate = vec2f(decay(number), erasure(number));
  }
  workgroupBarrier();

  for (var l = 0u; l < VECTOR_LOADS; l++) {
    let s = (thread + l * THREADS) / PADDED;
    let quad = (thread + l * THREADS) % PADDED;
    if s < STAGED {
      vectors[2u * s * STRIDE + quad] = select(vec4f(), queries[l], 4u * quad < DEPTH);
      vectors[(2u * s + 1u) * STRIDE + quad] = select(vec4f(), keys[l], 4u * quad < DEPTH);
#if COLUMN_DECAYS
      column_decays[s * STRIDE + quad] = decays[l];
#end
    }
  }
  for (var l = 0u; l < VALUE_LOADS; l++) {
    let slot = from_last + l * THREADS;
    if slot < STAGED * WIDTH {
      values[slot] = select(0.0, own_values[l], first + slot / WIDTH < params.steps);
    }
  }
  if gated < STAGED {
    gates[gated] = gate;
  }
  workgroupBarrier();

  if thread < 2u * STAGED {
    var factor = select(1.0, bitcast<f32>(params.scale), thread % 2u == 0u);
#if NORMALIZES
    var squares = vec4f();
    for (var quad = thread * STRIDE; quad < thread * STRIDE + PADDED; quad++) {
      squares = fma(vectors[quad], vectors[quad], squares);
    }
    factor *= inverseSqrt(dot(squares, vec4f(1.0)) + norm_epsilon(0u));
#end
    factors[thread] = factor;
  }
  workgroupBarrier();
}

fn team_sum(parts: vec4f) -> f32 {
  var sum = (parts.x + parts.y) + (parts.z + parts.w);
#for step in SHUFFLES
  sum += subgroupShuffleXor(sum, WOVEN << ${step}u);
#end
  return sum;
}

#if LOOPS
// Takes one row through staged step `s`, and returns its output.
fn advance(state: ptr<function, array<vec4f, QUADS>>, s: u32, lane: u32, row_value: f32) -> f32 {
  let gate = gates[s];
  let key_factor = factors[2u * s + 1u];
  let queries = 2u * s * STRIDE + lane;
  let keys = queries + STRIDE;
#if COLUMN_DECAYS
  for (var q = 0u; q < QUADS; q++) {
    (*state)[q] *= column_decays[s * STRIDE + q * LANES + lane];
  }
#end
  var written = row_value;
#if ERASES
  var recalled = vec4f();
  for (var q = 0u; q < QUADS; q++) {
    recalled = fma((*state)[q], vectors[keys + q * LANES], recalled);
  }
  written -= gate.y * gate.x * key_factor * team_sum(recalled);
#end
  var read = vec4f();
  for (var q = 0u; q < QUADS; q++) {
    let quad = fma(vec4f(written * key_factor), vectors[keys + q * LANES], (*state)[q] * gate.x);
    (*state)[q] = quad;
    read = fma(quad, vectors[queries + q * LANES], read);
  }
  return team_sum(read) * factors[2u * s];
}
#end

#if OUTPUT
fn store_outputs(work: Work, first: u32, thread: u32) {
  workgroupBarrier();
#if OUTPUT_SUM
  for (var slot = thread; slot < STAGED * WIDTH; slot += THREADS) {
    let at = step_number(work, slot / WIDTH) * VALUE_DEPTH + min(slot % WIDTH, VALUE_DEPTH - 1u);
    terms[slot] = select(0.0, output_term(at, outputs[slot]), slot % WIDTH < VALUE_DEPTH);
  }
  workgroupBarrier();
#end
  for (var slot = thread; slot < STAGED * WIDTH; slot += THREADS) {
    let step = first + slot / WIDTH;
    let row = work.first_row + slot % WIDTH;
    var sums = vec4f();
#if OUTPUT_SUM
    let start = slot / WIDTH * WIDTH;
    for (var term = 0u; term < WIDTH; term += 4u) {
      sums += vec4f(terms[start + term], terms[start + term + 1u], terms[start + term + 2u], terms[start + term + 3u]);
    }
#end
    if step < params.steps && row < VALUE_DEPTH {
      store_output(step_number(work, step) * VALUE_DEPTH + row, outputs[slot], dot(sums, vec4f(1.0)));
    }
  }
}
#end

#if FINAL_STATE
fn store_quad(work: Work, row: u32, quad: u32, state: vec4f) {
  if work.first_row + row < VALUE_DEPTH && 4u * quad < DEPTH {
#if STATE_IN_QUADS
    store_state(state_place(work, row, quad), state);
#else
    for (var j = 0u; j < 4u; j++) {
      store_state(state_place(work, row, quad) + j, state[j]);
    }
#end
  }
}
#end

fn run(group: u32, thread: u32) {
  let work = Work(group / BLOCKS / HEADS, group / BLOCKS % HEADS, group % BLOCKS * WIDTH);
  let lane = thread / WOVEN % LANES;
  for (var turn = 0u; turn < PASSES; turn++) {
#for r in ROWS
    let row_$r = (turn * ROWS + ${r}u) * TEAMS + thread / (WOVEN * LANES) * WOVEN + thread % WOVEN;
#if LOOPS
    var state: array<vec4f, QUADS>;
    for (var q = 0u; q < QUADS; q++) {
      state[q] = initial_state(state_place(work, row_0, q * LANES + lane))[0];
    }
#else
#for q in QUADS
    var state_${r}_$q = initial_state(state_place(work, row_$r, ${q}u * LANES + lane))[0];
#end
#end
#end

    for (var first = 0u; first < params.steps; first += STAGED) {
      stage(work, first, thread);
      for (var some = 0u; some < min(STAGED, params.steps - first); some += UNROLL) {
#for u in UNROLL
        {
        let s = some + ${u}u;
#if LOOPS
        let output = advance(&state, s, lane, values[s * WIDTH + row_0]);
        if lane == 0u {
          outputs[s * WIDTH + row_0] = output;
        }
#else
        let gate = gates[s];
        let key_factor = factors[2u * s + 1u];
#for q in QUADS
        let query_$q = vectors[2u * s * STRIDE + ${q}u * LANES + lane];
        let key_$q = vectors[(2u * s + 1u) * STRIDE + ${q}u * LANES + lane];
#end
#for r in ROWS
#if COLUMN_DECAYS
#for q in QUADS
        state_${r}_$q *= column_decays[s * STRIDE + ${q}u * LANES + lane];
#end
#end
        var written_$r = values[s * WIDTH + row_$r];
#if ERASES
        var recalled_$r = vec4f();
#for q in QUADS
        recalled_$r = fma(state_${r}_$q, key_$q, recalled_$r);
#end
        written_$r -= gate.y * gate.x * key_factor * team_sum(recalled_$r);
#end
        var read_$r = vec4f();
#for q in QUADS
        state_${r}_$q = fma(vec4f(written_$r * key_factor), key_$q, state_${r}_$q * gate.x);
        read_$r = fma(state_${r}_$q, query_$q, read_$r);
#end
        let output_$r = team_sum(read_$r) * factors[2u * s];
        if lane == 0u {
          outputs[s * WIDTH + row_$r] = output_$r;
        }
#end
#end
        }
#end
      }
#if OUTPUT
      if turn == PASSES - 1u {
        store_outputs(work, first, thread);
      }
#end
    }

#if FINAL_STATE
#if LOOPS
    for (var q = 0u; q < QUADS; q++) {
      store_quad(work, row_0, q * LANES + lane, state[q]);
    }
#else
#for r in ROWS
#for q in QUADS
    store_quad(work, row_$r, ${q}u * LANES + lane, state_${r}_$q);
#end
#end
#end
#end
  }
}
