// Several small maps and reductions, run in turn by a workgroup for each token. A barrier costs far less than a dispatch.
//
// Defines, where n numbers the stages and s their stores; counts are those of one token:
//   ONE_TOKEN                  whether there is only one
//   STAGES                     how many there are
//   FOLDS_n                    whether it is a reduction; otherwise it is a map
//   ROWS_n, LENGTH_n, LANES_n  a reduction's sizes, and the threads that share a row
//   IS_LONG_n                  whether that is one long row, whose lanes' totals are added up in two rounds
//   STORES_n, COUNT_n_s        a map's stores, and the elements or words of each
//   USES_STORAGE_n             whether it touches a buffer that the chain writes
// Hooks: store_n_s; and for a reduction element_n, identity_n and combine_n

const FIRST_ROUND = 32u;

#for n in STAGES
#if FOLDS_$n
var<workgroup> partial_$n: array<Shared_$n, ROWS_$n * LANES_$n>;
#end
#end

fn run(group: u32, thread: u32) {
  let token = select(group, 0u, ONE_TOKEN == 1u);
#for n in STAGES
#if FOLDS_$n
  {
    let row = thread % ROWS_$n;
    let place = token * ROWS_$n + row;
    let lane = thread / ROWS_$n;
    var total = identity_$n(0u);
    if lane < LANES_$n {
      for (var k = lane; k < params.length_$n; k += LANES_$n) {
        total = combine_$n(0u, total, element_$n(place * LENGTH_$n + k));
      }
      partial_$n[thread] = Shared_$n(total);
    }
    workgroupBarrier();
#if IS_LONG_$n
    if lane < FIRST_ROUND {
      for (var other = FIRST_ROUND; other < LANES_$n; other += FIRST_ROUND) {
        total = combine_$n(0u, total, Value_$n(partial_$n[other + lane]));
      }
      partial_$n[lane] = Shared_$n(total);
    }
    workgroupBarrier();
    const totals = FIRST_ROUND;
#else
    let totals = params.lanes_$n;
#end
    if lane == 0u {
      for (var other = 1u; other < totals; other++) {
        total = combine_$n(0u, total, Value_$n(partial_$n[other * ROWS_$n + row]));
      }
      store_${n}_0(place, total);
    }
  }
#else
#for s in STORES_$n
  for (var i = thread; i < COUNT_${n}_$s; i += THREADS) {
    store_${n}_$s(token * COUNT_${n}_$s + i);
  }
#end
#end
#if USES_STORAGE_$n
  storageBarrier();
#end
  workgroupBarrier();
#end
}
