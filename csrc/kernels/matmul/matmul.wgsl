// A workgroup computes a tile of outputs in f32. A thread takes ROWS_EACH x COLUMNS_EACH blocks of 4 x 4, spread evenly
// over the tile. Each sum runs through the depth in order, whatever the tile.
//
// Defines, beside those of matmul_tile.wgsl:
//   ROWS_EACH, COLUMNS_EACH        a thread's blocks
//   UNROLL                         the quads of depth in one turn of the inner loop
//   EARLY                          whether the next step's loads come before the barrier
//   HAS_IDLE_ROWS, EXTENTS         whether a tile may be half empty, and so whether the loop has 2 forms or 1
//   ONLY_SKIPPED                   whether it does only the tiles that the matrix kernel skipped
//   SKIPPED_ROWS, SKIPPED_COLUMNS  the size of that kernel's tiles
// Hooks: decoded_n, row_is_used, skipped

const DOWN = LINES_0 / (4u * ROWS_EACH);
const ACROSS = LINES_1 / (4u * COLUMNS_EACH);
// Padding after every fourth depth spreads the writes over the banks.
const PADDING = 32u / STEP;
const SIZE_0 = STEP * LINES_0 / 4u + 8u;
const SIZE = SIZE_0 + STEP * LINES_1 / 4u + 8u;

// Each side's step, as a row of quads of lines for each depth.
var<workgroup> staged: array<vec4f, SIZE>;

#for side in SIDES
fn slot_$side(k: u32, line: u32) -> u32 {
  return ${side}u * SIZE_0 + k * (LINES_$side / 4u) + k / 4u * PADDING + line / 4u;
}
#end

fn stage(k: u32, thread: u32) {
#for side in SIDES
#for l in LOADS_$side
  if has_unit_$side(thread, ${l}u) {
    let at = unit_$side(thread, ${l}u);
#for h in HEIGHT_$side
    let quads_$h = decoded_$side(fetched_${side}_${l}_$h);
#end
#for q in QUADS_$side
    let inside_$q = is_inside_$side(k, at + vec2u(0u, 4u * ${q}u));
#if ALONG_DEPTH_$side
    let block_$q = transpose(mat4x4f(quads_0[$q], quads_1[$q], quads_2[$q], quads_3[$q]));
#for j in FOUR
    staged[slot_$side(at.y + 4u * ${q}u, at.x) + ${j}u * LINES_$side / 4u] =
        select(vec4f(), block_$q[$j], inside_$q[$j]);
#end
#else
    staged[slot_$side(at.x, at.y + 4u * ${q}u)] = select(vec4f(), quads_0[$q], inside_$q);
#end
#end
  }
#end
#end
}

#if ONLY_SKIPPED
fn was_skipped(tile: Tile, within: vec2u) -> bool {
  let lines = vec2u(SKIPPED_ROWS, SKIPPED_COLUMNS);
  let sizes = vec2u(params.lines_0, params.lines_1);
  let tiles = (sizes + lines - 1u) / lines;
  let at = min(tile.first + within, sizes - 1u) / lines;
  return skipped((tile.layer * tiles.y + at.y) * tiles.x + at.x) != 0;
}
#end

fn run(group: u32, thread: u32) {
  let tile = tile_of(group);
#if ONLY_SKIPPED
  // That kernel's tiles are no smaller than these.
  let last = vec2u(LINES_0, LINES_1) - 1u;
  if !(was_skipped(tile, vec2u()) | was_skipped(tile, vec2u(last.x, 0u)) | was_skipped(tile, vec2u(0u, last.y)) |
       was_skipped(tile, last)) {
    return;
  }
#end
#if HAS_IDLE_ROWS
  // An expert's last tile often ends in its first half.
  let middle = min(tile.first.x + LINES_0 / 2u, params.lines_0 - 1u);
  let is_half_used = !row_is_used(tile.batch.x * params.lines_0 + middle);
#else
  let is_half_used = false;
#end
  fetch_step(tile, tile.begin, thread);

  // Each 2 x 2 neighbours share their rows and columns in pairs, which halves the cost of a read.
  let row = 4u * (thread / (2u * ACROSS) * 2u + thread % 2u);
  let column = 4u * (thread / 2u % ACROSS);
#for r in ROWS_EACH
#for i in FOUR
#for c in COLUMNS_EACH
  var sum_${r}_${i}_$c = vec4f();
#end
#end
#end

  for (var k = tile.begin; k < tile.end; k += STEP) {
    stage(k, thread);
#if EARLY
    // The barrier keeps the driver from putting these loads off. With subgroup matrices on, it would wait for them.
    fetch_step(tile, k + STEP, thread);
    workgroupBarrier();
#else
    workgroupBarrier();
    if k + STEP < tile.end {
      fetch_step(tile, k + STEP, thread);
    }
#end
#for halved in EXTENTS
    for (var quad = 0u; quad < STEP / 4u && is_half_used == ($halved == 1); quad += UNROLL) {
#for u in UNROLL
#for j in FOUR
      {
        let lefts = slot_0(4u * (quad + ${u}u), row) + ${j}u * LINES_0 / 4u;
        let rights = slot_1(4u * (quad + ${u}u), column) + ${j}u * LINES_1 / 4u;
#for c in COLUMNS_EACH
        let right_$c = staged[rights + ${c}u * ACROSS];
#end
#for r in ROWS_EACH
        if $halved == 0 || 2u * ${r}u < ROWS_EACH {
          let left = staged[lefts + ${r}u * DOWN];
#for i in FOUR
#for c in COLUMNS_EACH
          sum_${r}_${i}_$c = fma(vec4f(left[$i]), right_$c, sum_${r}_${i}_$c);
#end
#end
        }
#end
      }
#end
#end
    }
#end
    workgroupBarrier();
  }

#if ONLY_SKIPPED
  // A thread has one block.
  if !was_skipped(tile, vec2u(row, column)) {
    return;
  }
#end
#for r in ROWS_EACH
#for i in FOUR
#for c in COLUMNS_EACH
  store_quad(tile, vec2u(row + 4u * ${r}u * DOWN + ${i}u, column + 4u * ${c}u * ACROSS), sum_${r}_${i}_$c);
#end
#end
#end
}
