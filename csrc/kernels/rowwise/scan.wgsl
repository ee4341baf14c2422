// A team of `lanes` threads scans a row. Each folds its own range, learns the total before it, and walks it again.
//
// Hooks: element, identity, combine, store; and the types Value, and Shared for workgroup memory

var<workgroup> partial: array<Shared, THREADS>;

fn run(group: u32, thread: u32) {
  let lane = thread % params.lanes;
  let row = (group * THREADS + thread) / params.lanes;
  let first = row * params.length + lane * params.range;
  let end = select(first, min(first + params.range, (row + 1u) * params.length), row < params.rows);

  var total = identity(0u);
  for (var i = first; i < end; i++) {
    total = combine(0u, total, element(i));
  }
  partial[thread] = Shared(total);
  workgroupBarrier();

  total = identity(0u);
  for (var before = thread - lane; before < thread; before++) {
    total = combine(0u, total, Value(partial[before]));
  }
  for (var i = first; i < end; i++) {
    total = combine(0u, total, element(i));
    store(i, total);
  }
}
