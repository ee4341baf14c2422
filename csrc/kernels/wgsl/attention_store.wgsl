// A query that sees no key yields zeros, as in PyTorch.
fn store_attention(row: u32, d: u32, output: f32, total: f32, largest: f32) {
  let empty = bitcast<u32>(total) == 0u;
#if OUTPUT
  store_output(row * VALUE_DEPTH + d, select(output / total, 0.0, empty));
#end
#if LOG_SUM_EXP
  if d == 0u {
    store_log_sum_exp(row, select(largest + logarithm(total), 0.0, empty));
  }
#end
}
