// The packets of windows.wgsl's matrix, for a tiled matmul.
//
// Defines:
//   SIDE  the operand that they are
// Hooks: raw_n

fn gathered(group: u32, row: u32, column: u32) -> Raw_$SIDE {
  let source = source_of(group, row, column);
  // A select would wait for the load.
  var packet = Raw_$SIDE();
  if source.is_inside {
    packet = raw_$SIDE(source.element);
  }
  return packet;
}
