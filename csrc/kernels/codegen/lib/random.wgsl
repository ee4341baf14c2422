// Threefry-2x32 with 20 rounds (Salmon et al., 2011). Unlike Philox, it needs no high half of a product.

fn threefry_round(state: vec2u, rotation: u32) -> vec2u {
  let sum = state.x + state.y;
  return vec2u(sum, ((state.y << rotation) | (state.y >> (32u - rotation))) ^ sum);
}

fn threefry_rounds(state: vec2u, by: vec4u) -> vec2u {
  return threefry_round(threefry_round(threefry_round(threefry_round(state, by.x), by.y), by.z), by.w);
}

fn threefry(seed: vec2u, counter: vec2u) -> vec2u {
  let parity = seed.x ^ seed.y ^ 0x1bd11bdau;
  let odd = vec4u(13u, 15u, 26u, 6u);
  let even = vec4u(17u, 29u, 16u, 24u);
  var state = counter + seed;
  state = threefry_rounds(state, odd) + vec2u(seed.y, parity + 1u);
  state = threefry_rounds(state, even) + vec2u(parity, seed.x + 2u);
  state = threefry_rounds(state, odd) + vec2u(seed.x, seed.y + 3u);
  state = threefry_rounds(state, even) + vec2u(seed.y, parity + 4u);
  return threefry_rounds(state, odd) + vec2u(parity, seed.x + 5u);
}
