// Turns the left operand of a tiled matmul into f16. A workgroup takes a row, and divides it by its "unit": the power
// of two that brings its largest element to between 2^14 and 2^15.
//
// Defines, beside those of halved_rows.wgsl:
//   ROW_SUM  whether it also sums a term along each row
// Hooks: left, row_sum_term, store_halves, store_factors

fn run(row: u32, thread: u32) {
  let start = row * params.depth;
  var sums = vec4f();
  var bits = vec4u();
  for (var k = 8u * thread; k < params.depth; k += 8u * THREADS) {
    let quads = left(start + k);
    bits = max(bits, max(finite_magnitudes(quads[0]), finite_magnitudes(quads[1])));
#if ROW_SUM
    let terms = row_sum_term(start + k);
    sums += terms[0] + terms[1];
#end
  }
  let totals = row_totals(thread, dot(sums, vec4f(1.0)), max(max(bits.x, bits.y), max(bits.z, bits.w)));
  let unit = unit_for(totals.y, 14u);
  for (var k = 8u * thread; k < params.depth; k += 8u * THREADS) {
    let quads = left(start + k);
    let halves = packed_halves(quads[0] * inverse_of_unit(unit), quads[1] * inverse_of_unit(unit));
    store_halves(item_of_halves(row, k), halves);
  }
  if thread == 0u {
    store_factors(row, vec2u(bitcast<u32>(unit), totals.x));
  }
}
