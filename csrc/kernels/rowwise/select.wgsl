// A workgroup finds a row's largest keys by radix selection: a histogram of each byte in turn gives that byte of the
// smallest key that is kept. Each thread then counts the kept keys of its own range, and stores them in order.
//
// Hooks: element, store

const BINS = 256u;
// Sums over bins and over threads go by runs of this many.
const RUN = 32u;

var<workgroup> histogram: array<atomic<u32>, BINS>;
var<workgroup> bin_runs: array<u32, BINS / RUN>;
// The bytes of the threshold that are known, and how many of the keys that start so are kept.
var<workgroup> found: vec2u;
// Counts of keys above the threshold, and equal to it.
var<workgroup> counts: array<vec2u, THREADS>;
var<workgroup> count_runs: array<vec2u, THREADS / RUN>;

fn unsigned_key(i: u32) -> u32 {
  return bitcast<u32>(element(i)) ^ 0x80000000u;
}

// Neighbours often share their leading bytes, so a thread adds a streak at once, and few wait for one bin.
fn count_bytes(start: u32, thread: u32, shift: u32, prefix: u32) {
  var bin = 0u;
  var streak = 0u;
  for (var k = thread; k < params.length; k += THREADS) {
    let rest = (unsigned_key(start + k) ^ prefix) >> shift;
    if rest < BINS {
      if rest != bin && streak > 0u {
        atomicAdd(&histogram[bin], streak);
        streak = 0u;
      }
      bin = rest;
      streak++;
    }
  }
  if streak > 0u {
    atomicAdd(&histogram[bin], streak);
  }
}

fn run(group: u32, thread: u32) {
  let start = group * params.length;
  var threshold = vec2u(0u, params.kept);
  for (var byte = 0u; byte < 4u; byte++) {
    let shift = 24u - 8u * byte;
    if thread < BINS {
      atomicStore(&histogram[thread], 0u);
    }
    workgroupBarrier();
    count_bytes(start, thread, shift, threshold.x);
    workgroupBarrier();
    var own = 0u;
    var above = 0u;
    if thread < BINS {
      own = atomicLoad(&histogram[thread]);
      for (var bin = thread + 1u; bin % RUN != 0u; bin++) {
        above += atomicLoad(&histogram[bin]);
      }
      if thread % RUN == 0u {
        bin_runs[thread / RUN] = above + own;
      }
    }
    workgroupBarrier();
    if thread < BINS {
      for (var later = thread / RUN + 1u; later < BINS / RUN; later++) {
        above += bin_runs[later];
      }
      if above < threshold.y && threshold.y <= above + own {
        found = vec2u(threshold.x | (thread << shift), threshold.y - above);
      }
    }
    workgroupBarrier();
    threshold = found;
  }

  let first = start + min(thread * params.range, params.length);
  let end = min(first + params.range, start + params.length);
  var own = vec2u();
  for (var i = first; i < end; i++) {
    let key = unsigned_key(i);
    own += vec2u(u32(key > threshold.x), u32(key == threshold.x));
  }
  counts[thread] = own;
  workgroupBarrier();
  var before = vec2u();
  for (var other = thread - thread % RUN; other < thread; other++) {
    before += counts[other];
  }
  if thread % RUN == RUN - 1u {
    count_runs[thread / RUN] = before + own;
  }
  workgroupBarrier();
  for (var earlier = 0u; earlier < thread / RUN; earlier++) {
    before += count_runs[earlier];
  }
  for (var i = first; i < end; i++) {
    let key = unsigned_key(i);
    if key > threshold.x || (key == threshold.x && before.y < threshold.y) {
      store(i, i32(before.x + min(before.y, threshold.y)));
    }
    before += vec2u(u32(key > threshold.x), u32(key == threshold.x));
  }
}
