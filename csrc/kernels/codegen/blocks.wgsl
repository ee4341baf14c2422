// Reads the quantised weights in binding $B. Addresses are in bytes; ir/blocks.h describes where the fields lie.
//
// Defines:
//   B                      the binding's number, which ends each function's name
//   Q4_0, Q4_1 and so on   1 for this binding's format, and 0 for the others
//   ELEMENTS               the weights in a block
//   GROUP_BLOCKS           the blocks in a group, and GROUP_BYTES its size
//   BOOK_BYTES, CHAPTER    the size of the code book, and the weights from one copy of it to the next
//   START_f, BYTES_f       where field f starts in a group, and its size in one block

fn quad_$B(at: u32) -> vec4u {
  return b$B[at / 16u];
}

fn word_$B(at: u32) -> u32 {
  return b$B[at / 16u][at / 4u % 4u];
}

fn field_$B(at: u32) -> Field {
  return Field(word_$B(at), at % 4u * 8u);
}

#if BOOK_BYTES
// Four entries of a book whose entries are four levels long.
fn short_entries_$B(numbers: vec4u) -> vec4u {
  return vec4u(word_$B(4u * numbers.x), word_$B(4u * numbers.y), word_$B(4u * numbers.z), word_$B(4u * numbers.w));
}

// Two entries of eight levels.
fn long_entries_$B(numbers: vec2u) -> vec4u {
  return short_entries_$B(2u * numbers.xxyy + vec4u(0u, 1u, 0u, 1u));
}
#end

// Only loads: a driver waits for a load at its first use, and does not move later loads ahead of that.
fn packed_$B(element: u32) -> PackedStrip {
  let s = element % ${ELEMENTS}u / 16u;
  let block = element / ${ELEMENTS}u;
  let at = block / ${GROUP_BLOCKS}u * ${GROUP_BYTES}u + vec4u(${START_0}u, ${START_1}u, ${START_2}u, ${START_3}u) +
#if BOOK_BYTES
           (element / ${CHAPTER}u + 1u) * ${BOOK_BYTES}u +
#end
           block % ${GROUP_BLOCKS}u * vec4u(${BYTES_0}u, ${BYTES_1}u, ${BYTES_2}u, ${BYTES_3}u);
  var p = PackedStrip();
  p.number = s;
#if Q4_0
  p.low = quad_$B(at[1]);
  p.factors = field_$B(at[0]);
#end
#if Q4_1
  p.low = quad_$B(at[1]);
  p.factors = field_$B(at[0]);
#end
#if Q5_0
  p.low = quad_$B(at[2]);
  p.small = field_$B(at[1] + 2u * s);
  p.factors = field_$B(at[0]);
#end
#if Q5_1
  p.low = quad_$B(at[2]);
  p.small = field_$B(at[1] + 2u * s);
  p.factors = field_$B(at[0]);
#end
#if Q8_0
  p.low = quad_$B(at[1] + 16u * s);
  p.factors = field_$B(at[0]);
#end
#if IQ4_NL
  p.low = quad_$B(at[1]);
  p.factors = field_$B(at[0]);
#end
#if Q2_K
  p.low = quad_$B(at[1] + s / 8u * 32u + s % 2u * 16u);
  p.small = field_$B(at[0] + s);
  p.factors = field_$B(at[2]);
#end
#if Q3_K
  p.low = quad_$B(at[1] + s / 8u * 32u + s % 2u * 16u);
  p.high = quad_$B(at[0] + s % 2u * 16u);
  p.small = field_$B(at[2] + s % 8u);
  p.other = field_$B(at[2] + 8u + s % 4u);
  p.factors = field_$B(at[3]);
#end
#if Q4_K
  p.low = quad_$B(at[1] + s / 4u * 32u + s % 2u * 16u);
  p.head = quad_$B(at[0]);
#end
#if Q5_K
  p.low = quad_$B(at[2] + s / 4u * 32u + s % 2u * 16u);
  p.high = quad_$B(at[1] + s % 2u * 16u);
  p.head = quad_$B(at[0]);
#end
#if Q6_K
  p.low = quad_$B(at[0] + s / 8u * 64u + s % 4u * 16u);
  p.high = quad_$B(at[1] + s / 8u * 32u + s % 2u * 16u);
  p.small = field_$B(at[2] + s);
  p.factors = field_$B(at[3]);
#end
#if IQ4_XS
  p.low = quad_$B(at[2] + s / 2u * 16u);
  p.small = field_$B(at[1]);
  p.factors = field_$B(at[0]);
#end
#if IQ1_S
  p.small = field_$B(at[1] + 2u * s);
  p.other = field_$B(at[2] + s / 2u * 2u);
  p.factors = field_$B(at[0]);
#end
#if IQ1_M
  p.small = field_$B(at[0] + 2u * s);
  p.other = field_$B(at[1] + s);
  p.head = vec4u(word_$B(at[2]), word_$B(at[2] + 4u), 0u, 0u);
#end
#if IQ2_XXS
  p.small = field_$B(at[1] + s / 2u * 8u + s % 2u * 2u);
  p.other = field_$B(at[1] + s / 2u * 8u + 4u);
  p.factors = field_$B(at[0]);
#end
#if IQ2_XS
  p.small = field_$B(at[1] + 4u * s);
  p.other = field_$B(at[2] + s / 2u);
  p.factors = field_$B(at[0]);
#end
#if IQ2_S
  p.small = field_$B(at[1] + 2u * s);
  p.other = field_$B(at[1] + 32u + 2u * s);
  p.head = vec4u(word_$B(at[2] + s / 2u), word_$B(at[3] + s / 2u), 0u, 0u);
  p.factors = field_$B(at[0]);
#end
#if IQ3_XXS
  p.small = field_$B(at[1] + 4u * s);
  p.other = field_$B(at[2] + s / 2u * 4u);
  p.factors = field_$B(at[0]);
#end
#if IQ3_S
  p.small = field_$B(at[1] + 4u * s);
  p.other = field_$B(at[2] + 8u + 2u * s);
  p.head = vec4u(word_$B(at[2] + s / 2u), word_$B(at[3]), 0u, 0u);
  p.factors = field_$B(at[0]);
#end
#if MXFP4
  p.low = quad_$B(at[1]);
  p.small = field_$B(at[0]);
#end
#if NVFP4
  p.low = quad_$B(at[1] + s / 2u * 16u);
  p.small = field_$B(at[0] + s);
#if BYTES_2
  p.other = field_$B(at[2]);
#end
#end
#if FP8
  p.low = quad_$B(at[1] + 16u * s);
  p.small = field_$B(at[0]);
#end
#if INT4
  p.low = quad_$B(at[1] + s / 2u * 16u);
  p.small = field_$B(at[0]);
#end
  return p;
}

