// Reads the quantised weights in binding $B. Addresses are in bytes; ir/blocks.h describes where the fields lie.
//
// Defines:
//   B                      the binding's number, which ends each function's name
//   Q4_0, Q4_1 and so on   1 for this binding's format, and 0 for the others
//   ELEMENTS, GROUP_BYTES  the weights in a block, and the bytes in a group of blocks
//   START_f, BYTES_f       where field f starts in a group, and its size in one block

fn quad_$B(at: u32) -> vec4u {
  return b$B[at / 16u];
}

fn field_$B(at: u32) -> Field {
  return Field(b$B[at / 16u][at / 4u % 4u], at % 4u * 8u);
}

// Only loads: a driver waits for a load at its first use, and does not move later loads ahead of that.
fn packed_$B(element: u32) -> PackedStrip {
  let s = element % ${ELEMENTS}u / 16u;
  let block = element / ${ELEMENTS}u;
  let at = block / 8u * ${GROUP_BYTES}u + vec4u(${START_0}u, ${START_1}u, ${START_2}u, ${START_3}u) +
           block % 8u * vec4u(${BYTES_0}u, ${BYTES_1}u, ${BYTES_2}u, ${BYTES_3}u);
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
  return p;
}

fn unpacked_$B(p: PackedStrip) -> Strip {
  let s = p.number;
  let factors = unpack_halves(bits_of(p.factors));
  let small = bits_of(p.small);
#if Q4_0
  return Strip(bits_of_bytes(p.low, 4u * s, 4u), 8.0, factors.x, 0.0);
#end
#if Q4_1
  return Strip(bits_of_bytes(p.low, 4u * s, 4u), 0.0, factors.x, factors.y);
#end
#if Q5_0
  return Strip(bits_of_bytes(p.low, 4u * s, 4u) | fifth_bits(small), 16.0, factors.x, 0.0);
#end
#if Q5_1
  return Strip(bits_of_bytes(p.low, 4u * s, 4u) | fifth_bits(small), 0.0, factors.x, factors.y);
#end
#if Q8_0
  return Strip(p.low ^ vec4u(0x80808080u), 128.0, factors.x, 0.0);
#end
#if IQ4_NL
  return Strip(uneven_levels(bits_of_bytes(p.low, 4u * s, 4u)), 128.0, factors.x, 0.0);
#end
#if Q2_K
  let own = factors * vec2f(vec2u(small, small >> 4u) & vec2u(15u));
  return Strip(bits_of_bytes(p.low, s & 6u, 2u), 0.0, own.x, -own.y);
#end
#if Q3_K
  let levels = bits_of_bytes(p.low, s & 6u, 2u) | (bits_of_bytes(p.high, s / 2u, 1u) * 4u);
  let scale = ((small >> (s / 8u * 4u)) & 15u) | (((bits_of(p.other) >> (s / 4u * 2u)) & 3u) << 4u);
  return Strip(levels, 4.0, factors.x * (f32(scale) - 32.0), 0.0);
#end
#if Q4_K
  let own = sub_block_factors(p.head, s / 2u);
  return Strip(bits_of_bytes(p.low, (s & 2u) * 2u, 4u), 0.0, own.x, -own.y);
#end
#if Q5_K
  let own = sub_block_factors(p.head, s / 2u);
  return Strip(bits_of_bytes(p.low, (s & 2u) * 2u, 4u) | (bits_of_bytes(p.high, s / 2u, 1u) * 16u), 0.0, own.x, -own.y);
#end
#if Q6_K
  let levels = bits_of_bytes(p.low, s & 4u, 4u) | (bits_of_bytes(p.high, s & 6u, 2u) * 16u);
  return Strip(levels, 32.0, factors.x * (f32((small & 0xffu) ^ 0x80u) - 128.0), 0.0);
#end
#if IQ4_XS
  let scale = ((small >> (s / 2u * 4u)) & 15u) | (((p.factors.word >> (16u + (s & 14u))) & 3u) << 4u);
  return Strip(uneven_levels(bits_of_bytes(p.low, s % 2u * 4u, 4u)), 128.0, factors.x * (f32(scale) - 32.0), 0.0);
#end
}
