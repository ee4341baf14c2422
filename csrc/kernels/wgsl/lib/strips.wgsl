// What every block format decodes to, and the pieces that formats share.

// Sixteen weights, each `scale * (level - zero) + offset`. The levels are bytes.
struct Strip {
  levels: vec4u,
  zero: f32,
  scale: f32,
  offset: f32,
}

// A field of up to four bytes, in the word that holds it.
struct Field {
  word: u32,
  shift: u32,
}

fn bits_of(field: Field) -> u32 {
  return field.word >> field.shift;
}

// What a strip is decoded from. Each format uses some of these.
struct PackedStrip {
  // Within its block.
  number: u32,
  // The levels' bits.
  low: vec4u,
  high: vec4u,
  head: vec4u,
  // One f16, or two.
  factors: Field,
  small: Field,
  other: Field,
}

// Bytes as multiples of LEVEL_UNIT. A byte is a subnormal f16 as it stands, and those convert in pairs at little cost.
fn small_levels(word: u32) -> vec4f {
  let even = unpack_halves(word & 0x00ff00ffu);
  let odd = unpack_halves((word >> 8u) & 0x00ff00ffu);
  return vec4f(even.x, odd.x, even.y, odd.y);
}

const LEVEL_UNIT = 0x1p-24f;

fn strip_quad(strip: Strip, quad: u32) -> vec4f {
  let pair = select(strip.levels.xy, strip.levels.zw, quad >= 2u);
  let levels = small_levels(select(pair.x, pair.y, quad % 2u == 1u));
  return fma(levels, vec4f(strip.scale / LEVEL_UNIT), vec4f(strip.offset - strip.scale * strip.zero));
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
  return unpack_halves(head.x) * vec2f((select(low, high, eighth >= 4u) >> vec2u(eighth % 4u * 8u)) & vec2u(0xffu));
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
