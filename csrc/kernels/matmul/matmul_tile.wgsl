// What the tiled kernels share: where a workgroup's tile lies, and how a step of each operand reaches its threads.
// Side 0 is the left operand and side 1 the right; a "line" is a row of the one or a column of the other.
//
// Defines, where n is the side:
//   SIDES, LINES_n     2, and the lines of a tile
//   STEP, WHOLE_STEPS  the depth that is staged at once, and whether that divides the whole depth
//   ALONG_DEPTH_n      whether the operand is contiguous in depth; otherwise it is across lines
//   QUADS_n, HEIGHT_n  the quads in a packet, and the packets in a unit
//   UNITS_n, LOADS_n   the units in a step, and the most that one thread takes
//   ALIGNED_n          whether a packet is one load
//   INDEXED_n          whether an offset picks the matrix
//   GATHERED_n         whether `gathered` finds its packets
//   HALVED_n           whether it lies as halved_rows.wgsl says
//   STORE_QUADS        whether `store` takes a quad
// Hooks: raw_n, gathered, place, store, store_words

struct Tile {
  // The first line of each side.
  first: vec2u,
  // The split's number times the batches, plus the batch.
  layer: u32,
  // Of each side. An indexed operand has its matrix's place here.
  batch: vec2u,
  begin: u32,
  end: u32,
}

// Workgroups that read the same weights are neighbours, so all but one find them in the cache.
fn tile_of(group: u32) -> Tile {
  let lines = vec2u(LINES_0, LINES_1);
  let tiles = (vec2u(params.lines_0, params.lines_1) + lines - 1u) / lines;
  let layer = group / tiles.x / tiles.y;
  let begin = layer / params.batches * params.span;
  var tile = Tile(vec2u(group, group / tiles.x) % tiles * lines, layer, vec2u(layer % params.batches), begin,
                  min(begin + params.span, params.depth));
#if INDEXED_1
  let found = place(layer * params.depth);
  tile.batch.y = u32(max(found, 0));
  tile.end = select(0u, tile.end, found >= 0);
#end
  return tile;
}

#for side in SIDES
// A step of the operand is cut into units of HEIGHT packets. Places in it are (outer, inner), as in memory.
const PACKET_$side = 4u * QUADS_$side;
const INNER_$side = select(LINES_$side, STEP, ALONG_DEPTH_$side == 1u);

// Threads that the left operand leaves idle are the first to take the right.
fn unit_number_$side(thread: u32, load: u32) -> u32 {
  return (thread + ${side}u * (THREADS - UNITS_0 % THREADS)) % THREADS + load * THREADS;
}

fn has_unit_$side(thread: u32, load: u32) -> bool {
  return (load + 1u) * THREADS <= UNITS_$side || unit_number_$side(thread, load) < UNITS_$side;
}

fn unit_$side(thread: u32, load: u32) -> vec2u {
  let number = unit_number_$side(thread, load);
  const PACKETS = INNER_$side / PACKET_$side;
  return vec2u(number / PACKETS * HEIGHT_$side, number % PACKETS * PACKET_$side);
}

// Past the operand's edges, it reads the last elements again.
fn fetch_$side(tile: Tile, k: u32, within: vec2u) -> Raw_$side {
#if ALONG_DEPTH_$side
  let sizes = vec2u(params.lines_$side, params.depth);
  let at = vec2u(tile.first[$side], k) + within;
#else
  let sizes = vec2u(params.depth, params.lines_$side);
  let at = vec2u(k, tile.first[$side]) + within;
#end
#if GATHERED_$side
  return gathered(tile.batch[$side], min(at.x, sizes.x - 1u), min(at.y, sizes.y - PACKET_$side));
#else
#if HALVED_$side
  return raw_$side(8u * item_of_halves(tile.batch[$side] * sizes.x + min(at.x, sizes.x - 1u), min(at.y, sizes.y - 8u)));
#else
#if INDEXED_$side
  let start = tile.batch[$side] + min(at.x, sizes.x - 1u) * params.stride;
#else
  let start = (tile.batch[$side] * sizes.x + min(at.x, sizes.x - 1u)) * sizes.y;
#end
#if ALIGNED_$side
  return raw_$side(start + min(at.y, sizes.y - PACKET_$side));
#else
  let each = start + min(at.y + vec4u(0u, 1u, 2u, 3u), vec4u(sizes.y - 1u));
  return array(vec4f(raw_$side(each.x)[0].x, raw_$side(each.y)[0].x, raw_$side(each.z)[0].x, raw_$side(each.w)[0].x));
#end
#end
#end
}

// Which elements of a quad count. Lines past the edge need no such care, since their results are dropped.
fn is_inside_$side(k: u32, within: vec2u) -> vec4<bool> {
#if WHOLE_STEPS
  return vec4(true);
#else
#if ALONG_DEPTH_$side
  return k + within.y + vec4u(0u, 1u, 2u, 3u) < vec4u(params.depth);
#else
  return vec4(k + within.x < params.depth);
#end
#end
}

#for l in LOADS_$side
#for h in HEIGHT_$side
var<private> fetched_${side}_${l}_$h: Raw_$side;
#end
#end
#end

// Runs a step ahead of the arithmetic.
fn fetch_step(tile: Tile, k: u32, thread: u32) {
#for side in SIDES
#for l in LOADS_$side
  if has_unit_$side(thread, ${l}u) {
#for h in HEIGHT_$side
    fetched_${side}_${l}_$h = fetch_$side(tile, k, unit_$side(thread, ${l}u) + vec2u(${h}u, 0u));
#end
  }
#end
#end
}

// Past the edges, it is the last quad's.
fn output_place(tile: Tile, within: vec2u) -> u32 {
  let at = min(tile.first + within, vec2u(params.lines_0 - 1u, (params.lines_1 - 1u) & ~3u));
  return (tile.layer * params.lines_0 + at.x) * params.lines_1 + at.y;
}

fn has_output(tile: Tile, within: vec2u) -> bool {
  return all(tile.first + within < vec2u(params.lines_0, params.lines_1));
}

fn store_quad(tile: Tile, within: vec2u, sums: vec4f) {
  if !has_output(tile, within) {
    return;
  }
  let start = output_place(tile, within);
#if STORE_QUADS
  store(start, store_words(start, sums));
#else
  for (var j = 0u; j < min(params.lines_1 - tile.first.y - within.y, 4u); j++) {
    store(start + j, sums[j]);
  }
#end
}
