// Rounds the left operand of a mat-vec to 8 bits, with a scale for each strip. A thread takes two strips. It leaves
// their levels and their factors in three planes of `rounded`, and after those come the rows' sums.
//
// Defines:
//   ROW_SUM  whether it also sums a term along each row; a workgroup then takes a whole row
// Hooks: left, row_sum_term, store_rounded

fn round_packet(packet: u32) {
  let first = rounded_strip(left(32u * packet));
  let second = rounded_strip(left(32u * packet + 16u));
  store_rounded(packet, first.levels);
  store_rounded(params.packets + packet, second.levels);
  store_rounded(2u * params.packets + packet, bitcast<vec4u>(vec4f(first.factors, second.factors)));
}

#if ROW_SUM
var<workgroup> partial: array<f32, THREADS>;

fn run(row: u32, thread: u32) {
  var sums = vec4f();
  for (var packet = row * params.row_packets + thread; packet < (row + 1u) * params.row_packets; packet += THREADS) {
    let terms = row_sum_term(32u * packet);
    round_packet(packet);
#for q in FOUR
    sums += terms[$q] + terms[4 + $q];
#end
  }
  partial[thread] = dot(sums, vec4f(1.0));
  workgroupBarrier();
  if thread < 16u {
    for (var other = thread + 16u; other < THREADS; other += 16u) {
      partial[thread] += partial[other];
    }
  }
  workgroupBarrier();
  if thread == 0u {
    var total = 0.0;
    for (var other = 0u; other < 16u; other++) {
      total += partial[other];
    }
    store_rounded(3u * params.packets + row, vec4u(bitcast<u32>(total)));
  }
}
#else
fn run(group: u32, thread: u32) {
  if group * THREADS + thread < params.packets {
    round_packet(group * THREADS + thread);
  }
}
#end
