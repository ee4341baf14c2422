// For groups of few channels, which would leave a tile all but empty. A thread sums one output, or a split of it.
// Each group is a matmul of the factor, which has a row for each of its output channels, with the windows.
//
// Defines, beside those of windows.wgsl:
//   SUMS_PLACES  whether it is the filters' gradient. Neighbouring threads then take the places in turns.
// Hooks: input, factor, store

fn run(group: u32, thread: u32) {
  let number = group * THREADS + thread;
  if number >= params.count {
    return;
  }
  let output = number / params.splits;
  let row = output / params.columns;
  let column = output % params.columns;
  var sum = 0.0;
  for (var k = number % params.splits; k < params.depth; k += params.splits) {
#if SUMS_PLACES
    let source = source_of(row / params.rows, k, column);
#else
    let source = source_of(row / params.rows, column, k);
#end
    let value = input(select(0u, source.element, source.is_inside));
    sum += select(0.0, value, source.is_inside) * factor(row * params.depth + k);
  }
  store(number, sum);
}
