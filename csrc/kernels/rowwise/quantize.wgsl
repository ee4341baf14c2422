// Stores into Q8_0 memory, whose layout ir/blocks.h describes. A team rounds one block, and each lane takes a quad.
//
// Defines, where s numbers the stores:
//   STORES       how many there are
//   GROUP_WORDS  the size of a group, and SCALE_WORDS that of the scales which open it
// Hooks:
//   values_s(i)                four values, from element i on
//   place_s(i)                 where element i goes, in elements of the binding
//   is_wanted_s(i)             the store's guard
//   word_s(at, bits)           writes a word of the binding
//   half_s(at, shift, bits)    writes half of one

const BLOCK = 32u;
const LANES = BLOCK / 4u;
const GROUP_BLOCKS = 2u * SCALE_WORDS;

var<workgroup> magnitudes: array<u32, THREADS>;

// As bits, which order as the magnitudes do, with NaN above all. So a NaN reaches its block's scale.
fn largest_bits(quad: vec4f) -> u32 {
  let bits = bitcast<vec4u>(quad) & vec4u(0x7fffffffu);
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn scale_of_block(thread: u32, quad: vec4f) -> f32 {
  magnitudes[thread] = largest_bits(quad);
  workgroupBarrier();
  var largest = 0u;
  for (var lane = 0u; lane < LANES; lane++) {
    largest = max(largest, magnitudes[thread / LANES * LANES + lane]);
  }
  let magnitude = bitcast<f32>(largest);
  return select(magnitude, magnitude / 127.0, is_finite(magnitude));
}

fn level_bytes(quad: vec4f, scale: f32) -> u32 {
  // An f16 holds any smaller scale as zero.
  let steps = quad * select(0.0, 1.0 / scale, scale > 0x1p-26f);
  let bytes = vec4u(vec4i(steps + 0.5 * sign(steps)) & vec4i(0xff)) << vec4u(0u, 8u, 16u, 24u);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

// Each store has workgroups of its own, so none waits for another's loads.
fn run(group: u32, thread: u32) {
#for s in STORES
  if group % STORES == ${s}u {
    let wanted = 4u * (group / STORES * THREADS + thread);
    let i = min(wanted, params.count_$s - 4u);
    let place = u32(place_$s(i));
    let quad = values_$s(i)[0];
    let scale = scale_of_block(thread, quad);
    if wanted == i && is_wanted_$s(i) {
      let block = place / BLOCK % GROUP_BLOCKS;
      let start = place / BLOCK / GROUP_BLOCKS * GROUP_WORDS;
      word_$s(start + SCALE_WORDS + block * LANES + thread % LANES, level_bytes(quad, scale));
      if thread % LANES == 0u {
        half_$s(start + block / 2u, block % 2u * 16u, f16_bits(scale));
      }
    }
  }
#end
}
