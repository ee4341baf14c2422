// A convolution along time, for each channel by itself. A thread takes one channel through a span of steps, with the
// latest inputs in registers. With a past, there is one span, so the new past can take the place of the old.
//
// Defines:
//   CHANNELS, TAPS    the node's sizes
//   PAST              the steps that the past holds; 0 without one
//   KEPT              the inputs that a thread keeps
//   OUTPUT, NEW_PAST  whether those stores exist
// Hooks: input, weight, past, store_output, store_past

fn place_of(batch: u32, step: u32, channel: u32) -> u32 {
  return (batch * params.steps + step) * CHANNELS + channel;
}

// The input from `back` steps before `step`.
fn earlier(batch: u32, step: u32, channel: u32, back: u32) -> f32 {
#if PAST
  return select(0.0, past((batch * CHANNELS + channel + 1u) * PAST - min(back, PAST)), back <= PAST);
#else
  return select(0.0, input(place_of(batch, step - min(back, step), channel)), back <= step);
#end
}

fn run(group: u32, thread: u32) {
  let number = group * THREADS + thread;
  let channel = number % CHANNELS;
  let first = number / CHANNELS % params.spans * params.span;
  let batch = number / CHANNELS / params.spans;
  if batch >= params.batch {
    return;
  }

#for t in TAPS
  let weight_$t = weight(channel * TAPS + ${t}u);
#end
  // Oldest first. The last place takes each new input.
  var seen: array<f32, KEPT + 1u>;
#for k in KEPT
  seen[$k] = earlier(batch, first, channel, KEPT - ${k}u);
#end

  for (var step = first; step < min(first + params.span, params.steps); step++) {
    seen[KEPT] = input(place_of(batch, step, channel));
#for k in KEPT
    seen[$k] = seen[$k + 1];
#end
#if OUTPUT
    var sum = 0.0;
#for t in TAPS
    sum = fma(weight_$t, seen[KEPT - TAPS + ${t}u], sum);
#end
    store_output(place_of(batch, step, channel), sum);
#end
  }

#if NEW_PAST
#for p in PAST
  store_past((batch * CHANNELS + channel) * PAST + ${p}u, seen[KEPT - PAST + ${p}u]);
#end
#end
}
