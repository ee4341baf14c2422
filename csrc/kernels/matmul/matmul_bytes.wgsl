// A workgroup computes a tile of outputs from rounded rows and quantised weights, four products to an instruction. A
// thread takes ROWS_EACH x COLUMNS_EACH outputs. A packet is two strips, to which round_rows.wgsl gave one scale.
//
// Defines, beside those of matmul_tile.wgsl:
//   ROWS_EACH, COLUMNS_EACH  a thread's outputs, and COLUMN_QUADS the quads in a row of them
//   STEP_PACKETS             in a line of a step
//   SHARE_FACTORS            whether a packet of weights has one scale and one offset too
//   HAS_OFFSETS              whether weights have an offset
// Hooks: rounded, decoded_1

const DOWN = LINES_0 / ROWS_EACH;
const ACROSS = LINES_1 / COLUMNS_EACH;
// Padding spreads a line's packets over the banks.
const STRIDE = LINES_0 + LINES_1 + 8u / STEP_PACKETS;

// Of a row: its scale and its sum. Of weights: their scale and their offset. Where those differ, a pair for each strip.
#if SHARE_FACTORS
alias Factors = vec2f;
#else
alias Factors = vec4f;
#end

// For each packet of a step, that of every line.
var<workgroup> levels: array<array<vec4u, STEP_PACKETS * STRIDE>, 2>;
var<workgroup> factors: array<Factors, STEP_PACKETS * STRIDE>;

alias Raw_0 = array<vec4u, 3>;

fn raw_0(at: u32) -> Raw_0 {
  return array(rounded(at / 32u), rounded(params.packets + at / 32u), rounded(2u * params.packets + at / 32u));
}

fn stage(thread: u32) {
#for l in LOADS_0
  if has_unit_0(thread, ${l}u) {
    let at = unit_0(thread, ${l}u);
    let slot = at.y / 32u * STRIDE + at.x;
    let own = bitcast<vec4f>(fetched_0_${l}_0[2]);
    levels[0][slot] = fetched_0_${l}_0[0];
    levels[1][slot] = fetched_0_${l}_0[1];
#if SHARE_FACTORS
    factors[slot] = vec2f(own.x, own.y + own.w);
#else
    factors[slot] = own;
#end
  }
#end
#for l in LOADS_1
  if has_unit_1(thread, ${l}u) {
    let at = unit_1(thread, ${l}u);
    // A thread stores four neighbouring columns, but neighbouring threads should read neighbouring slots.
    let slot = at.y / 32u * STRIDE + LINES_0 + at.x % 4u * (LINES_1 / 4u) + at.x / 4u;
    let strips = decoded_1(fetched_1_${l}_0);
    levels[0][slot] = signed_levels(strips[0]);
    levels[1][slot] = signed_levels(strips[1]);
#if SHARE_FACTORS
    factors[slot] = vec2f(strips[0].scale, strips[0].offset);
#else
    factors[slot] = vec4f(strips[0].scale, strips[0].offset, strips[1].scale, strips[1].offset);
#end
  }
#end
}

struct Packet {
  first: vec4u,
  second: vec4u,
  factors: Factors,
}

fn packet_at(slot: u32) -> Packet {
  return Packet(levels[0][slot], levels[1][slot], factors[slot]);
}

// A small whole number that is added to this float's bits is added to its value. That saves a conversion.
const BIAS = 0x1.8p23f;
const BIAS_BITS = 0x4b400000i;

fn add_scaled(sum: f32, biased: i32, left: vec2f, right: vec2f) -> f32 {
  let scaled = fma(bitcast<f32>(biased), right.x, -BIAS * right.x);
#if HAS_OFFSETS
  return fma(scaled, left.x, fma(left.y, right.y, sum));
#else
  return fma(scaled, left.x, sum);
#end
}

fn add_product(sum: f32, x: Packet, y: Packet) -> f32 {
  let first = add_byte_dot(BIAS_BITS, x.first, y.first);
#if SHARE_FACTORS
  return add_scaled(sum, add_byte_dot(first, x.second, y.second), x.factors, y.factors);
#else
  let half = add_scaled(sum, first, x.factors.xy, y.factors.xy);
  return add_scaled(half, add_byte_dot(BIAS_BITS, x.second, y.second), vec2f(x.factors.x, x.factors.w), y.factors.zw);
#end
}

fn run(group: u32, thread: u32) {
  let tile = tile_of(group);
  fetch_step(tile, tile.begin, thread);
  // Each 2 x 2 neighbours share their rows and columns in pairs, which halves the cost of a read.
  let row = thread / (2u * ACROSS) * 2u + thread % 2u;
  let quad = thread / 2u % ACROSS;
#for r in ROWS_EACH
#for c in COLUMN_QUADS
  var sums_${r}_$c = vec4f();
#end
#end

  for (var k = tile.begin; k < tile.end; k += STEP) {
    stage(thread);
    // The barrier keeps the driver from putting these loads off.
    fetch_step(tile, k + STEP, thread);
    workgroupBarrier();
#for p in STEP_PACKETS
    if WHOLE_STEPS == 1u || k + 32u * ${p}u < tile.end {
      let start = ${p}u * STRIDE;
#for c in COLUMN_QUADS
#for j in FOUR
      let right_${c}_$j = packet_at(start + LINES_0 + ${j}u * (LINES_1 / 4u) + quad + ${c}u * ACROSS);
#end
#end
#for r in ROWS_EACH
      let left_$r = packet_at(start + row + ${r}u * DOWN);
#for c in COLUMN_QUADS
#for j in FOUR
      sums_${r}_$c[$j] = add_product(sums_${r}_$c[$j], left_$r, right_${c}_$j);
#end
#end
#end
    }
#end
    workgroupBarrier();
  }

#for r in ROWS_EACH
#for c in COLUMN_QUADS
  store_quad(tile, vec2u(row + ${r}u * DOWN, 4u * (quad + ${c}u * ACROSS)), sums_${r}_$c);
#end
#end
}
