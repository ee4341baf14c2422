// Attention with a running softmax, for a few queries or a small device. It takes THREADS keys at a time. To score, a
// thread takes a key; to weigh the values, it takes four of their columns for one slice of the keys.
//
// Defines, beside those of attention_rows.wgsl:
//   SLICES                    the parts into which the keys are cut, to weigh the values
//   FOLDED, SHARED_VALUES     the rows whose slices are added up at once, and the size of `shared_values`
//   KEY_PACKET, KEY_QUADS     one load of a key, in elements and in quads
//   KEY_UNROLL, VALUE_UNROLL  the loads that are in flight together
// Hooks: query, raw_key, decoded_key, raw_value, decoded_value

const VALUE_QUADS = VALUE_DEPTH / 4u;
const MAXIMA = 8u;

var<workgroup> staged: array<f32, ROWS * DEPTH>;
// In turn: a tile's scores, its weights, and the slices' outputs.
var<workgroup> shared_values: array<f32, SHARED_VALUES>;
var<workgroup> maxima: array<f32, ROWS * MAXIMA>;
var<workgroup> totals: array<f32, ROWS * (SLICES + 1u)>;

fn staged_quad(at: u32) -> vec4f {
  return vec4f(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
}

fn run(group: u32, thread: u32) {
  let work = find_work(group, thread);
  for (var slot = thread; slot < ROWS * DEPTH; slot += THREADS) {
    staged[slot] = query(row_number(work, slot / DEPTH) * DEPTH + slot % DEPTH);
  }
  workgroupBarrier();

#for r in ROWS
  var largest_$r = LOWEST;
  var total_$r = 0.0;
  var output_$r = vec4f();
#end

  let slice = thread / VALUE_QUADS;
  let column = thread % VALUE_QUADS * 4u;
  for (var tile = work.begin; tile < work.end; tile += THREADS) {
    let count = min(work.end - tile, THREADS);
    let key_number = tile + thread;
#for r in ROWS
    var score_$r = HIDDEN;
#end
    if thread < count {
#for r in ROWS
      var product_$r = vec4f();
#end
      let place = key_place(work, key_number);
      for (var d = 0u; d < DEPTH; d += KEY_UNROLL * KEY_PACKET) {
#for u in KEY_UNROLL
        let raw_key_$u = raw_key(place + d + ${u}u * KEY_PACKET);
#end
#for u in KEY_UNROLL
        let key_$u = decoded_key(raw_key_$u);
#for q in KEY_QUADS
#for r in ROWS
        product_$r = fma(staged_quad(${r}u * DEPTH + d + ${u}u * KEY_PACKET + 4u * ${q}u), key_$u[$q], product_$r);
#end
#end
#end
      }
#for r in ROWS
      score_$r = score_of(row_of(work, ${r}u), key_number, dot(product_$r, vec4f(1.0)));
#end
    }
#for r in ROWS
    shared_values[${r}u * THREADS + thread] = score_$r;
#end
    workgroupBarrier();

    if thread < ROWS * MAXIMA {
      var largest = LOWEST;
      for (var at = thread % MAXIMA; at < THREADS; at += MAXIMA) {
        // Each row starts elsewhere, on banks of its own.
        largest = max(largest, shared_values[thread / MAXIMA * THREADS + (at + thread / MAXIMA * MAXIMA) % THREADS]);
      }
      maxima[thread] = largest;
    }
    workgroupBarrier();

#for r in ROWS
    {
      var largest = largest_$r;
      for (var at = 0u; at < MAXIMA; at++) {
        largest = max(largest, maxima[${r}u * MAXIMA + at]);
      }
      let fade = exp(max(largest_$r - largest, -200.0));
      largest_$r = largest;
      total_$r *= fade;
      output_$r *= fade;
      shared_values[${r}u * THREADS + thread] = exponential(score_$r - largest);
    }
#end
    workgroupBarrier();

    for (var at = select(count, slice, slice < SLICES); at < count; at += VALUE_UNROLL * SLICES) {
#for u in VALUE_UNROLL
      let raw_value_$u = raw_value(value_place(work, tile + at + ${u}u * SLICES) + column);
#end
#for u in VALUE_UNROLL
      let value_$u = decoded_value(raw_value_$u)[0];
#for r in ROWS
      let weight_${u}_$r = shared_values[${r}u * THREADS + at + ${u}u * SLICES];
      total_$r += weight_${u}_$r;
      output_$r = fma(vec4f(weight_${u}_$r), value_$u, output_$r);
#end
#end
    }
    workgroupBarrier();
  }

  // The slices are added up FOLDED rows at a time, as many as workgroup memory holds.
#for r in ROWS
  if slice < SLICES {
    let at = (${r}u % FOLDED * SLICES + slice) * VALUE_DEPTH + column;
#for j in FOUR
    shared_values[at + ${j}u] = output_$r[$j];
#end
    if column == 0u {
      totals[${r}u * (SLICES + 1u) + slice] = total_$r;
    }
  }
  if thread == 0u {
    totals[${r}u * (SLICES + 1u) + SLICES] = largest_$r;
  }
  if ${r}u % FOLDED == FOLDED - 1u || ${r}u == ROWS - 1u {
    workgroupBarrier();
    finish_rows(work, thread, ${r}u / FOLDED * FOLDED, ${r}u % FOLDED + 1u);
    workgroupBarrier();
  }
#end
}

fn finish_rows(work: Work, thread: u32, first: u32, count: u32) {
  for (var slot = thread; slot < count * VALUE_DEPTH; slot += THREADS) {
    let r = first + slot / VALUE_DEPTH;
    let d = slot % VALUE_DEPTH;
    if !has_row(work, r) {
      return;
    }
    var output = 0.0;
    var total = 0.0;
    for (var slice = 0u; slice < SLICES; slice++) {
      output += shared_values[((r - first) * SLICES + slice) * VALUE_DEPTH + d];
      total += totals[r * (SLICES + 1u) + slice];
    }
    store_split(row_number(work, r), work.split, d, output, total, totals[r * (SLICES + 1u) + SLICES]);
  }
}
