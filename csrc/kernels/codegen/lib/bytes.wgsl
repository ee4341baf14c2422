// Activations that are rounded to signed bytes, and their products with quantised weights.

struct RoundedStrip {
  levels: vec4u,
  // The scale, and the sum of the rounded values.
  factors: vec2f,
}

// Adding 1.5 * 2^23 rounds a small float to a whole number, which is then in the low bits.
fn rounded_quad(quad: vec4f, inverse_scale: f32) -> u32 {
  let bytes = bitcast<vec4u>(fma(quad, vec4f(inverse_scale), vec4f(0x1.8p23f))) & vec4u(0xffu);
  return bytes.x | (bytes.y << 8u) | (bytes.z << 16u) | (bytes.w << 24u);
}

fn add_byte_dot(sum: i32, x: vec4u, y: vec4u) -> i32 {
  return sum + dot4I8Packed(x.x, y.x) + dot4I8Packed(x.y, y.y) + dot4I8Packed(x.z, y.z) + dot4I8Packed(x.w, y.w);
}

fn byte_dot(x: vec4u, y: vec4u) -> i32 {
  return add_byte_dot(0, x, y);
}

// The largest magnitude, as bits, so that an infinity or a NaN reaches the scale.
fn largest_of_strip(quads: array<vec4f, 4>) -> u32 {
  let bits = max(max(bitcast<vec4u>(abs(quads[0])), bitcast<vec4u>(abs(quads[1]))),
                 max(bitcast<vec4u>(abs(quads[2])), bitcast<vec4u>(abs(quads[3]))));
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn rounded_up_to(quads: array<vec4f, 4>, bits: u32) -> RoundedStrip {
  let largest = bitcast<f32>(bits);
  let inverse = 127.0 / clamp(largest, 0x1p-100f, 0x1p126f);
  let levels = vec4u(rounded_quad(quads[0], inverse), rounded_quad(quads[1], inverse),
                     rounded_quad(quads[2], inverse), rounded_quad(quads[3], inverse));
  let scale = largest * (1.0 / 127.0);
  return RoundedStrip(levels, vec2f(scale, scale * f32(byte_dot(levels, vec4u(0x01010101u)))));
}

fn rounded_strip(quads: array<vec4f, 4>) -> RoundedStrip {
  return rounded_up_to(quads, largest_of_strip(quads));
}

// The levels less their zero. Only those around 128 use their top bit, so no byte carries into the next.
fn signed_levels(strip: Strip) -> vec4u {
  return (strip.levels + (128u - u32(strip.zero)) * 0x01010101u) ^ vec4u(0x80808080u);
}

// Adds the product of a strip of weights with a rounded one, if it `counts`.
fn add_byte_product(sum: f32, strip: Strip, levels: vec4u, factors: vec2f, counts: bool) -> f32 {
  // Only levels around 128 use their top bit.
  let is_wide = strip.zero == 128.0;
  let whole = byte_dot(select(strip.levels, strip.levels ^ vec4u(0x80808080u), is_wide), levels);
  let own = select(vec2f(), vec2f(strip.scale, strip.offset - strip.scale * select(strip.zero, 0.0, is_wide)), counts);
  return fma(f32(whole) * factors.x, own.x, fma(own.y, factors.y, sum));
}
