// For tests: f16.wgsl in core WGSL.

fn packed_halves(low: vec4f, high: vec4f) -> vec4u {
  return vec4u(f16_bits(low.x), f16_bits(low.z), f16_bits(high.x), f16_bits(high.z)) |
         (vec4u(f16_bits(low.y), f16_bits(low.w), f16_bits(high.y), f16_bits(high.w)) << vec4u(16u));
}

fn strip_halves(strip: Strip, words: vec2u, factor: f32) -> vec4u {
  let own = Strip(words.xyxy, strip.zero, strip.scale * factor, strip.offset * factor, strip.holds_floats);
  return packed_halves(strip_quad(own, 0u).xzyw, strip_quad(own, 1u).xzyw);
}

fn with_middles_swapped(item: vec4u) -> vec4u {
  let low = (item.xz & vec2u(0xffffu)) | (item.yw << vec2u(16u));
  let high = (item.xz >> vec2u(16u)) | (item.yw & vec2u(0xffff0000u));
  return vec4u(low.x, high.x, low.y, high.y);
}
