// A few rows times weights that are contiguous in depth: bound by memory. A team of LANES threads shares the depth of
// ROWS x COLUMNS outputs. Each store has its own range of workgroups, and takes the products with WEIGHTS matrices.
//
// Defines:
//   ROWS, COLUMNS, WEIGHTS  what one team takes: rows, columns, and the matrices that one store joins, as SwiGLU's two
//   PASSES, HAS_PASSES      how many times it takes further columns, so that a workgroup stages its rows for more
//   STORES                  the matmuls of one input that share the dispatch, as Q, K and V do
//   LANES, TEAMWORK         the threads of a team, and whether there are several
//   SHUFFLED, SHUFFLES      the lanes that share a subgroup, and that number's logarithm
//   HALF_n, KEPT            the sums that a lane keeps after shuffle n, or 0 if they no longer halve; and after the last
//   PACKET, QUADS, STRIPS   the weights in one load, as elements, as quads, and as strips if they are quantised
//   UNROLL                  the packets of a column that a thread loads before it uses any
//   FENCE                   whether a barrier keeps those loads ahead of the arithmetic
//   ONE_STEP                whether those loads cover the whole depth
//   STAGED, STAGED_DEPTH    the quads of the one row that each thread puts in workgroup memory, or 0; and its length
//   ROW_SUM                 whether it also sums a term along each row, for a norm
//   ROUNDED, ROUNDED_SUM    whether the rows are bytes, and whether round_rows.wgsl has taken their sums. If they
//                           are STAGED, each workgroup rounds them itself, and there may be two.
//   INDEXED, SKIPS          whether an offset picks each matrix, and whether an absent matrix is branched over
//   HAS_EMPTY_TILES         whether a batch whose matrix is absent has no row in use, and so stores nothing
//   SINGLE_ROW              whether there is one row in all
//   ONE_ROW_BLOCK           whether each batch has one row
//   BATCH_FIRST             whether neighbouring workgroups take the same columns of all batches, so that those which
//                           meet one expert find it in the cache
// Hooks, for store s and its matrix w: left or rounded, row_sum_term, raw_s_w, decoded_s_w, place_s_w, store_s

const TEAMS = THREADS / LANES;
// A turn is one team's pass.
const TURNS = PASSES * TEAMS;
const WIDTH = TURNS * COLUMNS;
// Shuffles add up neighbouring lanes, which leaves this many parts of each sum.
const PARTS = LANES / SHUFFLED;
const PRODUCTS = ROWS * COLUMNS * WEIGHTS;
const SUMS = PRODUCTS + ROWS * ROW_SUM;

alias Packet = array<vec4f, QUADS>;
#if STRIPS
alias Right = array<Strip, STRIPS>;
#else
alias Right = Packet;
#end

fn add_dot(sum: f32, x: vec4f, y: vec4f) -> f32 {
  return fma(x.w, y.w, fma(x.z, y.z, fma(x.y, y.y, fma(x.x, y.x, sum))));
}

fn packet_dot(x: Packet, y: Packet) -> f32 {
  var sum = 0.0;
#for q in QUADS
  sum = add_dot(sum, x[$q], y[$q]);
#end
  return sum;
}

fn packet_sum(x: Packet) -> f32 {
  var sum = 0.0;
#for q in QUADS
  sum += (x[$q].x + x[$q].y) + (x[$q].z + x[$q].w);
#end
  return sum;
}

#if ROUNDED
struct RoundedPacket {
  levels: array<vec4u, 2>,
  // Those of both strips.
  factors: vec4f,
}

fn add_product(sum: f32, x: RoundedPacket, y: Right, counts: bool) -> f32 {
  let first = add_byte_product(sum, y[0], x.levels[0], x.factors.xy, counts);
  return add_byte_product(first, y[1], x.levels[1], x.factors.zw, counts);
}

