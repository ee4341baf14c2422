// A team of `lanes` threads folds one chunk of one row. Neighbouring teams take neighbouring rows, so that teams of one
// still read together when the rows are interleaved in memory.
//
// Defines:
//   TEAMS  whether a team may have more than one thread
// Hooks: element, identity, combine, store; and the types Value, and Shared for workgroup memory

#if TEAMS
var<workgroup> partial: array<Shared, THREADS>;
#end

fn run(group: u32, thread: u32) {
  let lane = thread % params.lanes;
  let team = (group * THREADS + thread) / params.lanes;
  let row = team % params.rows;
  let chunk = team / params.rows;

  var total = identity(0u);
  let end = min((chunk + 1u) * params.chunk_length, params.length);
  for (var k = chunk * params.chunk_length + lane; k < end; k += params.lanes) {
    total = combine(0u, total, element(row * params.length + k));
  }

#if TEAMS
  for (var half = params.lanes / 2u; half > 0u; half /= 2u) {
    if lane >= half && lane < 2u * half {
      partial[thread] = Shared(total);
    }
    workgroupBarrier();
    if lane < half {
      total = combine(0u, total, Value(partial[thread + half]));
    }
  }
#end
  if lane == 0u && chunk < params.chunks {
    store(row * params.chunks + chunk, total);
  }
}
