// For GPUs whose unpack2x16float flushes subnormals, or loses infinities and NaN.

fn unpack_halves(word: u32) -> vec2f {
  return halves_from_bits(word);
}

fn small_levels(word: u32) -> vec4f {
  return vec4f((vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu));
}

const LEVEL_UNIT = 1.0f;
