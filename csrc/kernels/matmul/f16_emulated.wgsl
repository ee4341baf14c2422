// For tests: f16.wgsl in core WGSL.

fn packed_halves(low: vec4f, high: vec4f) -> vec4u {
  return vec4u(f16_bits(low.x), f16_bits(low.z), f16_bits(high.x), f16_bits(high.z)) |
         (vec4u(f16_bits(low.y), f16_bits(low.w), f16_bits(high.y), f16_bits(high.w)) << vec4u(16u));
}
