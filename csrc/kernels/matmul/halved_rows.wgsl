// Where halve_rows.wgsl leaves the left operand of a matmul. Each subgroup matrix of it lies together, since a load of
// one from rows that lie apart takes four times as long.
//
// Defines:
//   MATRIX_ROWS, MATRIX_DEPTH  the shape of such a matrix

// In items of eight halves.
const HALVES_STRIDE = MATRIX_DEPTH / 8u;

fn item_of_halves(row: u32, k: u32) -> u32 {
  let matrix = row / MATRIX_ROWS * (params.depth / MATRIX_DEPTH) + k / MATRIX_DEPTH;
  return (matrix * MATRIX_ROWS + row % MATRIX_ROWS) * HALVES_STRIDE + k % MATRIX_DEPTH / 8u;
}
