// NaN, infinity and the 16-bit formats, through their bits: WGSL promises none of them.

fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn is_finite(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u;
}

fn is_minus_infinity(x: f32) -> bool {
  return bitcast<u32>(x) == 0xff800000u;
}

fn ordered(x: f32, y: f32) -> bool {
  return !(is_nan(x) || is_nan(y));
}

// A variable, because a constant expression may not be infinite.
fn infinity() -> f32 {
  var bits = 0x7f800000u;
  return bitcast<f32>(bits);
}

fn not_a_number() -> f32 {
  var bits = 0x7fc00000u;
  return bitcast<f32>(bits);
}

fn with_sign_of(magnitude: f32, x: f32) -> f32 {
  return bitcast<f32>((bitcast<u32>(magnitude) & 0x7fffffffu) | (bitcast<u32>(x) & 0x80000000u));
}

// Orders as x does, with both zeros equal and subnormals apart from them.
fn order_key(x: f32) -> i32 {
  let bits = bitcast<i32>(x);
  return select(bits, -(bits & 0x7fffffff), bits < 0);
}

// These two may drop a NaN.
fn larger(x: f32, y: f32) -> f32 {
  return max(x, y);
}

fn smaller(x: f32, y: f32) -> f32 {
  return min(x, y);
}

fn bf16_bits(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

// pack2x16float may round toward zero, and is undefined past the range of f16.
fn f16_bits(x: f32) -> u32 {
  let magnitude = bitcast<u32>(x) & 0x7fffffffu;
  var half = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
  if magnitude < 0x38800000u {
    half = u32(round(abs(x) * 16777216.0));
  }
  half = select(min(half, 0x7c00u), 0x7e00u, is_nan(x));
  return half | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn halves_from_bits(word: u32) -> vec2f {
  let halves = vec2u(word, word >> 16u);
  let magnitudes = halves & vec2u(0x7fffu);
  let bias = select(vec2u(0x38000000u), vec2u(0x70000000u), magnitudes >= vec2u(0x7c00u));
  let normal = (magnitudes << vec2u(13u)) + bias;
  let subnormal = bitcast<vec2u>(vec2f(magnitudes) * 0x1p-24f);
  return bitcast<vec2f>(select(normal, subnormal, magnitudes < vec2u(0x400u)) | ((halves >> vec2u(15u)) << vec2u(31u)));
}

fn unpack_halves(word: u32) -> vec2f {
  return unpack2x16float(word);
}

fn round_to_bf16(x: f32) -> f32 {
  return bitcast<f32>(bf16_bits(x) << 16u);
}

fn round_to_f16(x: f32) -> f32 {
  return unpack_halves(f16_bits(x)).x;
}
