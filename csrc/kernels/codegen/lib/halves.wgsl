// Operands on their way into subgroup matrices, which hold f16.

fn largest_of(quad: vec4f) -> f32 {
  return max(max(abs(quad.x), abs(quad.y)), max(abs(quad.z), abs(quad.w)));
}

// Whether values whose largest magnitude is this would overflow f16, or all fall among its subnormals.
fn escapes_f16(largest: vec4f) -> bool {
  return any((largest > vec4f(65504.0)) | ((largest < vec4f(0x1p-14f)) & (largest > vec4f())));
}