fn unpacked_$B(p: PackedStrip) -> Strip {
  let s = p.number;
  let factors = unpack_halves(bits_of(p.factors));
  let small = bits_of(p.small);
#if Q4_0
  return even_strip(bits_of_bytes(p.low, 4u * s, 4u), 8.0, factors.x, 0.0);
#end
#if Q4_1
  return even_strip(bits_of_bytes(p.low, 4u * s, 4u), 0.0, factors.x, factors.y);
#end
#if Q5_0
  return even_strip(bits_of_bytes(p.low, 4u * s, 4u) | fifth_bits(small), 16.0, factors.x, 0.0);
#end
#if Q5_1
  return even_strip(bits_of_bytes(p.low, 4u * s, 4u) | fifth_bits(small), 0.0, factors.x, factors.y);
#end
#if Q8_0
  return even_strip(p.low ^ vec4u(0x80808080u), 128.0, factors.x, 0.0);
#end
#if IQ4_NL
  return even_strip(uneven_levels(bits_of_bytes(p.low, 4u * s, 4u)), 128.0, factors.x, 0.0);
#end
#if Q2_K
  let own = factors * vec2f(vec2u(small, small >> 4u) & vec2u(15u));
  return even_strip(bits_of_bytes(p.low, s & 6u, 2u), 0.0, own.x, -own.y);
#end
#if Q3_K
  let levels = bits_of_bytes(p.low, s & 6u, 2u) | (bits_of_bytes(p.high, s / 2u, 1u) * 4u);
  let scale = ((small >> (s / 8u * 4u)) & 15u) | (((bits_of(p.other) >> (s / 4u * 2u)) & 3u) << 4u);
  return even_strip(levels, 4.0, factors.x * (f32(scale) - 32.0), 0.0);
#end
#if Q4_K
  let own = sub_block_factors(p.head, s / 2u);
  return even_strip(bits_of_bytes(p.low, (s & 2u) * 2u, 4u), 0.0, own.x, -own.y);
#end
#if Q5_K
  let own = sub_block_factors(p.head, s / 2u);
  return even_strip(bits_of_bytes(p.low, (s & 2u) * 2u, 4u) | (bits_of_bytes(p.high, s / 2u, 1u) * 16u), 0.0, own.x, -own.y);
#end
#if Q6_K
  let levels = bits_of_bytes(p.low, s & 4u, 4u) | (bits_of_bytes(p.high, s & 6u, 2u) * 16u);
  return even_strip(levels, 32.0, factors.x * (f32((small & 0xffu) ^ 0x80u) - 128.0), 0.0);
#end
#if IQ4_XS
  let scale = ((small >> (s / 2u * 4u)) & 15u) | (((p.factors.word >> (16u + (s & 14u))) & 3u) << 4u);
  return even_strip(uneven_levels(bits_of_bytes(p.low, s % 2u * 4u, 4u)), 128.0, factors.x * (f32(scale) - 32.0), 0.0);
#end
#if IQ1_S
  let more = bits_of(p.other);
  let entries = long_entries_$B(two_fields(small, 8u) | (two_fields(more >> (s % 2u * 6u), 3u) << vec2u(8u)));
  return ternary_strip(entries, vec4u((more >> 15u) & 1u), factors.x, (more >> 12u) & 7u);
#end
#if IQ1_M
  let more = two_fields(bits_of(p.other), 4u);
  let entries = long_entries_$B(two_fields(small, 8u) | ((more & vec2u(7u)) << vec2u(8u)));
  // The block's f16 lies in the top four bits of four 16-bit words.
  let halves = ((p.head.xy >> vec2u(12u)) & vec2u(15u)) | ((p.head.xy >> vec2u(24u)) & vec2u(0xf0u));
  let scale = (select(p.head.x, p.head.y, s >= 8u) >> (s / 4u % 2u * 16u + s % 4u * 3u)) & 7u;
  return ternary_strip(entries, more.xxyy >> vec4u(3u), unpack_halves(halves.x | (halves.y << 8u)).x, scale);
#end
#if IQ2_XXS
  let signs = with_parities(two_fields(p.other.word >> (s % 2u * 14u), 7u));
  let scale = f32(p.other.word >> 28u) + 0.5;
  return signed_strip(long_entries_$B(two_fields(small, 8u)), bits_as_bytes(signs), factors.x * scale / 4.0);
#end
#if IQ2_XS
  let codes = two_fields(small, 16u);
  let signs = with_parities(codes >> vec2u(9u));
  let scale = f32((bits_of(p.other) >> (s % 2u * 4u)) & 15u) + 0.5;
  return signed_strip(long_entries_$B(codes & vec2u(511u)), bits_as_bytes(signs), factors.x * scale / 4.0);
#end
#if IQ2_S
  let own = (p.head.xy >> vec2u(s % 8u * 4u)) & vec2u(15u);
  let entries = long_entries_$B(two_fields(small, 8u) | (two_fields(own.x, 2u) << vec2u(8u)));
  return signed_strip(entries, bits_as_bytes(bits_of(p.other)), factors.x * (f32(own.y) + 0.5) / 4.0);
#end
#if IQ3_XXS
  let signs = with_parities(two_fields(p.other.word >> (s % 2u * 14u), 7u));
  let scale = f32(p.other.word >> 28u) + 0.5;
  return signed_strip(short_entries_$B(four_fields(small, 8u)), bits_as_bytes(signs), factors.x * scale / 2.0);
#end
#if IQ3_S
  let entries = short_entries_$B(four_fields(small, 8u) | (four_fields(p.head.x >> (s % 8u * 4u), 1u) << vec4u(8u)));
  let scale = (p.head.y >> (s / 2u * 4u)) & 15u;
  return signed_strip(entries, bits_as_bytes(bits_of(p.other)), factors.x * f32(2u * scale + 1u));
#end
#if MXFP4
  // Half of a power of two. The two smallest would be subnormal, and count as 0.
  return four_bit_floats(bits_of_bytes(p.low, 4u * s, 4u), bitcast<f32>((max(small & 0xffu, 1u) - 1u) << 23u));
#end
#if NVFP4
  let codes = (select(p.low.xy, p.low.zw, s % 2u == 1u).xyxy >> vec4u(0u, 0u, 4u, 4u)) & vec4u(0x0f0f0f0fu);
  // An 8-bit float, whose bits are those of an f16 that is 256 times smaller. Its NaN counts as 0.
  let half_scale = select(128.0 * unpack_halves((small & 0x7fu) << 7u).x, 0.0, (small & 0xffu) == 0x7fu);
#if BYTES_2
  return four_bit_floats(codes, half_scale * bitcast<f32>(p.other.word));
#else
  return four_bit_floats(codes, half_scale);
#end
#end
#if FP8
  return Strip(p.low, 0.0, bitcast<f32>(p.small.word) * (256.0 * LEVEL_UNIT), 0.0, true);
#end
#if INT4
  // The zero lies in the last bits of the scale, which came from a shorter float.
  let word = p.small.word;
  return even_strip(bits_of_bytes(p.low, s % 2u * 4u, 4u), f32(word & 31u), bitcast<f32>(word & ~31u), 0.0);
#end
}
