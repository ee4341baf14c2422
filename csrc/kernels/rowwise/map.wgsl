// Pointwise work, gathers and scatters. A thread does one unit of each store: an element, a word of narrow ones,
// or a run of 4 or 8 floats.
//
// Defines, where s numbers the stores:
//   STORES    how many there are
//   STRIDE_s  the length of the unit if it is a run, or else 1
// Hooks: store_s

fn run(group: u32, thread: u32) {
  let unit = group * THREADS + thread;
#for s in STORES
  if unit < params.units_$s {
    store_$s(STRIDE_$s * unit);
  }
#end
}
