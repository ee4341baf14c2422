// A kernel cannot throw. It records the first fault, and the next readback raises it.

const INDEX_OUT_OF_RANGE = 1u;

const DIVISION_BY_ZERO = 2u;

fn report_fault(fault: u32, index: vec2u, size: i32) {
  if atomicAdd(&faults[4], 1u) == 0u {
    atomicStore(&faults[0], fault);
    atomicStore(&faults[1], index.x);
    atomicStore(&faults[2], index.y);
    atomicStore(&faults[3], u32(size));
  }
}

fn required(holds: bool, fault: u32) -> bool {
  if !holds {
    report_fault(fault, vec2u(), 0);
  }
  return holds;
}

fn index_in_range(index: vec2u, lowest: i32, size: i32) -> bool {
  let low = i32(index.x);
  return index.y == u32(low >> 31u) && low >= lowest && low < size;
}

fn checked_index(index: vec2u, lowest: i32, size: i32) -> i32 {
  if !index_in_range(index, lowest, size) {
    report_fault(INDEX_OUT_OF_RANGE, index, size);
    return 0;
  }
  return i32(index.x) + select(0, size, negative64(index));
}
