// How a workgroup shares the loads of rows whose items are eight halves. The rows that stay in registers get there
// through workgroup memory, in rounds that each bring a part of every slice.
//
// Defines:
//   SLICES                  of a row, each for other subgroups
//   ROUNDS, ROUND_MATRICES  the rounds, and the matrices along a slice in each

const ROUND_ITEMS = ROUND_MATRICES * MATRIX_DEPTH / 8u;
const SLICE_ITEMS = ROUNDS * ROUND_ITEMS;

// Which of a row's items this is.
fn item_in_row(round: u32, item: u32) -> u32 {
  return item / ROUND_ITEMS * SLICE_ITEMS + round * ROUND_ITEMS + item % ROUND_ITEMS;
}

// A row, and an item in it. Threads past the last packet take that again.
fn packet_of(thread: u32, load: u32, rows: u32, items: u32) -> vec2u {
  if THREADS % items == 0u && (load + 1u) * THREADS <= rows * items {
    return vec2u(thread / items + load * THREADS / items, thread % items);
  }
  let number = min(thread + load * THREADS, rows * items - 1u);
  return vec2u(number / items, number % items);
}

// A head is padded to whole matrices by repeating its end, which meets zeros in the other operand.
fn column_of(item: u32, depth: u32) -> u32 {
  return min(8u * item, depth - 8u);
}
