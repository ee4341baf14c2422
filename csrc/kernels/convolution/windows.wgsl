// A convolution's input, seen as a matrix for each group. It has a row for each place of each item in the batch, and
// there a column for each channel of each tap. A kernel's loop changes only one of the two, and the driver moves the
// other's arithmetic out of it.
//
// Defines, where a numbers the axes from the innermost:
//   AXES, TAPS_a   how many there are, and the taps along each
//   CHANNELS_LAST  the order of the input's domain; otherwise the channels follow the batch

struct Source {
  element: u32,
  is_inside: bool,
}

fn source_of(group: u32, row: u32, column: u32) -> Source {
  var place = row;
  var tap = column / params.inputs;
  let channel = group * params.inputs + column % params.inputs;
  var at = 0u;
  var area = 1u;
  var is_inside = true;
#for a in AXES
  // Before the first source, this wraps around.
  let along_$a = place % params.places_$a * params.stride_$a - params.padding_$a + tap % TAPS_$a * params.dilation_$a;
  is_inside &= along_$a < params.sources_$a;
  at += along_$a * area;
  area *= params.sources_$a;
  place /= params.places_$a;
  tap /= TAPS_$a;
#end
#if CHANNELS_LAST
  return Source((place * area + at) * params.channels + channel, is_inside);
#else
  return Source((place * params.channels + channel) * area + at, is_inside);
#end
}
