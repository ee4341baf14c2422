// One pass of a stable merge sort. A key's new place is its place in its own run plus its rank in the other.
//
// Defines:
//   STORES  how many there are
// Hooks: element, precedes, and store_s for each store

fn run(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if i >= params.count {
    return;
  }
  let at = i % params.length;
  let row_start = i - at;
  let run_number = at / params.run_length;
  let comes_second = run_number % 2u == 1u;
  let other = min((run_number ^ 1u) * params.run_length, params.length);

  let key = element(i);
  var low = other;
  var high = min(other + params.run_length, params.length);
  while low < high {
    let middle = (low + high) / 2u;
    let rival = element(row_start + middle);
    if select(precedes(0u, rival, key), !precedes(0u, key, rival), comes_second) {
      low = middle + 1u;
    } else {
      high = middle;
    }
  }
  let place = i32(at - select(0u, params.run_length, comes_second) + low - other);
#for s in STORES
  store_$s(i, place);
#end
}
