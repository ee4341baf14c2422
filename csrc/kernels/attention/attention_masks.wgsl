// The score of a key that is not seen, and the least of one that is. Both are finite: WGSL promises no infinity.
const HIDDEN = -0x1.fffffep127f;
const LOWEST = -0x1.fffffcp127f;

fn masked(score: f32, bias: f32) -> f32 {
  let bounded = select(bias, LOWEST, bitcast<u32>(bias) == bitcast<u32>(HIDDEN));
  return select(score + bounded, HIDDEN, is_minus_infinity(bias));
}
