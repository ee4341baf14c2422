// The arithmetic of decode attention on one packet of a key or a value.
//
// Defines:
//   QUADS  in a packet
//   BYTES  whether a packet is a quantised strip. Queries are then rounded to bytes too.

alias Packet = array<vec4f, QUADS>;

#if BYTES
alias Products = f32;

fn as_query(packet: Packet) -> RoundedStrip {
  return rounded_strip(packet);
}

fn add_products(sum: Products, query: RoundedStrip, key: array<Strip, 1>) -> Products {
  return add_byte_product(sum, key[0], query.levels, query.factors, true);
}

fn sum_of(products: Products) -> f32 {
  return products;
}

// Values are never decoded: their scales go into their weights, and what is common to a strip is summed apart.
struct Output {
  quads: Packet,
  shift: f32,
}

fn add_weighed(output: Output, weight: f32, value: array<Strip, 1>) -> Output {
  let strip = value[0];
  let factor = vec4f(weight * (strip.scale / LEVEL_UNIT));
  return Output(Packet(
#for q in QUADS
    fma(factor, levels_of(strip, strip.levels[$q]), output.quads[$q]),
#end
  ), fma(weight, strip.offset - strip.scale * strip.zero, output.shift));
}

fn faded(output: Output, fade: f32) -> Output {
  return Output(scaled_packet(output.quads, fade), output.shift * fade);
}

fn quad_of(output: Output, quad: u32) -> vec4f {
  return output.quads[quad] + output.shift;
}
#else
alias Products = vec2f;
alias Output = Packet;

fn as_query(packet: Packet) -> Packet {
  return packet;
}

fn add_products(products: Products, query: Packet, key: Packet) -> Products {
  var sums = products;
#for q in QUADS
  sums = fma(query[$q].zw, key[$q].zw, fma(query[$q].xy, key[$q].xy, sums));
#end
  return sums;
}

fn sum_of(products: Products) -> f32 {
  return dot(products, Products(1.0));
}

fn add_weighed(output: Output, weight: f32, value: Packet) -> Output {
  return Packet(
#for q in QUADS
    fma(vec4f(weight), value[$q], output[$q]),
#end
  );
}

fn faded(output: Output, fade: f32) -> Output {
  return scaled_packet(output, fade);
}

fn quad_of(output: Output, quad: u32) -> vec4f {
  return output[quad];
}
#end

fn scaled_packet(packet: Packet, factor: f32) -> Packet {
  return Packet(
#for q in QUADS
    packet[$q] * factor,
#end
  );
}
