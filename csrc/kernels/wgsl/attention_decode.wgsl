// Attention for one query a head, which is bound by latency: short code, and no sharing between keys. A workgroup takes
// ROWS queries that share a head of keys, and one split of the keys. A team of LANES threads shares the depth of a key,
// and keeps a running softmax of its own; the teams are joined at the end.
//
// Defines:
//   GROUP, DEPTH                   the node's sizes
//   ROWS, LANES                    the queries of a workgroup, and the threads of a team
//   SHUFFLES, SPANS_SUBGROUPS      the shuffles that add up a subgroup's part of a team, and whether a team has several
//   PACKET, QUADS, PIECES          one load, in elements and in quads, and a thread's loads for one key
//   UNROLL, FENCE                  the keys that a team loads at once, and whether a barrier keeps those loads together
//   APPEND                         whether it also writes the step's key and value to the cache
//   QUERY_SUM, KEY_SUM, HEAD_SUMS  whether the query, the new key, or either needs a sum over its head, for a norm
// Hooks: query, first_key, end_key, mask, score, and raw_ and decoded_ for key and value. For a norm, query_sum_term and
//   key_sum_term. To append, new_, append_ and appended_..._offset for key and value.

const LOWEST = -0x1.fffffep127f;
const TEAMS = THREADS / LANES;
const BLOCKS = (GROUP + ROWS - 1u) / ROWS;
const KEY_ROW = ROWS;
const VALUE_ROW = ROWS + 1u;
const STAGED = (ROWS + 2u * APPEND) * DEPTH;

alias Packet = array<vec4f, QUADS>;

// The queries, then the key and the value to append.
var<workgroup> staged: array<f32, STAGED>;
// First the terms of each head's sum, then those of scores, and last the teams' outputs.
var<workgroup> pooled: array<f32, max(TEAMS * DEPTH, STAGED)>;
var<workgroup> maxima: array<f32, TEAMS>;
var<workgroup> totals: array<f32, TEAMS>;

fn row_number(head: u32, block: u32, r: u32) -> u32 {
  return head * GROUP + min(block * ROWS + r, GROUP - 1u);
}

fn staged_packet(at: u32) -> Packet {
  return Packet(
#for q in QUADS
    vec4f(staged[at + 4u * ${q}u], staged[at + 4u * ${q}u + 1u],
          staged[at + 4u * ${q}u + 2u], staged[at + 4u * ${q}u + 3u]),
#end
  );
}

fn stage(head: u32, block: u32, thread: u32) {
#if HEAD_SUMS
  for (var slot = thread; slot < STAGED; slot += THREADS) {
#if QUERY_SUM
    if slot < ROWS * DEPTH {
      pooled[slot] = query_sum_term(row_number(head, block, slot / DEPTH) * DEPTH + slot % DEPTH);
    }
#end
#if KEY_SUM
    if slot / DEPTH == KEY_ROW {
      pooled[slot] = key_sum_term(head * DEPTH + slot % DEPTH);
    }
#end
  }
  workgroupBarrier();
#end
  for (var slot = thread; slot < STAGED; slot += THREADS) {
    let r = slot / DEPTH;
    let d = slot % DEPTH;
    var sums = vec4f();
#if HEAD_SUMS
    for (var at = r * DEPTH; at < (r + 1u) * params.depth && r != VALUE_ROW; at += 4u) {
      sums += vec4f(pooled[at], pooled[at + 1u], pooled[at + 2u], pooled[at + 3u]);
    }
#end
    let head_sum = (sums.x + sums.y) + (sums.z + sums.w);
    if r < ROWS {
      staged[slot] = query(row_number(head, block, r) * DEPTH + d, head_sum);
#if APPEND
    } else if r == KEY_ROW {
      staged[slot] = new_key(head * DEPTH + d, head_sum);
    } else {
      staged[slot] = new_value(head * DEPTH + d);
#end
    }
  }
  workgroupBarrier();
}

fn team_sum(thread: u32, part: f32) -> f32 {
  var sum = part;
#for step in SHUFFLES
  sum += subgroupShuffleXor(sum, 1u << ${step}u);
#end
#if SPANS_SUBGROUPS
  workgroupBarrier();
  pooled[thread] = sum;
  workgroupBarrier();
  sum = 0.0;
  for (var lane = 0u; lane < LANES; lane += 1u << SHUFFLES) {
    sum += pooled[thread / LANES * LANES + lane];
  }
#end
  return sum;
}