#if STAGED
// The rows, rounded once for all teams: the packets' first strips, their second strips, and their factors.
const ROW_PACKETS = STAGED_DEPTH / PACKET;
var<workgroup> staged: array<vec4u, 2u * ROWS * ROW_PACKETS>;
var<workgroup> staged_factors: array<array<vec2f, 2>, ROWS * ROW_PACKETS>;

// Returns the thread's part of the row sum.
fn stage_left(r: u32, row: u32, thread: u32) -> f32 {
  var sums = vec4f();
  for (var number = thread; number < 2u * ROW_PACKETS; number += THREADS) {
    let strip = rounded_strip(left(row + 16u * number));
    staged[(2u * r + number % 2u) * ROW_PACKETS + number / 2u] = strip.levels;
    staged_factors[r * ROW_PACKETS + number / 2u][number % 2u] = strip.factors;
#if ROW_SUM
    let terms = row_sum_term(row + 16u * number);
    sums += (terms[0] + terms[1]) + (terms[2] + terms[3]);
#end
  }
  return dot(sums, vec4f(1.0));
}

fn staged_left(r: u32, packet: u32) -> RoundedPacket {
  let factors = staged_factors[r * ROW_PACKETS + packet];
  return RoundedPacket(array(staged[2u * r * ROW_PACKETS + packet], staged[(2u * r + 1u) * ROW_PACKETS + packet]),
                       vec4f(factors[0], factors[1]));
}
#else
fn left(at: u32) -> RoundedPacket {
  let packet = at / PACKET;
  return RoundedPacket(array(rounded(packet), rounded(params.packets + packet)),
                       bitcast<vec4f>(rounded(2u * params.packets + packet)));
}

fn rounded_row_sum(row: u32) -> f32 {
  return bitcast<f32>(rounded(3u * params.packets + row).x);
}
#end
#else
fn add_product(sum: f32, x: Packet, y: Right, counts: bool) -> f32 {
  return sum + select(0.0, product(x, y), counts);
}

fn product(x: Packet, y: Right) -> f32 {
#if STRIPS
  var sum = 0.0;
#for n in STRIPS
  var levels_$n = 0.0;
  var total_$n = vec4f();
#for q in FOUR
  levels_$n = add_dot(levels_$n, x[4 * $n + $q], levels_of(y[$n], y[$n].levels[$q]));
  total_$n += x[4 * $n + $q];
#end
  let left_sum_$n = (total_$n.x + total_$n.y) + (total_$n.z + total_$n.w);
  let centred_$n = fma(levels_$n, 1.0 / LEVEL_UNIT, -y[$n].zero * left_sum_$n);
  sum = fma(y[$n].scale, centred_$n, fma(y[$n].offset, left_sum_$n, sum));
#end
  return sum;
#else
  return packet_dot(x, y);
#end
}

#if STAGED
// The one row, which is one step long, read once for all teams. Padding keeps the lanes on different banks.
const STAGED_QUADS = LANES * QUADS;
var<workgroup> staged: array<vec4f, STAGED_QUADS + LANES>;

// Returns the thread's part of the row sum.
fn stage_left(r: u32, row: u32, thread: u32) -> f32 {
  var sum = 0.0;
#for l in STAGED
  let quad_$l = min(thread + ${l}u * THREADS, STAGED_QUADS - 1u);
  let at_$l = row + min(4u * quad_$l, params.depth - 4u);
  staged[quad_$l + quad_$l / QUADS] = left(at_$l)[0];
#if ROW_SUM
  let counts_$l = thread + ${l}u * THREADS < STAGED_QUADS && 4u * quad_$l < params.depth;
  sum += select(0.0, dot(row_sum_term(at_$l)[0], vec4f(1.0)), counts_$l);
#end
#end
  return sum;
}

fn staged_left(r: u32, packet: u32) -> Packet {
  return Packet(
#for q in QUADS
    staged[packet * (QUADS + 1u) + ${q}u],
#end
  );
}
#end
#end

#if TEAMWORK
var<workgroup> partial: array<f32, TURNS * SUMS * PARTS>;

