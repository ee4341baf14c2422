// Each of two subgroups multiplies the same operands, and stores its sums apart. They are right only if the subgroups
// have the size that we expect, and if the matrices lose no bit of an operand, even of a subnormal f16.

const ITEM = 8u >> F32_OPERANDS;
const LINES = MATRIX_ROWS + MATRIX_COLUMNS;
const STRIDE = MATRIX_DEPTH / ITEM;
const SUMS = LINES * STRIDE;
const SUM_ITEMS = MATRIX_ROWS * MATRIX_COLUMNS / 4u;
const UNIT = select(0x1p-24f, 1.0 + 0x1p-12f, F32_OPERANDS == 1u);

// The left operand by rows, the right by columns, and the sums. There is room for subgroups that are too narrow.
var<workgroup> staged: array<vec4u, SUMS + THREADS / 4u * SUM_ITEMS>;

fn operand(line: u32, k: u32) -> f32 {
  return f32((line * 5u + k * 3u + params.zero) % 7u) * select(1.0, UNIT, line < MATRIX_ROWS);
}

fn operand_quad(line: u32, k: u32) -> vec4f {
  return vec4f(operand(line, k), operand(line, k + 1u), operand(line, k + 2u), operand(line, k + 3u));
}

fn run(group: u32, thread: u32, subgroup: u32) {
  for (var item = thread; item < SUMS + 3u * SUM_ITEMS; item += THREADS) {
    let line = item / STRIDE;
    let k = item % STRIDE * ITEM;
#if F32_OPERANDS
    staged[item] = select(vec4u(), bitcast<vec4u>(operand_quad(line, k)), item < SUMS);
#else
    staged[item] = select(vec4u(), packed_halves(operand_quad(line, k), operand_quad(line, k + 4u)), item < SUMS);
#end
  }
  workgroupBarrier();
  let left = subgroupMatrixLoad<Left, row_major>(&staged, 0u, STRIDE);
  let right = subgroupMatrixLoad<Right, col_major>(&staged, MATRIX_ROWS * STRIDE, STRIDE);
  let sums = subgroupMatrixMultiplyAccumulate(left, right, Sums());
  subgroupMatrixStore<row_major>(&staged, SUMS + subgroup * SUM_ITEMS, sums, MATRIX_COLUMNS / 4u);
  workgroupBarrier();

  // A third subgroup's sums must stay zero.
  var wrong = false;
  for (var sum = thread; sum < 12u * SUM_ITEMS; sum += THREADS) {
    var expected = 0.0;
    for (var k = 0u; k < MATRIX_DEPTH && sum < 8u * SUM_ITEMS; k++) {
      expected += operand(sum / MATRIX_COLUMNS % MATRIX_ROWS, k) * operand(MATRIX_ROWS + sum % MATRIX_COLUMNS, k);
    }
    wrong |= bitcast<f32>(staged[SUMS + sum / 4u][sum % 4u]) != expected;
  }
  store(thread, i32(wrong));
}
