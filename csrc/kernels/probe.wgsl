// Tries what the fast variants take on trust. The inputs are parameters, so that no compiler can work the answers out.

fn input(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}

fn run(group: u32, thread: u32) {
  var wrong = 0u;

  // Every f16 but the NaNs converts to the same bits by both ways.
  for (var half = thread + params.zero; half < 0x10000u; half += THREADS) {
    let word = half | ((half ^ 0x8000u) << 16u);
    let found = unpack_halves(word);
    let expected = halves_from_bits(word);
    let same = select(all(bitcast<vec2u>(found) == bitcast<vec2u>(expected)), is_nan(found.x) && is_nan(found.y),
                      is_nan(expected.x));
    wrong |= select(WRONG_HALVES, 0u, same);
  }

  let infinite = input(params.infinity);
  let divisor = f32(2u * thread + 3u + params.zero);
  let quotient = f32(thread * 37u + 5u);
  let is_right = divide(quotient * divisor, divisor) == quotient && bitcast<u32>(divide(divisor, infinite)) == 0u &&
                 is_minus_infinity(divide(-divisor, input(params.zero))) &&
                 bitcast<u32>(exponential(-infinite - divisor)) == 0u && !is_finite(exponential(infinite)) &&
                 is_nan(exponential(input(params.infinity + 1u))) && larger(-infinite, divisor) == divisor &&
                 smaller(infinite, divisor) == divisor;
  // The square's low bits are lost unless the fma rounds only once.
  let near_one = input(0x3f800001u + params.zero);
  let residual = fma(near_one, near_one, -input(0x3f800002u + params.zero));
  wrong |= select(WRONG_MATH, 0u, is_right && residual == 0x1p-46f);

#for step in SHUFFLES
  wrong |= select(WRONG_SHUFFLE << ${step}u, 0u, subgroupShuffleXor(thread, 1u << ${step}u) == (thread ^ (1u << ${step}u)));
#end
  store(thread, i32(wrong));
}
