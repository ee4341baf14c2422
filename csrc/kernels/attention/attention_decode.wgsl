// Attention for one query a head, or a few, which is bound by latency: short code, and no sharing between keys. A workgroup takes
// ROWS queries that share a head of keys, and one split of the keys. A team of LANES threads shares the depth of a key,
// and keeps a running softmax of its own; the teams are joined at the end. Weights are relative to a *reference*, which
// follows the largest score only when that has passed it by HEADROOM, so the outputs are rarely scaled.
//
// Defines:
//   GROUP, QUERIES, DEPTH          the node's sizes
//   ROWS, LANES                    the queries of a workgroup, and the threads of a team
//   SHUFFLES, SPANS_SUBGROUPS      the shuffles that add up a subgroup's part of a team, and whether a team has several
//   PACKET, QUADS, PIECES          one load, in elements and in quads, and a thread's loads for one key
//   TEAM_SHUFFLES                  those that join the teams of a subgroup
//   UNROLL                         the keys that a team loads at once
//   TURNS, TAKES_t_r               the turns in which the rows meet those keys, and whether turn t takes row r
//   APPEND                         whether it also writes the step's keys and values to the cache
//   QUERY_SUM, KEY_SUM, HEAD_SUMS  whether the query, the new key, or either needs a sum over its head, for a norm
// Hooks: query, first_key, end_key, mask, score, and raw_ and decoded_ for key and value. For a norm, query_sum_term and
//   key_sum_term. To append, new_, append_ and appended_..._offset for key and value.

const LOWEST = -0x1.fffffep127f;
const HEADROOM = 8.0;
const TEAMS = THREADS / LANES;
// The queries that share a head of keys.
const HEAD_ROWS = GROUP * QUERIES;
const BLOCKS = (HEAD_ROWS + ROWS - 1u) / ROWS;
const KEY_ROW = ROWS;
const VALUE_ROW = ROWS + QUERIES;
const STAGED = (ROWS + 2u * APPEND * QUERIES) * DEPTH;

// The queries, then the keys and the values to append.
var<workgroup> staged: array<f32, STAGED>;
// The teams of a subgroup join by shuffles, which leaves this many parts of each row.
const PARTS = TEAMS >> TEAM_SHUFFLES;
// First the terms of each head's sum, then those of scores, and last the parts of the outputs.
var<workgroup> pooled: array<f32, max(ROWS * PARTS * DEPTH, STAGED)>;
// Each part's largest score and total weight.
var<workgroup> weighings: array<vec2f, ROWS * PARTS>;

// The next tile, which is on its way while the present one is used.
var<private> next_places: array<u32, UNROLL>;
var<private> next_keys: array<Raw_key, UNROLL * PIECES>;
var<private> next_values: array<Raw_value, UNROLL * PIECES>;

fn row_number(head: u32, block: u32, r: u32) -> u32 {
  return head * HEAD_ROWS + min(block * ROWS + r, HEAD_ROWS - 1u);
}

fn staged_packet(at: u32) -> Packet {
  return Packet(
#for q in QUADS
    vec4f(staged[at + 4u * ${q}u], staged[at + 4u * ${q}u + 1u],
          staged[at + 4u * ${q}u + 2u], staged[at + 4u * ${q}u + 3u]),
#end
  );
}

fn shuffled_sum(part: f32) -> f32 {
  var sum = part;
#for step in SHUFFLES
  sum += subgroupShuffleXor(sum, 1u << ${step}u);
#end
  return sum;
}

