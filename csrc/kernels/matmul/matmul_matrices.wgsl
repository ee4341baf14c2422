// A workgroup computes a tile of outputs on subgroup matrices, with f32 sums. A subgroup takes ROWS_EACH x COLUMNS_EACH
// matrices. Where CHECKED, a tile whose operands escape f16 stores nothing, and says so.
//
// Defines, beside those of matmul_tile.wgsl and matrices.wgsl, where n is the side:
//   ROWS_EACH, COLUMNS_EACH  a subgroup's matrices
//   PARTS                    the subgroups that take turns along the depth, and add up their sums in the end
//   MATRIX_STEPS             the matrices that a subgroup takes along the depth of a step
//   ITEM, ITEMS_n            the operands in an item of `staged`, and the items in a packet
//   SHARED_ITEMS             the size of `staged`
//   IS_F16_n, LEVELS_n       whether the operand is f16 already, and whether it is strips of whole numbers
//   CHECKED                  whether the operands are tested against f16's range
//   STAGES_LEFT              otherwise subgroups load its matrices straight from the binding HALVED_BINDING
//   LOADS_EARLY, LOADS_LATE  whether they load those before they stage a step, or each as it is needed
//   QUADS_AT_ONCE            the outputs whose epilogue's loads a thread waits for together
//   TRACKED_n                the sets of lines that a thread stages
// Hooks: decoded_n, strip_n, unit_of_row, store_skipped

const ACROSS = LINES_1 / (MATRIX_COLUMNS * COLUMNS_EACH);
const DOWN = LINES_0 / (MATRIX_ROWS * ROWS_EACH);

// The operands as they lie in memory, ITEM to an item, with an item of padding a row. In the end, the sums.
var<workgroup> staged: array<vec4u, SHARED_ITEMS>;
var<workgroup> escaped: atomic<u32>;

#for side in SIDES
const STRIDE_$side = INNER_$side / ITEM + 1u;
const SIZE_$side = LINES_$side * STEP / INNER_$side * STRIDE_$side;

// Eight threads that store a strip each would meet in four banks, unless their row has its padding in the middle.
fn slot_$side(at: vec2u) -> u32 {
  let item = at.y / ITEM;
  let padding = select(0u, item / 8u, ITEMS_$side == 2u && STRIDE_$side == 17u);
  return ${side}u * STAGES_LEFT * SIZE_0 + at.x * STRIDE_$side + item + padding;
}

// The largest magnitudes that the thread has staged: of one line, or of each line in a packet.
#if ALONG_DEPTH_$side
var<private> largest_$side: array<f32, TRACKED_$side>;
#else
var<private> largest_$side: array<array<vec4f, QUADS_$side>, TRACKED_$side>;
#end
#end

fn stage(k: u32, thread: u32) {
#for side in SIDES
#for l in LOADS_$side
  if has_unit_$side(thread, ${l}u) {
    let at = unit_$side(thread, ${l}u);
    let slot = slot_$side(at);
#if F32_OPERANDS
    let quads = decoded_$side(fetched_${side}_${l}_0);
#for q in QUADS_$side
    staged[slot + ${q}u] = select(vec4u(), bitcast<vec4u>(quads[$q]), is_inside_$side(k, at));
#end
#else
#if IS_F16_$side
    staged[slot] = select(vec4u(), fetched_${side}_${l}_0, is_inside_$side(k, at));
#else
    let quads = decoded_$side(fetched_${side}_${l}_0);
    let largest = &largest_$side[$l % TRACKED_$side];
#for i in ITEMS_$side
    let low_$i = quads[2 * $i];
    let high_$i = quads[2 * $i + 1];
    staged[slot + ${i}u] = select(vec4u(), packed_halves(low_$i, high_$i), is_inside_$side(k, at));
#if ALONG_DEPTH_$side
#if LEVELS_$side
    *largest = max(*largest, strip_magnitude(strip_$side(fetched_${side}_${l}_0)));
#else
    *largest = max(*largest, max(largest_of(low_$i), largest_of(high_$i)));
#end
#else
    (*largest)[2 * $i] = max((*largest)[2 * $i], abs(low_$i));
    (*largest)[2 * $i + 1] = max((*largest)[2 * $i + 1], abs(high_$i));
#end
#end
#end
#end
  }
#end
#end
}

fn row_unit(tile: Tile, row: u32) -> f32 {
#if HALVED_0
  return unit_of_row(tile.batch.x * params.lines_0 + min(tile.first.x + row, params.lines_0 - 1u));
#else
  return 1.0;
#end
}

#if CHECKED
fn has_escaped(tile: Tile, group: u32, thread: u32) -> bool {
  var seen = false;
#if HALVED_0
  // Beside an outlier of 2^27 or more, the rest of its row may be lost.
  for (var row = thread; row < LINES_0; row += THREADS) {
    seen |= row_unit(tile, row) > 0x1p12f;
  }
#end
#for side in SIDES
#for l in TRACKED_$side
#if ALONG_DEPTH_$side
  seen |= escapes_f16(vec4f(largest_$side[$l]));
#else
#for q in QUADS_$side
  seen |= escapes_f16(largest_$side[$l][$q]);
#end
#end
#end
#end
  if seen {
    atomicStore(&escaped, 1u);
  }
  let any_seen = workgroupUniformLoad(&escaped);
  if thread == 0u {
    store_skipped(group, i32(any_seen));
  }
  return any_seen != 0u;
}
#end

