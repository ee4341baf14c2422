// A team of `lanes` threads scans a row. Each folds its own range, learns the total before it, and walks it again.
//
// Hooks: element, identity, combine, store; and the types Value, and Shared for workgroup memory

// The total before a thread is folded from whole runs of this many threads, and then from its own run.
const RUN = 16u;

var<workgroup> partial: array<Shared, THREADS>;
var<workgroup> runs: array<Shared, THREADS / RUN>;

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

  var within = identity(0u);
  for (var before = thread - lane % RUN; before < thread; before++) {
    within = combine(0u, within, Value(partial[before]));
  }
  if lane % RUN == RUN - 1u {
    runs[thread / RUN] = Shared(combine(0u, within, total));
  }
  workgroupBarrier();

  total = identity(0u);
  for (var before = (thread - lane) / RUN; before < thread / RUN; before++) {
    total = combine(0u, total, Value(runs[before]));
  }
  total = combine(0u, total, within);
  for (var i = first; i < end; i++) {
    total = combine(0u, total, element(i));
    store(i, total);
  }
}
