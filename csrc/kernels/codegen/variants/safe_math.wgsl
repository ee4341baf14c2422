// For compilers that split or reorder an fma, or assume that no value is infinite. They leave integers alone.

// The GPU's estimate of the significands' quotient is off by a few units, which the exact remainder mends.
fn divide(x: f32, y: f32) -> f32 {
  let bits = vec2u(bitcast<u32>(x), bitcast<u32>(y));
  let sign = (bits.x ^ bits.y) & 0x80000000u;
  let magnitudes = bits & vec2u(0x7fffffffu);
  let is_zero = magnitudes < vec2u(0x800000u);
  let is_infinite = magnitudes == vec2u(0x7f800000u);
  let significands = (bits & vec2u(0x7fffffu)) | vec2u(0x800000u);
  let divisor = significands.y;
  let doubling = u32(significands.x < divisor);
  let dividend = significands.x << doubling;
  let estimate = u32(f32(dividend) / f32(divisor) * 8388608.0);
  let rest = (dividend << 23u) - estimate * divisor;
  let quotient = estimate + (2u * rest + 33u * divisor) / (2u * divisor) - 16u;
  let exponent = i32(magnitudes.x >> 23u) - i32(magnitudes.y >> 23u) - i32(doubling) + 126;
  var magnitude = min((u32(clamp(exponent, 0, 254)) << 23u) + quotient, 0x7f800000u);
  magnitude = select(magnitude, 0u, is_zero.x || is_infinite.y || (exponent < 0 && !is_infinite.x && !is_zero.y));
  magnitude = select(magnitude, 0x7f800000u, is_infinite.x || is_zero.y);
  return bitcast<f32>(select(sign | magnitude, 0x7fc00000u, !ordered(x, y) || all(is_zero) || all(is_infinite)));
}

fn softmax_weight(x: f32) -> f32 {
  return exponential(x);
}

fn exponential(x: f32) -> f32 {
  let key = order_key(x);
  var bits = select(bitcast<u32>(exp(x)), 0u, key < order_key(-104.0));
  bits = select(bits, 0x7f800000u, key > order_key(88.72284));
  return bitcast<f32>(select(bits, 0x7fc00000u, is_nan(x)));
}

fn larger(x: f32, y: f32) -> f32 {
  return bitcast<f32>(select(bitcast<u32>(x), bitcast<u32>(y), order_key(x) < order_key(y)));
}

fn smaller(x: f32, y: f32) -> f32 {
  return bitcast<f32>(select(bitcast<u32>(x), bitcast<u32>(y), order_key(y) < order_key(x)));
}
