// A workgroup of 16 x 16 threads computes a square tile of outputs, 4 x 4 to a thread.
// Side 0 is the left operand and side 1 the right; a "line" is a row of the one or a column of the other.

const QUADS = TILE / 4u;

// Each side's tile, depth-major. Quads are permuted within a step of depth, so that writes miss each other's banks.
var<workgroup> tiles: array<vec4f, 2u * STEP * QUADS>;

fn tile_slot(side: u32, k: u32, quad: u32) -> u32 {
  return (side * STEP + k) * QUADS + (quad ^ (k / 4u));
}

#for side in SIDES
// Four elements that are neighbours in memory, from a matrix of `outers` x `inners`; zeros outside it.
// An indexed operand is given its matrix's place as the batch.
fn fetch_quad_$side(batch: u32, outer: u32, outers: u32, inner: u32, inners: u32) -> vec4f {
#if INDEXED_$side
  let start = batch + min(outer, outers - 1u) * params.stride;
#else
  let start = (batch * outers + min(outer, outers - 1u)) * inners;
#end
#if ALIGNED_$side
  return select(vec4f(), operand_$side(start + min(inner, inners - 4u))[0], outer < outers && inner < inners);
#else
  let at = inner + vec4u(0u, 1u, 2u, 3u);
  let safe = start + min(at, vec4u(inners - 1u));
  let quad = vec4f(operand_$side(safe.x)[0].x, operand_$side(safe.y)[0].x, operand_$side(safe.z)[0].x,
                   operand_$side(safe.w)[0].x);
  return select(vec4f(), quad, (at < vec4u(inners)) & vec4(outer < outers));
#end
}

// Where in the tile a loading thread's 4 x 4 block lies: (depth, quad of lines).
fn block_of_$side(loader: u32) -> vec2u {
#if ALONG_DEPTH_$side
  return vec2u(loader % (STEP / 4u) * 4u, loader / (STEP / 4u));
#else
  return vec2u(loader / QUADS * 4u, loader % QUADS);
#end
}

// Column j of the result holds four lines at depth k + j.
fn fetch_block_$side(batch: u32, line: u32, lines: u32, k: u32) -> mat4x4f {
#if ALONG_DEPTH_$side
  return transpose(mat4x4f(
#for j in FOUR
    fetch_quad_$side(batch, line + ${j}u, lines, k, params.depth),
#end
  ));
#else
  return mat4x4f(
#for j in FOUR
    fetch_quad_$side(batch, k + ${j}u, params.depth, line, lines),
#end
  );
#end
}
#end

fn fetch_block(side: u32, batch: u32, line: u32, k: u32) -> mat4x4f {
  if side == 0u {
    return fetch_block_0(batch, line, params.rows, k);
  }
  return fetch_block_1(batch, line, params.columns, k);
}

fn store_quad(batch: u32, row: u32, column: u32, sums: vec4f) {
  for (var j = 0u; j < 4u; j++) {
    if row < params.rows && column + j < params.columns {
      store((batch * params.rows + row) * params.columns + column + j, sums[j]);
    }
  }
}

fn run(group: u32, thread: u32) {
  let first_row = group % params.row_tiles * TILE;
  let first_column = group / params.row_tiles % params.column_tiles * TILE;
  let batch = group / params.row_tiles / params.column_tiles;

  // Half of the threads load each side, a step ahead of the arithmetic.
  let side = thread / 128u;
  let block = select(block_of_0(thread), block_of_1(thread % 128u), side == 1u);
  let line = select(first_row, first_column, side == 1u) + block.y * 4u;
#if INDEXED_1
  let found = place(batch * params.depth);
  let matrix = select(batch, u32(max(found, 0)), side == 1u);
  let depth = select(0u, params.depth, found >= 0);
#else
  let matrix = batch;
  let depth = params.depth;
#end
  var fetched = fetch_block(side, matrix, line, block.x);

  let row_quad = thread / 16u;
  let column_quad = thread % 16u;
#for j in FOUR
  var sum_$j = vec4f();
#end

  for (var start = 0u; start < depth; start += STEP) {
#for j in FOUR
    tiles[tile_slot(side, block.x + ${j}u, block.y)] = fetched[$j];
#end
    workgroupBarrier();
    if start + STEP < depth {
      fetched = fetch_block(side, matrix, line, start + STEP + block.x);
    }
    for (var k = 0u; k < STEP; k += UNROLL) {
#for u in UNROLL
      let left_$u = tiles[tile_slot(0u, k + ${u}u, row_quad)];
      let right_$u = tiles[tile_slot(1u, k + ${u}u, column_quad)];
#for j in FOUR
      sum_$j = fma(vec4f(left_$u[$j]), right_$u, sum_$j);
#end
#end
    }
    workgroupBarrier();
  }

#for j in FOUR
  store_quad(batch, first_row + row_quad * 4u + ${j}u, first_column + column_quad * 4u, sum_$j);
#end
}
