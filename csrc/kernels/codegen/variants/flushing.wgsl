// For tests: the built-in function as WGSL allows it to be, with subnormals flushed to zero.

fn unpack2x16float(word: u32) -> vec2f {
  let is_subnormal = (vec2u(word, word >> 16u) & vec2u(0x7c00u)) == vec2u();
  return select(halves_from_bits(word), vec2f(), is_subnormal);
}
