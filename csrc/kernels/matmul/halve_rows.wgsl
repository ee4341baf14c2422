// Turns the left operand of a tiled matmul into f16. A workgroup takes a row, and divides it by its "unit": the power
// of two that brings its largest element to between 2^14 and 2^15.
//
// Defines, beside those of halved_rows.wgsl:
//   ROW_SUM  whether it also sums a term along each row
//   HELD     the packets that a thread loads at once, and keeps; it reads any others twice
// Hooks: left, row_sum_term, store_halves, store_factors

fn largest_bits(quads: array<vec4f, 2>) -> vec4u {
  return max(finite_magnitudes(quads[0]), finite_magnitudes(quads[1]));
}

fn store_packet(row: u32, k: u32, quads: array<vec4f, 2>, unit: f32) {
  store_halves(item_of_halves(row, k), packed_halves(quads[0] * inverse_of_unit(unit), quads[1] * inverse_of_unit(unit)));
}

fn run(row: u32, thread: u32) {
  let start = row * params.depth;
  var sums = vec4f();
  var bits = vec4u();
#for h in HELD
  let k_$h = 8u * (thread + ${h}u * THREADS);
  let held_$h = left(start + min(k_$h, params.depth - 8u));
#if ROW_SUM
  let terms_$h = row_sum_term(start + min(k_$h, params.depth - 8u));
#end
#end
#for h in HELD
  bits = max(bits, largest_bits(held_$h));
#if ROW_SUM
  sums += select(vec4f(), terms_$h[0] + terms_$h[1], k_$h < params.depth);
#end
#end
  for (var k = 8u * (thread + HELD * THREADS); k < params.depth; k += 8u * THREADS) {
    bits = max(bits, largest_bits(left(start + k)));
#if ROW_SUM
    let terms = row_sum_term(start + k);
    sums += terms[0] + terms[1];
#end
  }
  let totals = row_totals(thread, dot(sums, vec4f(1.0)), max(max(bits.x, bits.y), max(bits.z, bits.w)));
  let unit = unit_for(totals.y, 14u);
#for h in HELD
  if k_$h < params.depth {
    store_packet(row, k_$h, held_$h, unit);
  }
#end
  for (var k = 8u * (thread + HELD * THREADS); k < params.depth; k += 8u * THREADS) {
    store_packet(row, k, left(start + k), unit);
  }
  if thread == 0u {
    store_factors(row, vec2u(bitcast<u32>(unit), totals.x));
  }
}