// Threads are numbered on through the passes.
fn leave_part(thread: u32, sum: u32, value: f32) {
  partial[(thread / LANES * SUMS + sum) * PARTS + thread % LANES / SHUFFLED] = value;
}

// At each step a lane hands half of its sums to its partner, so n sums take about n shuffles in all.
fn share_products(thread: u32, products: array<f32, PRODUCTS>) {
  var sums = products;
  var first = 0u;
#for step in SHUFFLES
#if HALF_$step
  let upper_$step = (thread & (1u << ${step}u)) != 0u;
  first += select(0u, HALF_$step, upper_$step);
#for i in HALF_$step
  sums[$i] = select(sums[$i], sums[${i}u + HALF_$step], upper_$step) +
             subgroupShuffleXor(select(sums[${i}u + HALF_$step], sums[$i], upper_$step), 1u << ${step}u);
#end
#else
#for i in KEPT
  sums[$i] += subgroupShuffleXor(sums[$i], 1u << ${step}u);
#end
#end
#end
  if thread % SHUFFLED < PRODUCTS / KEPT {
#for i in KEPT
    leave_part(thread, first + ${i}u, sums[$i]);
#end
  }
}

fn share_row_sum(thread: u32, row: u32, value: f32) {
  var total = value;
#for step in SHUFFLES
  total += subgroupShuffleXor(total, 1u << ${step}u);
#end
  if thread % SHUFFLED == 0u {
    leave_part(thread, PRODUCTS + row, total);
  }
}

fn gather(turn: u32, sum: u32) -> f32 {
  var total = 0.0;
  for (var part = 0u; part < PARTS; part++) {
    total += partial[(turn * SUMS + sum) * PARTS + part];
  }
  return total;
}

fn gather_row_sum(team: u32, row: u32) -> f32 {
#if STAGED
  var total = 0.0;
  for (var each = 0u; each < TEAMS; each++) {
    total += gather(each, PRODUCTS + row);
  }
  return total;
#else
  return gather(team, PRODUCTS + row);
#end
}
#end