fn stage(head: u32, block: u32, thread: u32) {
  let first_new = head * QUERIES * DEPTH;
#if HEAD_SUMS
  const SUMMED = (ROWS + KEY_SUM * QUERIES) * DEPTH;
  for (var start = 0u; start < SUMMED; start += THREADS) {
    let slot = start + thread;
    var term = 0.0;
#if QUERY_SUM
    if slot < ROWS * DEPTH {
      term = query_sum_term(row_number(head, block, slot / DEPTH) * DEPTH + slot % DEPTH);
    }
#end
#if KEY_SUM
    if slot >= KEY_ROW * DEPTH && slot < SUMMED {
      term = key_sum_term(first_new + slot - KEY_ROW * DEPTH);
    }
#end
    let sum = shuffled_sum(term);
    if slot % (1u << SHUFFLES) == 0u && slot < SUMMED {
      pooled[slot >> SHUFFLES] = sum;
    }
  }
  workgroupBarrier();
#end
  for (var slot = thread; slot < STAGED; slot += THREADS) {
    let r = slot / DEPTH;
    var head_sum = 0.0;
#if HEAD_SUMS
    for (var part = 0u; part < (DEPTH >> SHUFFLES) && slot < SUMMED; part++) {
      head_sum += pooled[r * (DEPTH >> SHUFFLES) + part];
    }
#end
    if r < ROWS {
      staged[slot] = query(row_number(head, block, r) * DEPTH + slot % DEPTH, head_sum);
#if APPEND
    } else if r < VALUE_ROW {
      staged[slot] = new_key(first_new + slot - KEY_ROW * DEPTH, head_sum);
    } else {
      staged[slot] = new_value(first_new + slot - VALUE_ROW * DEPTH);
#end
    }
  }
  workgroupBarrier();
}