fn run(group: u32, thread: u32) {
  let block = group % BLOCKS;
#if SPLIT
  let split = group / BLOCKS % params.splits;
  let head = group / BLOCKS / params.splits;
#else
  let split = 0u;
  let head = group / BLOCKS;
#end
  let team = thread / LANES;
  let column = thread % LANES * PACKET;

  var seen = vec2u(params.keys, 0u);
#for r in ROWS
  let row_$r = row_number(head, block, ${r}u);
  let bounds_$r = min(vec2u(max(vec2i(first_key(row_$r), end_key(row_$r)), vec2i())), vec2u(params.keys));
  seen = vec2u(min(seen.x, bounds_$r.x), max(seen.y, bounds_$r.y));
#end
#if APPEND
  let new_key_at = u32(appended_key_offset(head * DEPTH));
  let new_value_at = u32(appended_value_offset(head * DEPTH));
#end
#if ONE_PAGE
  // The driver would load the page's start again after each barrier.
  let first_place = place_of(head, 0u, DEPTH);
#end
  stage(head, block, thread);

#if APPEND
  // One workgroup writes the new row. All take it from their own copy, so none waits for another.
  if block == 0u && split == 0u {
    for (var d = thread * PACKET; d < DEPTH; d += THREADS * PACKET) {
      append_key(head * DEPTH + d, staged_packet(KEY_ROW * DEPTH + d));
      append_value(head * DEPTH + d, staged_packet(VALUE_ROW * DEPTH + d));
    }
  }
#end
#for r in ROWS
  var largest_$r = LOWEST;
  var total_$r = 0.0;
#for p in PIECES
  let query_${r}_$p = staged_packet(${r}u * DEPTH + ${p}u * LANES * PACKET + column);
  var output_${r}_$p = Packet();
#end
#end

#if SPLIT
  let span = max((max(seen.y, seen.x) - seen.x + params.splits - 1u) / params.splits, TEAMS * UNROLL);
  let begin = seen.x + split * span;
  let end = min(begin + span, seen.y);
#else
  let begin = seen.x;
  let end = seen.y;
#end
  for (var tile = begin; tile < end; tile += TEAMS * UNROLL) {
    // Keys past the end have no weight, so they may read the last again.
#for u in UNROLL
    let wanted_$u = tile + ${u}u * TEAMS + team;
    let number_$u = min(wanted_$u, end - 1u);
#if ONE_PAGE
    let place_$u = first_place + number_$u * DEPTH;
#else
    let place_$u = place_of(head, number_$u, DEPTH);
#end
#for p in PIECES
    let raw_key_${u}_$p = raw_key(place_$u + ${p}u * LANES * PACKET + column);
    let raw_value_${u}_$p = raw_value(place_$u + ${p}u * LANES * PACKET + column);
#end
#for r in ROWS
    let bias_${u}_$r = mask(row_$r * params.keys + number_$u);
#end
#end
#if FENCE
    // Keeps the driver from waiting for each load in turn.
    workgroupBarrier();
#end
#for u in UNROLL
#for p in PIECES
    var key_${u}_$p = decoded_key(raw_key_${u}_$p);
    var value_${u}_$p = decoded_value(raw_value_${u}_$p);
#end
#end
#if APPEND
#for u in UNROLL
#if PAGE
    let offsets_$u = vec2u(place_$u);
#else
    let offsets_$u = number_$u * vec2u(params.key_step, params.value_step);
#end
#for p in PIECES
    if offsets_$u.x == new_key_at {
      key_${u}_$p = staged_packet(KEY_ROW * DEPTH + ${p}u * LANES * PACKET + column);
    }
    if offsets_$u.y == new_value_at {
      value_${u}_$p = staged_packet(VALUE_ROW * DEPTH + ${p}u * LANES * PACKET + column);
    }
#end
#end
#end
#for r in ROWS
    {
      var largest = largest_$r;
#for u in UNROLL
      var product_$u = vec4f();
#for p in PIECES
#for q in QUADS
      product_$u = fma(query_${r}_$p[$q], key_${u}_$p[$q], product_$u);
#end
#end
      let visible_$u = wanted_$u >= bounds_$r.x && wanted_$u < min(bounds_$r.y, end) &&
                       !is_minus_infinity(bias_${u}_$r);
      let scaled_$u = team_sum(thread, dot(product_$u, vec4f(1.0))) * bitcast<f32>(params.scale);
      let score_$u = score(row_$r * params.keys + number_$u, scaled_$u) + bias_${u}_$r;
      largest = select(largest, max(largest, score_$u), visible_$u);
#end
      let fade = exp(max(largest_$r - largest, -200.0));
      largest_$r = largest;
      total_$r *= fade;
#for u in UNROLL
      let weight_$u = select(0.0, exponential(score_$u - largest), visible_$u);
      total_$r += weight_$u;
#end
#for p in PIECES
#for q in QUADS
      output_${r}_$p[$q] *= fade;
#for u in UNROLL
      output_${r}_$p[$q] = fma(vec4f(weight_$u), value_${u}_$p[$q], output_${r}_$p[$q]);
#end
#end
#end
    }
#end
  }

#for r in ROWS
  {
    let largest = largest_of_teams(thread, largest_$r);
    let fade = exp(max(largest_$r - largest, -200.0));
#for p in PIECES
#for q in QUADS
#for j in FOUR
    pooled[team * DEPTH + ${p}u * LANES * PACKET + column + 4u * ${q}u + ${j}u] = output_${r}_$p[$q][$j] * fade;
#end
#end
#end
    if column == 0u {
      totals[team] = total_$r * fade;
    }
    workgroupBarrier();
    if block * ROWS + ${r}u < GROUP {
      join_teams(thread, row_$r, split, largest);
    }
  }
#end
}

fn largest_of_teams(thread: u32, own: f32) -> f32 {
  if thread % LANES == 0u {
    maxima[thread / LANES] = own;
  }
  workgroupBarrier();
  var largest = LOWEST;
  for (var team = 0u; team < params.teams; team++) {
    largest = max(largest, maxima[team]);
  }
  return largest;
}

fn join_teams(thread: u32, row: u32, split: u32, largest: f32) {
  for (var d = thread; d < DEPTH; d += THREADS) {
    var output = 0.0;
    var total = 0.0;
    for (var team = 0u; team < params.teams; team++) {
      output += pooled[team * DEPTH + d];
      total += totals[team];
    }
    store_split(row, split, d, output, total, largest);
  }
}
