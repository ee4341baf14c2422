// What every block format decodes to, and the pieces that formats share.

// Sixteen weights, each `scale * (level - zero) + offset`. The levels are bytes.
struct Strip {
  levels: vec4u,
  zero: f32,
  scale: f32,
  offset: f32,
}

// A byte set into the mantissa of a power of two is added to it, which is faster than a conversion.
fn centred_levels(word: u32, zero: f32) -> vec4f {
  let bytes = vec4u(word, word, word >> 16u, word >> 16u) & vec4u(0xffu, 0xff00u, 0xffu, 0xff00u);
  let powers = vec4f(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f);
  return bitcast<vec4f>(bytes | bitcast<vec4u>(powers)) - (powers + zero);
}

fn strip_quad(strip: Strip, quad: u32) -> vec4f {
  let pair = select(strip.levels.xy, strip.levels.zw, quad >= 2u);
  return strip.scale * centred_levels(select(pair.x, pair.y, quad % 2u == 1u), strip.zero) + strip.offset;
}

// The `count` bits of each byte that start at bit `first`.
fn bits_of_bytes(bytes: vec4u, first: u32, count: u32) -> vec4u {
  return (bytes >> vec4u(first)) & vec4u(((1u << count) - 1u) * 0x01010101u);
}

// Each of the low 16 bits, as the fifth bit of a byte.
fn fifth_bits(bits: u32) -> vec4u {
  return (((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) * 0x02040810u) & vec4u(0x10101010u);
}

// The 6-bit scale and minimum of one eighth of a Q4_K or Q5_K block, times the block's own.
fn sub_block_factors(head: vec4u, eighth: u32) -> vec2f {
  let low = head.yz & vec2u(0x3f3f3f3fu);
  let high = (vec2u(head.w, head.w >> 4u) & vec2u(0x0f0f0f0fu)) | ((head.yz >> vec2u(2u)) & vec2u(0x30303030u));
  return unpack2x16float(head.x) * vec2f((select(low, high, eighth >= 4u) >> vec2u(eighth % 4u * 8u)) & vec2u(0xffu));
}

// The IQ4 formats' sixteen uneven levels, plus 128, for the codes in the bytes of `codes`.
fn uneven_levels(codes: vec4u) -> vec4u {
  var levels = vec4u();
  for (var shift = 0u; shift < 32u; shift += 8u) {
    let code = codes >> vec4u(shift);
    let odd = (code & vec4u(4u)) != vec4u();
    let word = select(select(vec4u(0x3f2d1801u), vec4u(0x766a5d4fu), odd),
                      select(vec4u(0xa6998d81u), vec4u(0xf1d9c5b5u), odd), (code & vec4u(8u)) != vec4u());
    levels |= ((word >> ((code & vec4u(3u)) * 8u)) & vec4u(0xffu)) << vec4u(shift);
  }
  return levels;
}
