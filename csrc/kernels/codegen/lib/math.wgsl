// Float functions that WGSL lacks, or leaves undefined for arguments that PyTorch defines.

// GPUs multiply by a reciprocal; one correction makes exact quotients exact.
fn divide(x: f32, y: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(y) > 8e37);
  let quotient = (x * scale) / (y * scale);
  let corrected = quotient + fma(-quotient, y, x) / y;
  return select(quotient, corrected, is_finite(corrected) && quotient != 0.0);
}

// Long division of the significands: x - y * trunc(x / y) loses every digit when the quotient is large.
fn trunc_mod(x: f32, y: f32) -> f32 {
  let x_bits = bitcast<u32>(x) & 0x7fffffffu;
  let y_bits = bitcast<u32>(y) & 0x7fffffffu;
  if !is_finite(x) || is_nan(y) || y_bits == 0u {
    return not_a_number();
  }
  if x_bits < y_bits {
    return x;
  }
  let divisor = (y_bits & 0x7fffffu) | 0x800000u;
  var rest = ((x_bits & 0x7fffffu) | 0x800000u) % divisor;
  for (var left = (x_bits >> 23u) - (y_bits >> 23u); left > 0u; left -= min(left, 8u)) {
    rest = (rest << min(left, 8u)) % divisor;
  }
  return with_sign_of(f32(rest) / 8388608.0 * bitcast<f32>(y_bits & 0x7f800000u), x);
}

fn floor_mod(x: f32, y: f32) -> f32 {
  let rest = trunc_mod(x, y);
  return select(rest, rest + y, rest != 0.0 && (rest < 0.0) != (y < 0.0));
}

fn floor_div(x: f32, y: f32) -> f32 {
  if y == 0.0 {
    return x / y;
  }
  let rest = trunc_mod(x, y);
  let quotient = round(divide(x - rest, y));
  return select(quotient, quotient - 1.0, rest != 0.0 && (rest < 0.0) != (y < 0.0));
}

fn exponential(x: f32) -> f32 {
  return select(select(select(exp(x), 0.0, x < -104.0), infinity(), x > 88.72284), x, is_nan(x));
}

// The exponential of a score less a reference near the largest, which cannot overflow. A NaN stays one. NVIDIA's
// driver would turn a limit on `x` itself into a `max`, which drops it.
fn softmax_weight(x: f32) -> f32 {
  return select(exp(x), 0.0, x < -104.0);
}

fn exp_minus_one(x: f32) -> f32 {
  let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x / 5040.0));
  let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail));
  return select(exponential(x) - 1.0, series, abs(x) < 0.35);
}

// 2 atanh(x / (2 + x)). The built-in log has only an absolute error bound near 1.
fn log_series(x: f32) -> f32 {
  let s = x / (2.0 + x);
  let z = s * s;
  return 2.0 * s * (1.0 + z * (1.0 / 3.0 + z * (0.2 + z * (1.0 / 7.0 + z / 9.0))));
}

fn logarithm(x: f32) -> f32 {
  if is_nan(x) || x < 0.0 {
    return not_a_number();
  }
  if x == 0.0 || !is_finite(x) {
    return select(x, -infinity(), x == 0.0);
  }
  return select(log(x), log_series(x - 1.0), abs(x - 1.0) < 0.35);
}

fn log_one_plus(x: f32) -> f32 {
  return select(logarithm(1.0 + x), log_series(x), abs(x) < 0.35);
}

fn hyperbolic_tangent(x: f32) -> f32 {
  let e = exp_minus_one(-2.0 * abs(x));
  return with_sign_of(e / (e + 2.0), x);
}

// The Maclaurin series near zero, and Abramowitz and Stegun's formula 7.1.26 elsewhere.
fn error_function(x: f32) -> f32 {
  let z = x * x;
  let series = 1.1283792 * x * (1.0 + z * (-1.0 / 3.0 + z * (0.1 + z * (-1.0 / 42.0 + z * (1.0 / 216.0 - z / 1320.0)))));
  let t = 1.0 / (1.0 + 0.3275911 * abs(x));
  let tail = t * (0.2548296 + t * (-0.28449674 + t * (1.4214137 + t * (-1.453152 + t * 1.0614054))));
  return select(with_sign_of(1.0 - tail * exponential(-z), x), series, abs(x) < 0.5);
}

