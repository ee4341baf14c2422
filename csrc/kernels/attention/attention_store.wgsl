// How every attention kernel ends. `store_split` takes one element of a split's unscaled output, or a quad of them, with
// the split's total weight and its largest score.
//
// Defines:
//   VALUE_DEPTH          the node's
//   SPLIT                whether the keys are split over workgroups, whose results attention_merge.wgsl then joins
//   OUTPUT, LOG_SUM_EXP  whether those stores exist
//   IN_QUADS             whether `store_output` takes four elements
//   SINK                 whether each query has one more key, with a value of zero
// Hooks: store_partial, store_output, store_log_sum_exp, sink

#if IN_QUADS
alias Outputs = vec4f;
#else
alias Outputs = f32;
#end

fn store_split(row: u32, split: u32, d: u32, output: Outputs, total: f32, largest: f32) {
#if SPLIT
  let start = (row * params.splits + split) * (VALUE_DEPTH + 2u);
  store_partial(start + d, output);
  if d < 2u {
    store_partial(start + VALUE_DEPTH + d, select(largest, total, d == 1u));
  }
#else
  // A query that sees no key yields zeros, as in PyTorch.
  let empty = bitcast<u32>(total) == 0u;
#if OUTPUT
#if SINK
  // The limit keeps the sum finite. Past it, the output is as good as zero.
  let all_weights = total + exp(clamp(sink(row) - largest, -80.0, 80.0));
#else
  let all_weights = total;
#end
  store_output(row * VALUE_DEPTH + d, select(output / all_weights, Outputs(), empty));
#end
#if LOG_SUM_EXP
  if d == 0u {
    store_log_sum_exp(row, select(largest + logarithm(total), 0.0, empty));
  }
#end
#end
}
