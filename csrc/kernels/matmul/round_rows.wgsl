// Rounds the left operand of a matmul to 8 bits, with a scale for each strip. A thread takes two strips. It leaves
// their levels and their factors in three planes of `rounded`, and after those come the rows' sums.
//
// Defines:
//   ROW_SUM    whether it also sums a term along each row; a workgroup then takes a whole row
//   ONE_SCALE  whether the two strips get the same scale
// Hooks: left, row_sum_term, store_rounded

fn round_packet(packet: u32) {
  let strips = array(left(32u * packet), left(32u * packet + 16u));
  let own = vec2u(largest_of_strip(strips[0]), largest_of_strip(strips[1]));
  let largest = select(own, max(own, own.yx), ONE_SCALE == 1u);
  let first = rounded_up_to(strips[0], largest.x);
  let second = rounded_up_to(strips[1], largest.y);
  store_rounded(packet, first.levels);
  store_rounded(params.packets + packet, second.levels);
  store_rounded(2u * params.packets + packet, bitcast<vec4u>(vec4f(first.factors, second.factors)));
}

#if ROW_SUM
fn run(row: u32, thread: u32) {
  var sums = vec4f();
  for (var packet = row * params.row_packets + thread; packet < (row + 1u) * params.row_packets; packet += THREADS) {
    let terms = row_sum_term(32u * packet);
    round_packet(packet);
#for q in FOUR
    sums += terms[$q] + terms[4 + $q];
#end
  }
  let total = row_totals(thread, dot(sums, vec4f(1.0)), 0u).x;
  if thread == 0u {
    store_rounded(3u * params.packets + row, vec4u(total));
  }
}
#else
fn run(group: u32, thread: u32) {
  if group * THREADS + thread < params.packets {
    round_packet(group * THREADS + thread);
  }
}
#end