fn power(x: f32, y: f32) -> f32 {
  if (!is_nan(y) && y == 0.0) || (!is_nan(x) && x == 1.0) {
    return 1.0;
  }
  let whole = floor(y) == y;
  if !ordered(x, y) || (x < 0.0 && is_finite(x) && !whole) {
    return not_a_number();
  }
  var magnitude = 1.0;
  if whole && abs(y) <= 64.0 {
    var base = abs(x);
    for (var bits = u32(abs(y)); bits != 0u; bits >>= 1u) {
      magnitude *= select(1.0, base, (bits & 1u) != 0u);
      base *= base;
    }
    magnitude = select(magnitude, divide(1.0, magnitude), y < 0.0);
  } else if abs(x) != 1.0 {
    magnitude = exponential(y * logarithm(abs(x)));
  }
  return select(magnitude, with_sign_of(magnitude, x), whole && floor(y / 2.0) != y / 2.0);
}

fn angle(y: f32, x: f32) -> f32 {
  if !ordered(x, y) {
    return not_a_number();
  }
  let longer = larger(abs(x), abs(y));
  let ratio = select(select(divide(smaller(abs(x), abs(y)), longer), 1.0, abs(x) == abs(y)), 0.0, longer == 0.0);
  // Past tan(pi / 8), measuring from the diagonal keeps the series short.
  let far = ratio > 0.41421357;
  let t = select(ratio, (ratio - 1.0) / (ratio + 1.0), far);
  let z = t * t;
  let tail = 1.0 / 9.0 + z * (-1.0 / 11.0 + z * (1.0 / 13.0 - z / 15.0));
  var turn = t * (1.0 + z * (-1.0 / 3.0 + z * (0.2 + z * (-1.0 / 7.0 + z * tail)))) + select(0.0, 0.7853982, far);
  turn = select(turn, 1.5707964 - turn, abs(y) > abs(x));
  return with_sign_of(select(turn, 3.1415927 - turn, bitcast<i32>(x) < 0), y);
}

// Word k of 1 / (2 pi), where word 2 is the first after the binary point.
fn turn_word(k: u32) -> u32 {
  var words = array(0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
  return words[k];
}

fn turn_bits(start: u32) -> u32 {
  let shift = start % 32u;
  return (turn_word(start / 32u) << shift) | ((turn_word(start / 32u + 1u) >> 1u) >> (31u - shift));
}

// The sine of |x| plus some quarter turns. The built-in is accurate only up to pi, and rotary positions go far past it.
// The reduction is in integers, which no compiler may reassociate.
fn shifted_sine(x: f32, quarters: u32) -> f32 {
  var rest = abs(x);
  var quadrant = quarters;
  if rest > 0.7853982 {
    let bits = bitcast<u32>(rest);
    let start = (bits >> 23u) - 86u;
    let turns = mul64(vec2u((bits & 0x7fffffu) | 0x800000u, 0u), vec2u(turn_bits(start + 32u), turn_bits(start)));
    let nearest = (turns.y + 0x20000000u) >> 30u;
    quadrant += nearest;
    rest = (f32(i32(turns.y - (nearest << 30u))) + f32(turns.x) * 0x1p-32f) * (6.283185307179586 * 0x1p-32);
  }
  let z = rest * rest;
  let odd = rest + rest * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0)));
  let even = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40320.0 - z / 3628800.0))));
  let value = select(odd, even, (quadrant & 1u) != 0u);
  return select(not_a_number(), select(value, -value, (quadrant & 2u) != 0u), is_finite(x));
}

fn sine(x: f32) -> f32 {
  return shifted_sine(x, (bitcast<u32>(x) >> 31u) * 2u);
}

fn cosine(x: f32) -> f32 {
  return shifted_sine(x, 1u);
}
