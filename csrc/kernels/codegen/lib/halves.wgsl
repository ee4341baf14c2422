// Operands on their way into subgroup matrices, which hold f16.

fn largest_of(quad: vec4f) -> f32 {
  return max(max(abs(quad.x), abs(quad.y)), max(abs(quad.z), abs(quad.w)));
}

// Whether values whose largest magnitude is this would overflow f16, or all fall among its subnormals.
fn escapes_f16(largest: vec4f) -> bool {
  return any((largest > vec4f(65504.0)) | ((largest < vec4f(0x1p-14f)) & (largest > vec4f())));
}

// As bits, which are in the same order. Infinities and NaN count as 0.
fn finite_magnitudes(quad: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(quad) & vec4u(0x7fffffffu);
  return select(vec4u(), bits, bits < vec4u(0x7f800000u));
}

// The power of two of which a magnitude with these bits holds 2^exponent, and less than twice that. It is a normal
// number, and so is its inverse.
fn unit_for(bits: u32, exponent: u32) -> f32 {
  return bitcast<f32>((max(bits >> 23u, exponent + 1u) - exponent) << 23u);
}

fn inverse_of_unit(unit: f32) -> f32 {
  return bitcast<f32>(0x7f000000u - bitcast<u32>(unit));
}