#for s in STORES
fn multiply_$s(group: u32, thread: u32) {
  let columns = params.columns_$s;
#if SINGLE_ROW
  let rows = 1u;
  let batch = 0u;
  let first_row = 0u;
  let block = group;
#else
  // Workgroups that read the same weights are neighbours, so all but one find them in the cache.
  let rows = params.rows;
  let row_blocks = select(params.row_blocks, 1u, ONE_ROW_BLOCK == 1u);
  let first_row = group % row_blocks * ROWS;
#if BATCH_FIRST
  let block = group / params.batch;
  let batch = group % params.batch;
#else
  let block = group / row_blocks % params.blocks_$s;
  let batch = group / row_blocks / params.blocks_$s;
#end
#end
#if HAS_EMPTY_TILES
  if place_${s}_0(batch * params.depth) < 0 {
    return;
  }
#end
#for r in ROWS
  let row_$r = (batch * rows + min(first_row + ${r}u, rows - 1u)) * params.depth;
  var row_sum_$r = 0.0;
#end

#if HAS_PASSES
  for (var passed = 0u; passed * TEAMS * COLUMNS < min(WIDTH, columns - block * WIDTH); passed++) {
#else
  // SwiftShader's compiler crashes on a loop here, even of one turn.
  const passed = 0u;
  {
#end
    let first_column = block * WIDTH + (passed * TEAMS + thread / LANES) * COLUMNS;
#for c in COLUMNS
#if INDEXED
    let column_$c = min(first_column + ${c}u, columns - 1u);
#else
    let column_$c = (batch * columns + min(first_column + ${c}u, columns - 1u)) * params.depth;
#end
#for r in ROWS
#for w in WEIGHTS
    var sum_${r}_${c}_$w = 0.0;
#end
#end
#end

    for (var step = 0u; step < select(params.depth, 1u, ONE_STEP == 1u); step += UNROLL * LANES * PACKET) {
      let start = step + thread % LANES * PACKET;
      // Steps past the end read the last packet again: a branch would keep the loads from being in flight together.
#for u in UNROLL
      let inside_$u = start + ${u}u * LANES * PACKET < params.depth;
      let k_$u = min(start + ${u}u * LANES * PACKET, params.depth - PACKET);
#for w in WEIGHTS
#if INDEXED
      let origin_${u}_$w = place_${s}_$w(batch * params.depth + k_$u);
      let counts_${u}_$w = inside_$u && origin_${u}_$w >= 0;
#else
      let counts_${u}_$w = inside_$u;
#end
#end
#end
#for u in UNROLL
#if SKIPS
      if true
#for w in WEIGHTS
         && !counts_${u}_$w
#end
      {
        continue;
      }
#end
#for c in COLUMNS
#for w in WEIGHTS
#if INDEXED
      let raw_${u}_${c}_$w = raw_${s}_$w(u32(max(origin_${u}_$w, 0)) + column_$c * params.stride_${s}_$w);
#else
      let raw_${u}_${c}_$w = raw_${s}_$w(column_$c + k_$u);
#end
#end
#end
#end
#if STAGED
      if step == 0u && passed == 0u {
#for r in ROWS
        row_sum_$r += stage_left(${r}u, row_$r, thread);
#end
        workgroupBarrier();
      }
#end
#if FENCE
      // Keeps the driver from saving registers by waiting for each load in turn.
      workgroupBarrier();
#end
#for u in UNROLL
#for r in ROWS
#if STAGED
      let left_${u}_$r = staged_left(${r}u, k_$u / PACKET);
#else
      let left_${u}_$r = left(row_$r + k_$u);
#if ROW_SUM
      row_sum_$r += select(0.0, packet_sum(row_sum_term(row_$r + k_$u)), inside_$u);
#end
#end
#for c in COLUMNS
#for w in WEIGHTS
      sum_${r}_${c}_$w =
        add_product(sum_${r}_${c}_$w, left_${u}_$r, decoded_${s}_$w(raw_${u}_${c}_$w), counts_${u}_$w);
#end
#end
#end
#end
    }

#if TEAMWORK
    share_products(passed * THREADS + thread, array(
#for r in ROWS
#for c in COLUMNS
#for w in WEIGHTS
      sum_${r}_${c}_$w,
#end
#end
#end
    ));
#else
#for r in ROWS
#for c in COLUMNS
    if first_row + ${r}u < rows && first_column + ${c}u < columns {
      store_$s(
        (batch * rows + first_row + ${r}u) * columns + first_column + ${c}u,
#if ROW_SUM
        row_sum_$r,
#end
#for w in WEIGHTS
        sum_${r}_${c}_$w,
#end
      );
    }
#end
#end
#end
  }

#if TEAMWORK
#if ROW_SUM
#for r in ROWS
  share_row_sum(thread, ${r}u, row_sum_$r);
#end
#end
  workgroupBarrier();

  for (var output = thread; output < ROWS * WIDTH; output += THREADS) {
    let r = output / WIDTH;
    let turn = output / COLUMNS % TURNS;
    let column = block * WIDTH + output % WIDTH;
    if first_row + r < rows && column < columns {
      store_$s(
        (batch * rows + first_row + r) * columns + column,
#if ROW_SUM
        gather_row_sum(turn, r),
#end
#if ROUNDED_SUM
        rounded_row_sum(batch * rows + first_row + r),
#end
#for w in WEIGHTS
        gather(turn, (r * COLUMNS + output % COLUMNS) * WEIGHTS + ${w}u),
#end
      );
    }
  }
#end
}
#end

fn run(group: u32, thread: u32) {
  var start = 0u;
#for s in STORES
  if group < params.end_$s {
    multiply_$s(group - start, thread);
    return;
  }
  start = params.end_$s;
#end
}
