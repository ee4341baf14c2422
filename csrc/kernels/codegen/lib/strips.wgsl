// What every block format decodes to, and the pieces that formats share.

// Sixteen weights, each `scale * (level - zero) + offset`. The levels are bytes.
struct Strip {
  levels: vec4u,
  zero: f32,
  scale: f32,
  offset: f32,
  // Whether each is an 8-bit float. This is a constant of the format, so a driver keeps only the code that it needs.
  holds_floats: bool,
}

fn even_strip(levels: vec4u, zero: f32, scale: f32, offset: f32) -> Strip {
  return Strip(levels, zero, scale, offset, false);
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

// An 8-bit float has the bits of an f16 that is 256 times smaller, once its sign has moved up one place.
fn float_levels(word: u32) -> vec4f {
  let pairs = vec2u(word, word >> 8u);
  let halves = ((pairs & vec2u(0x007f007fu)) << vec2u(7u)) | ((pairs & vec2u(0x00800080u)) << vec2u(8u));
  return vec4f(unpack_halves(halves.x), unpack_halves(halves.y)).xzyw;
}

// `word` has four of the strip's levels.
fn levels_of(strip: Strip, word: u32) -> vec4f {
  return select(small_levels(word), float_levels(word), strip.holds_floats);
}

fn strip_quad(strip: Strip, quad: u32) -> vec4f {
  let pair = select(strip.levels.xy, strip.levels.zw, quad >= 2u);
  let levels = levels_of(strip, select(pair.x, pair.y, quad % 2u == 1u));
  return fma(levels, vec4f(strip.scale / LEVEL_UNIT), vec4f(strip.offset - strip.scale * strip.zero));
}

// About its largest magnitude, without a look at its levels. Only an estimate above 1 is a bound. Not for floats.
fn strip_magnitude(strip: Strip) -> f32 {
  let usual = fma(abs(strip.scale), max(strip.zero, 8.0), abs(strip.offset));
  return select(usual, 32.0 * usual, usual > 1.0);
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

// The first two numbers of `width` bits in a word.
fn two_fields(word: u32, width: u32) -> vec2u {
  return vec2u(word, word >> width) & vec2u((1u << width) - 1u);
}

fn four_fields(word: u32, width: u32) -> vec4u {
  return (vec4u(word) >> (vec4u(0u, 1u, 2u, 3u) * width)) & vec4u((1u << width) - 1u);
}

// Each of the low 16 bits, as a byte.
fn bits_as_bytes(bits: u32) -> vec4u {
  return (four_fields(bits, 4u) * 0x00204081u) & vec4u(0x01010101u);
}

// Sixteen signs from twice seven. An even number of each eight are negative.
fn with_parities(sevens: vec2u) -> u32 {
  let eights = sevens | ((countOneBits(sevens) & vec2u(1u)) << vec2u(7u));
  return eights.x | (eights.y << 8u);
}

// The magnitudes are bytes below 64, and those of `negative` are 0 or 1.
fn signed_strip(magnitudes: vec4u, negative: vec4u, scale: f32) -> Strip {
  return even_strip(vec4u(0x40404040u) + magnitudes - 2u * (magnitudes & (negative * 0xffu)), 64.0, scale, 0.0);
}

// The bytes 0, 1 and 2 stand for -1, 0 and 1. All four of a word are an eighth more, or an eighth less if it is `lowered`.
fn ternary_strip(entries: vec4u, lowered: vec4u, factor: f32, scale: u32) -> Strip {
  return even_strip(8u * entries + (1u - lowered) * 0x02020202u, 9.0, factor * f32(2u * scale + 1u) / 8.0, 0.0);
}

// Each byte has a sign, two bits of exponent and one of mantissa. Twice their values are 0, 1, 2, 3, 4, 6, 8 and 12.
fn four_bit_floats(codes: vec4u, half_scale: f32) -> Strip {
  let past_four = codes & (bits_of_bytes(codes, 2u, 1u) * 3u);
  let is_largest = past_four & bits_of_bytes(past_four, 1u, 1u);
  let magnitudes = bits_of_bytes(codes, 0u, 3u) + past_four + 2u * is_largest;
  return signed_strip(magnitudes, bits_of_bytes(codes, 3u, 1u), half_scale);
}
