// 64-bit integers as (low, high) words. Division works on magnitudes: some drivers get signed % wrong.

fn widen(x: i32) -> vec2u {
  return vec2u(u32(x), u32(x >> 31u));
}

fn negative64(x: vec2u) -> bool {
  return i32(x.y) < 0;
}

fn add64(x: vec2u, y: vec2u) -> vec2u {
  let low = x.x + y.x;
  return vec2u(low, x.y + y.y + u32(low < x.x));
}

fn neg64(x: vec2u) -> vec2u {
  return add64(~x, vec2u(1u, 0u));
}

fn abs64(x: vec2u) -> vec2u {
  return select(x, neg64(x), negative64(x));
}

fn less64(x: vec2u, y: vec2u) -> bool {
  return select(i32(x.y) < i32(y.y), x.x < y.x, x.y == y.y);
}

fn mul64(x: vec2u, y: vec2u) -> vec2u {
  let a = vec2u(x.x & 0xffffu, x.x >> 16u);
  let b = vec2u(y.x & 0xffffu, y.x >> 16u);
  let middle = a.y * b.x + ((a.x * b.x) >> 16u);
  let carry = (a.x * b.y + (middle & 0xffffu)) >> 16u;
  return vec2u(x.x * y.x, a.y * b.y + (middle >> 16u) + carry + x.x * y.y + x.y * y.x);
}

fn shift_left64(x: vec2u, by: vec2u) -> vec2u {
  let n = by.x % 32u;
  let near = vec2u(x.x << n, (x.y << n) | ((x.x >> 1u) >> (31u - n)));
  return select(select(near, vec2u(0u, near.x), by.x >= 32u), vec2u(), by.y != 0u || by.x >= 64u);
}

fn shift_right64(x: vec2u, by: vec2u) -> vec2u {
  let count = select(min(by.x, 63u), 63u, by.y != 0u);
  let n = count % 32u;
  let high = i32(x.y) >> n;
  return select(vec2u((x.x >> n) | ((x.y << 1u) << (31u - n)), u32(high)), widen(high), count >= 32u);
}

fn trunc_div32(x: i32, y: i32) -> i32 {
  required(y != 0, DIVISION_BY_ZERO);
  let quotient = i32(u32(abs(x)) / u32(abs(y)));
  return select(quotient, -quotient, (x < 0) != (y < 0));
}

fn floor_div32(x: i32, y: i32) -> i32 {
  let quotient = trunc_div32(x, y);
  return quotient - i32((x < 0) != (y < 0) && quotient * y != x);
}

fn trunc_div64(x: vec2u, y: vec2u) -> vec2u {
  required(any(y != vec2u()), DIVISION_BY_ZERO);
  let divisor = abs64(y);
  var quotient = abs64(x);
  if (quotient.y | divisor.y) == 0u {
    quotient.x /= divisor.x;
  } else {
    var rest = vec2u();
    for (var bit = 0u; bit < 64u; bit++) {
      rest = add64(rest, rest) | vec2u(quotient.y >> 31u, 0u);
      quotient = add64(quotient, quotient);
      if select(rest.y > divisor.y, rest.x >= divisor.x, rest.y == divisor.y) {
        rest = add64(rest, neg64(divisor));
        quotient.x |= 1u;
      }
    }
  }
  return select(quotient, neg64(quotient), negative64(x) != negative64(y));
}

fn floor_div64(x: vec2u, y: vec2u) -> vec2u {
  let quotient = trunc_div64(x, y);
  return add64(quotient, widen(-i32(negative64(x) != negative64(y) && any(mul64(quotient, y) != x))));
}

fn power64(x: vec2u, y: vec2u) -> vec2u {
  if negative64(y) {
    return select(vec2u(), select(widen(1), x, (y.x & 1u) != 0u), all(abs64(x) == widen(1)));
  }
  var product = widen(1);
  var base = x;
  for (var bits = y; any(bits != vec2u()); bits = shift_right64(bits, widen(1))) {
    product = select(product, mul64(product, base), (bits.x & 1u) != 0u);
    base = mul64(base, base);
  }
  return product;
}

// The bits that are dropped stay as one sticky bit, so the value is rounded only once.
fn i64_to_f32(x: vec2u) -> f32 {
  let magnitude = abs64(x);
  var value = f32(magnitude.x);
  if magnitude.y != 0u {
    let zeros = countLeadingZeros(magnitude.y);
    let top = shift_left64(magnitude, vec2u(zeros, 0u));
    value = f32(top.y | u32(top.x != 0u)) * bitcast<f32>((159u - zeros) << 23u);
  }
  return select(value, -value, negative64(x));
}

fn f32_to_i64(x: f32) -> vec2u {
  if !is_finite(x) || abs(x) >= 0x1p63f {
    return vec2u(0u, 0x80000000u);
  }
  let high = floor(abs(x) * 0x1p-32f);
  let magnitude = vec2u(u32(abs(x) - high * 0x1p32f), u32(high));
  return select(magnitude, neg64(magnitude), x < 0.0);
}