fn team_sum(thread: u32, part: f32) -> f32 {
  var sum = shuffled_sum(part);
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

// Keys past the end have no weight, so they may read the last again.
fn fetch(origin: u32, tile: u32, end: u32, thread: u32) {
#for u in UNROLL
  let number_$u = min(tile + ${u}u * TEAMS + thread / LANES, end - 1u);
  next_places[$u] = place_of(origin, number_$u, DEPTH);
#for p in PIECES
  next_keys[${u}u * PIECES + $p] = raw_key(next_places[$u] + (${p}u * LANES + thread % LANES) * PACKET);
  next_values[${u}u * PIECES + $p] = raw_value(next_places[$u] + (${p}u * LANES + thread % LANES) * PACKET);
#end
#end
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
  let first_new = head * QUERIES * DEPTH;
#for n in QUERIES
  let new_at_$n = vec2u(vec2(appended_key_offset(first_new + ${n}u * DEPTH), appended_value_offset(first_new + ${n}u * DEPTH)));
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
  let origin = origin_of(head);
  if begin < end {
    fetch(origin, begin, end, thread);
  }
  stage(head, block, thread);

#if APPEND
  // One workgroup writes the new rows. All take them from their own copy, so none waits for another.
  if block == 0u && split == 0u {
    for (var d = thread * PACKET; d < QUERIES * DEPTH; d += THREADS * PACKET) {
      append_key(first_new + d, staged_packet(KEY_ROW * DEPTH + d));
      append_value(first_new + d, staged_packet(VALUE_ROW * DEPTH + d));
    }
  }
#end
#for r in ROWS
  var reference_$r = LOWEST;
  var total_$r = 0.0;
#for p in PIECES
  let query_${r}_$p = as_query(staged_packet(${r}u * DEPTH + ${p}u * LANES * PACKET + column));
  var output_${r}_$p = Output();
#end
#end

  for (var tile = begin; tile < end; tile += TEAMS * UNROLL) {
#for u in UNROLL
    let wanted_$u = tile + ${u}u * TEAMS + team;
    let number_$u = min(wanted_$u, end - 1u);
    let place_$u = next_places[$u];
#for p in PIECES
    var key_${u}_$p = decoded_key(next_keys[${u}u * PIECES + $p]);
    var value_${u}_$p = decoded_value(next_values[${u}u * PIECES + $p]);
#end
#for r in ROWS
    let bias_${u}_$r = mask(row_$r * params.keys + number_$u);
#end
#end
    if tile + TEAMS * UNROLL < end {
      fetch(origin, tile + TEAMS * UNROLL, end, thread);
    }
#if APPEND
#for u in UNROLL
#if PAGE
    let offsets_$u = vec2u(place_$u);
#else
    let offsets_$u = number_$u * vec2u(params.key_step, params.value_step);
#end
    // The staged rows that stand for this key and this value, if any.
    var fresh_$u = vec2u();
#for n in QUERIES
    fresh_$u = select(fresh_$u, vec2u(KEY_ROW, VALUE_ROW) + ${n}u, offsets_$u == new_at_$n);
#end
#for p in PIECES
    if fresh_$u.x > 0u {
      key_${u}_$p = staged_packet(fresh_$u.x * DEPTH + ${p}u * LANES * PACKET + column);
    }
    if fresh_$u.y > 0u {
      value_${u}_$p = staged_packet(fresh_$u.y * DEPTH + ${p}u * LANES * PACKET + column);
    }
#end
#end
#end
#for turn in TURNS
    var has_risen_$turn = false;
#for r in ROWS
#if TAKES_${turn}_$r
    var largest_$r = reference_$r;
#for u in UNROLL
    var products_${r}_$u = Products();
#for p in PIECES
    products_${r}_$u = add_products(products_${r}_$u, query_${r}_$p, key_${u}_$p);
#end
    let visible_${r}_$u = wanted_$u >= bounds_$r.x && wanted_$u < min(bounds_$r.y, end) &&
                          !is_minus_infinity(bias_${u}_$r);
    let scaled_${r}_$u = team_sum(thread, sum_of(products_${r}_$u)) * bitcast<f32>(params.scale);
    let score_${r}_$u = score(row_$r * params.keys + number_$u, scaled_${r}_$u) + bias_${u}_$r;
    largest_$r = select(largest_$r, max(largest_$r, score_${r}_$u), visible_${r}_$u);
#end
    has_risen_$turn |= largest_$r > reference_$r + HEADROOM;
#end
#end
    if has_risen_$turn {
#for r in ROWS
#if TAKES_${turn}_$r
      let fade_$r = exp(max(reference_$r - largest_$r, -200.0));
      reference_$r = largest_$r;
      total_$r *= fade_$r;
#for p in PIECES
      output_${r}_$p = faded(output_${r}_$p, fade_$r);
#end
#end
#end
    }
#for r in ROWS
#if TAKES_${turn}_$r
#for u in UNROLL
    let weight_${r}_$u = select(0.0, softmax_weight(score_${r}_$u - reference_$r), visible_${r}_$u);
    total_$r += weight_${r}_$u;
#for p in PIECES
    output_${r}_$p = add_weighed(output_${r}_$p, weight_${r}_$u, value_${u}_$p);
#end
#end
#end
#end
#end
  }

#if SPANS_SUBGROUPS
  workgroupBarrier();
#end
#for r in ROWS
  {
    var largest = reference_$r;
#for step in TEAM_SHUFFLES
    largest = max(largest, subgroupShuffleXor(largest, LANES << ${step}u));
#end
    let fade = exp(max(reference_$r - largest, -200.0));
    let part = ${r}u * PARTS + (team >> TEAM_SHUFFLES);
    let leads = team % (1u << TEAM_SHUFFLES) == 0u;
#for p in PIECES
#for q in QUADS
    let quad_${p}_$q = sum_over_teams(quad_of(output_${r}_$p, ${q}u) * fade);
    if leads {
#for j in FOUR
      pooled[part * DEPTH + ${p}u * LANES * PACKET + column + 4u * ${q}u + ${j}u] = quad_${p}_$q[$j];
#end
    }
#end
#end
    let total = sum_over_teams(vec4f(total_$r * fade)).x;
    if leads && column == 0u {
      weighings[part] = vec2f(largest, total);
    }
  }
#end
  workgroupBarrier();
  for (var slot = thread; slot < min(ROWS, HEAD_ROWS - block * ROWS) * DEPTH; slot += THREADS) {
    join_parts(slot / DEPTH, row_number(head, block, slot / DEPTH), split, slot % DEPTH);
  }
}

// Over the teams of a subgroup.
fn sum_over_teams(own: vec4f) -> vec4f {
  var sum = own;
#for step in TEAM_SHUFFLES
  sum += subgroupShuffleXor(sum, LANES << ${step}u);
#end
  return sum;
}

fn join_parts(r: u32, row: u32, split: u32, d: u32) {
  var largest = LOWEST;
  for (var part = 0u; part < PARTS; part++) {
    largest = max(largest, weighings[r * PARTS + part].x);
  }
  var sums = vec2f();
  for (var part = 0u; part < PARTS; part++) {
    let weighing = weighings[r * PARTS + part];
    sums += exp(max(weighing.x - largest, -200.0)) * vec2f(pooled[(r * PARTS + part) * DEPTH + d], weighing.y);
  }
  store_split(row, split, d, sums.x, sums.y, largest);
}
