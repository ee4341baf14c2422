// Turns the left operand of a tiled matmul into f16. A workgroup takes a row, and divides it by its "unit": the power
// of two that brings its largest element to between 2^14 and 2^15.
//
// Defines:
//   ROW_SUM  whether it also sums a term along each row
// Hooks: left, row_sum_term, store_halves, store_factors

fn run(row: u32, thread: u32) {
  let first = row * params.row_packets + thread;
  let end = (row + 1u) * params.row_packets;
  var sums = vec4f();
  var bits = vec4u();
  for (var packet = first; packet < end; packet += THREADS) {
    let quads = left(8u * packet);
    bits = max(bits, max(finite_magnitudes(quads[0]), finite_magnitudes(quads[1])));
#if ROW_SUM
    let terms = row_sum_term(8u * packet);
    sums += terms[0] + terms[1];
#end
  }
  let totals = row_totals(thread, dot(sums, vec4f(1.0)), max(max(bits.x, bits.y), max(bits.z, bits.w)));
  let unit = unit_for(totals.y, 14u);
  for (var packet = first; packet < end; packet += THREADS) {
    let quads = left(8u * packet);
    store_halves(packet, packed_halves(quads[0] * inverse_of_unit(unit), quads[1] * inverse_of_unit(unit)));
  }
  if thread == 0u {
    store_factors(row, vec2u(bitcast<u32>(unit), totals.x));
  }
}
