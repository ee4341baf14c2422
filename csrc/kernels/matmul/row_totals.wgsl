// For kernels in which a workgroup takes a row.

var<workgroup> partial: array<vec2u, THREADS>;

fn joined(x: vec2u, y: vec2u) -> vec2u {
  return vec2u(bitcast<u32>(bitcast<f32>(x.x) + bitcast<f32>(y.x)), max(x.y, y.y));
}

// Gives every thread the bits of the sum of `sum`, and the largest of `bits`.
fn row_totals(thread: u32, sum: f32, bits: u32) -> vec2u {
  partial[thread] = vec2u(bitcast<u32>(sum), bits);
  workgroupBarrier();
  if thread < 16u {
    var own = partial[thread];
    for (var turn = 1u; turn < THREADS / 16u; turn++) {
      own = joined(own, partial[thread + 16u * turn]);
    }
    partial[thread] = own;
  }
  workgroupBarrier();
  var totals = vec2u();
  for (var other = 0u; other < 16u; other++) {
    totals = joined(totals, partial[other]);
  }
  return totals;
}
