// Arithmetic in f16, for kernels on subgroup matrices and those that feed them.

fn packed_halves(low: vec4f, high: vec4f) -> vec4u {
  return vec4u(bitcast<vec2u>(vec4<f16>(low)), bitcast<vec2u>(vec4<f16>(high)));
}

// The weights of the first and third bytes of `word`. Under the bits of 1024, a byte is that f16's last places.
fn weight_pair(word: u32, holds_floats: bool, zero: f16, scale: f16, offset: f16) -> vec2<f16> {
  let whole = bitcast<vec2<f16>>((word & 0x00ff00ffu) | 0x64006400u) - zero;
  return fma(select(whole, bitcast<vec2<f16>>(float_pair(word)), holds_floats), vec2(scale), vec2(offset));
}

// Eight weights of a strip, times `factor`. The middle two of each four have changed places.
fn strip_halves(strip: Strip, words: vec2u, factor: f32) -> vec4u {
  let zero = f16(1024.0 + strip.zero);
  let scale = f16(scale_of(strip) * factor);
  let offset = f16(strip.offset * factor);
  let low = vec4(weight_pair(words.x, strip.holds_floats, zero, scale, offset),
                 weight_pair(words.x >> 8u, strip.holds_floats, zero, scale, offset));
  let high = vec4(weight_pair(words.y, strip.holds_floats, zero, scale, offset),
                  weight_pair(words.y >> 8u, strip.holds_floats, zero, scale, offset));
  return vec4u(bitcast<vec2u>(low), bitcast<vec2u>(high));
}

fn with_middles_swapped(item: vec4u) -> vec4u {
  return vec4u(bitcast<vec2u>(bitcast<vec4<f16>>(item.xy).xzyw), bitcast<vec2u>(bitcast<vec4<f16>>(item.zw).xzyw));
}
