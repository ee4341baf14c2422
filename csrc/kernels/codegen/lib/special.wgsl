// Relatives of the error function and the gamma function.

// Laplace's continued fraction keeps its digits in the tail, where 1 - erf(x) has none.
fn complementary_error(x: f32) -> f32 {
  if is_nan(x) || x < 1.0 {
    return 1.0 - error_function(x);
  }
  let bounded = min(x, 11.0);
  var fraction = bounded;
  for (var k = 60.0; k > 0.0; k -= 1.0) {
    fraction = bounded + 0.5 * k / fraction;
  }
  return 0.5641896 * exponential(-bounded * bounded) / fraction;
}

// Winitzki's approximation, and then Newton's method.
fn inverse_error(y: f32) -> f32 {
  let size = abs(y);
  if is_nan(y) || size >= 1.0 {
    return select(not_a_number(), with_sign_of(infinity(), y), !is_nan(y) && size == 1.0);
  }
  let gap = log_one_plus(-size) + log_one_plus(size);
  let middle = 4.330747 + 0.5 * gap;
  var x = select(sqrt(max(sqrt(middle * middle - gap / 0.147) - middle, 0.0)), 0.8862269 * size, size < 0.1);
  for (var i = 0; i < 3; i++) {
    let excess = select(error_function(x) - size, (1.0 - size) - complementary_error(x), x >= 1.0);
    x -= 0.8862269 * excess * exponential(x * x);
  }
  return with_sign_of(x, y);
}

// Stirling's series from 8 on, the recurrence up to there, and reflection below zero.
fn log_gamma(x: f32) -> f32 {
  if !is_finite(x) || (x <= 0.0 && floor(x) == x) {
    return select(infinity(), x, is_nan(x));
  }
  var z = select(x, 1.0 - x, x < 0.0);
  var product = 1.0;
  for (var i = 0; i < 8 && z < 8.0; i++) {
    product *= z;
    z += 1.0;
  }
  let series = (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / (1260.0 * z * z)) / (z * z)) / z;
  let value = (z - 0.5) * (logarithm(z) - 1.0) + 0.41893853 + series - logarithm(product);
  if x < 0.0 {
    return logarithm(3.1415927 / abs(sine(3.1415927 * (x - round(x))))) - value;
  }
  return select(value, 0.0, x == 1.0 || x == 2.0);
}

fn log_gamma_slope(x: f32) -> f32 {
  if is_nan(x) || (x <= 0.0 && floor(x) == x) {
    return select(not_a_number(), with_sign_of(infinity(), bitcast<f32>(~bitcast<u32>(x))), !is_nan(x) && x == 0.0);
  }
  var z = select(x, 1.0 - x, x < 0.0);
  var steps = 0.0;
  for (var i = 0; i < 8 && z < 8.0; i++) {
    steps += 1.0 / z;
    z += 1.0;
  }
  let value = logarithm(z) - 0.5 / z - (1.0 / 12.0 - (1.0 / 120.0 - 1.0 / (252.0 * z * z)) / (z * z)) / (z * z) - steps;
  let turn = 3.1415927 * (x - round(x));
  return select(value, value - 3.1415927 * cosine(turn) / sine(turn), x < 0.0);
}
