// Decodes the quantised weights in binding $B. Addresses are in bytes; ir/blocks.h describes where the fields lie.

fn quad_$B(at: u32) -> vec4u {
  return b$B[at / 16u];
}

fn word_$B(at: u32) -> u32 {
  return b$B[at / 16u][at / 4u % 4u];
}

fn half_$B(at: u32) -> f32 {
  return unpack2x16float(word_$B(at) >> ((at & 2u) * 8u)).x;
}

fn byte_$B(at: u32) -> u32 {
  return (word_$B(at) >> (at % 4u * 8u)) & 0xffu;
}

fn strip_$B(element: u32) -> Strip {
  let s = element % ${ELEMENTS}u / 16u;
  let block = element / ${ELEMENTS}u;
  let field = block / 8u * ${GROUP_BYTES}u + vec4u(${START_0}u, ${START_1}u, ${START_2}u, ${START_3}u) +
              block % 8u * vec4u(${BYTES_0}u, ${BYTES_1}u, ${BYTES_2}u, ${BYTES_3}u);
#if Q4_0
  return Strip(bits_of_bytes(quad_$B(field[1]), 4u * s, 4u), 8.0, half_$B(field[0]), 0.0);
#end
#if Q4_1
  let factors = unpack2x16float(word_$B(field[0]));
  return Strip(bits_of_bytes(quad_$B(field[1]), 4u * s, 4u), 0.0, factors.x, factors.y);
#end
#if Q5_0
  let levels = bits_of_bytes(quad_$B(field[2]), 4u * s, 4u) | fifth_bits(word_$B(field[1]) >> (16u * s));
  return Strip(levels, 16.0, half_$B(field[0]), 0.0);
#end
#if Q5_1
  let levels = bits_of_bytes(quad_$B(field[2]), 4u * s, 4u) | fifth_bits(word_$B(field[1]) >> (16u * s));
  let factors = unpack2x16float(word_$B(field[0]));
  return Strip(levels, 0.0, factors.x, factors.y);
#end
#if Q8_0
  return Strip(quad_$B(field[1] + 16u * s) ^ vec4u(0x80808080u), 128.0, half_$B(field[0]), 0.0);
#end
#if IQ4_NL
  return Strip(uneven_levels(bits_of_bytes(quad_$B(field[1]), 4u * s, 4u)), 128.0, half_$B(field[0]), 0.0);
#end
#if Q2_K
  let levels = bits_of_bytes(quad_$B(field[1] + s / 8u * 32u + s % 2u * 16u), s & 6u, 2u);
  let pair = byte_$B(field[0] + s);
  let factors = unpack2x16float(word_$B(field[2])) * vec2f(f32(pair & 15u), f32(pair >> 4u));
  return Strip(levels, 0.0, factors.x, -factors.y);
#end
#if Q3_K
  let low = bits_of_bytes(quad_$B(field[1] + s / 8u * 32u + s % 2u * 16u), s & 6u, 2u);
  let high = bits_of_bytes(quad_$B(field[0] + s % 2u * 16u), s / 2u, 1u);
  let scale = ((byte_$B(field[2] + s % 8u) >> (s / 8u * 4u)) & 15u) |
              (((byte_$B(field[2] + 8u + s % 4u) >> (s / 4u * 2u)) & 3u) << 4u);
  return Strip(low | (high * 4u), 4.0, half_$B(field[3]) * (f32(scale) - 32.0), 0.0);
#end
#if Q4_K
  let levels = bits_of_bytes(quad_$B(field[1] + s / 4u * 32u + s % 2u * 16u), (s & 2u) * 2u, 4u);
  let factors = sub_block_factors(quad_$B(field[0]), s / 2u);
  return Strip(levels, 0.0, factors.x, -factors.y);
#end
#if Q5_K
  let low = bits_of_bytes(quad_$B(field[2] + s / 4u * 32u + s % 2u * 16u), (s & 2u) * 2u, 4u);
  let high = bits_of_bytes(quad_$B(field[1] + s % 2u * 16u), s / 2u, 1u);
  let factors = sub_block_factors(quad_$B(field[0]), s / 2u);
  return Strip(low | (high * 16u), 0.0, factors.x, -factors.y);
#end
#if Q6_K
  let low = bits_of_bytes(quad_$B(field[0] + s / 8u * 64u + s % 4u * 16u), s & 4u, 4u);
  let high = bits_of_bytes(quad_$B(field[1] + s / 8u * 32u + s % 2u * 16u), s & 6u, 2u);
  let scale = f32(byte_$B(field[2] + s) ^ 0x80u) - 128.0;
  return Strip(low | (high * 16u), 32.0, half_$B(field[3]) * scale, 0.0);
#end
#if IQ4_XS
  let levels = uneven_levels(bits_of_bytes(quad_$B(field[2] + s / 2u * 16u), s % 2u * 4u, 4u));
  let head = word_$B(field[0]);
  let scale = ((word_$B(field[1]) >> (s / 2u * 4u)) & 15u) | (((head >> (16u + (s & 14u))) & 3u) << 4u);
  return Strip(levels, 128.0, unpack2x16float(head).x * (f32(scale) - 32.0), 0.0);
#end
}