#if HALVED_0
// From the first matrix of some halved rows to matrix `number` of the step at `k`.
fn left_offset(k: u32, number: u32) -> u32 {
  return (k / MATRIX_DEPTH + number) * MATRIX_ROWS * HALVES_STRIDE;
}
#end

fn run(group: u32, thread: u32, subgroup: u32) {
  let tile = tile_of(group);
  if thread == 0u {
    atomicStore(&escaped, 0u);
  }
  // A subgroup's rows of matrices lie DOWN apart, so that the subgroups' r-th rows make a band of the tile.
  let row = subgroup / ACROSS % DOWN * MATRIX_ROWS;
  let part = subgroup / (ACROSS * DOWN) % PARTS;
  let column = subgroup % ACROSS * COLUMNS_EACH * MATRIX_COLUMNS;
#for r in ROWS_EACH
#if STAGES_LEFT
#else
  // Past the last row, it takes the last matrix again.
  let last_$r = (params.lines_0 - 1u) / MATRIX_ROWS * MATRIX_ROWS;
  let row_$r = min(tile.first.x + row + ${r}u * DOWN * MATRIX_ROWS, last_$r);
  let first_$r = item_of_halves(tile.batch.x * params.lines_0 + row_$r, 0u);
#end
#for c in COLUMNS_EACH
  var sums_${r}_$c = Sums();
#end
#end

  fetch_step(tile, tile.begin, thread);
  for (var k = tile.begin; k < tile.end; k += STEP) {
#if LOADS_EARLY
#for s in MATRIX_STEPS
#for r in ROWS_EACH
    let left_at_${s}_$r = first_$r + left_offset(k, ${s}u * PARTS + part);
    let left_${s}_$r = subgroupMatrixLoad<Left, row_major>(&b$HALVED_BINDING, left_at_${s}_$r, HALVES_STRIDE);
#end
#end
#end
    stage(k, thread);
    workgroupBarrier();
    // In the memory model that matrices need, a barrier waits for every load.
    if k + STEP < tile.end {
      fetch_step(tile, k + STEP, thread);
    }
#for s in MATRIX_STEPS
    {
      let number = ${s}u * PARTS + part;
#for c in COLUMNS_EACH
      let right_at_$c = vec2u(column + ${c}u * MATRIX_COLUMNS, number * MATRIX_DEPTH);
#if ALONG_DEPTH_1
      let right_$c = subgroupMatrixLoad<Right, col_major>(&staged, slot_1(right_at_$c), STRIDE_1);
#else
      let right_$c = subgroupMatrixLoad<Right, row_major>(&staged, slot_1(right_at_$c.yx), STRIDE_1);
#end
#end
#for r in ROWS_EACH
#if STAGES_LEFT
      let left_at_$r = vec2u(row + ${r}u * DOWN * MATRIX_ROWS, number * MATRIX_DEPTH);
#if ALONG_DEPTH_0
      let left_${s}_$r = subgroupMatrixLoad<Left, row_major>(&staged, slot_0(left_at_$r), STRIDE_0);
#else
      let left_${s}_$r = subgroupMatrixLoad<Left, col_major>(&staged, slot_0(left_at_$r.yx), STRIDE_0);
#end
#end
#if LOADS_LATE
      let left_at_$r = first_$r + left_offset(k, number);
      let left_${s}_$r = subgroupMatrixLoad<Left, row_major>(&b$HALVED_BINDING, left_at_$r, HALVES_STRIDE);
#end
#for c in COLUMNS_EACH
      sums_${r}_$c = subgroupMatrixMultiplyAccumulate(left_${s}_$r, right_$c, sums_${r}_$c);
#end
#end
    }
#end
    workgroupBarrier();
  }
#if CHECKED
  if has_escaped(tile, group, thread) {
    return;
  }
#end

  const QUADS = LINES_1 / 4u;
  const BAND = DOWN * MATRIX_ROWS * (QUADS + 2u);
  let corner = part * BAND + row * (QUADS + 2u) + column / 4u;
#for r in ROWS_EACH
#for c in COLUMNS_EACH
  subgroupMatrixStore<row_major>(&staged, corner + ${c}u * MATRIX_COLUMNS / 4u, sums_${r}_$c, QUADS + 2u);
#end
  workgroupBarrier();
  for (var first = thread; first < DOWN * MATRIX_ROWS * QUADS; first += QUADS_AT_ONCE * THREADS) {
#for q in QUADS_AT_ONCE
    let quad_$q = first + ${q}u * THREADS;
    let at_$q = vec2u(${r}u * DOWN * MATRIX_ROWS + quad_$q / QUADS, quad_$q % QUADS * 4u);
    var totals_$q = bitcast<vec4f>(staged[quad_$q + quad_$q / QUADS * 2u]);
    for (var other = 1u; other < PARTS; other++) {
      totals_$q += bitcast<vec4f>(staged[other * BAND + quad_$q + quad_$q / QUADS * 2u]);
    }
    totals_$q *= row_unit(tile, at_$q.x);
#if STORE_QUADS
    let words_$q = store_words(output_place(tile, at_$q), totals_$q);
#else
    store_quad(tile, at_$q, totals_$q);
#end
#end
#if STORE_QUADS
#for q in QUADS_AT_ONCE
    if has_output(tile, at_$q) {
      store(output_place(tile, at_$q), words_$q);
    }
#end
#end
  }
  workgroupBarrier();
#end
}
