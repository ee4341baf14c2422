// Finds a key or a value in memory, for all the attention kernels.
//
// Defines:
//   PAGE      the keys in a page; 0 if they are not paged
//   ONE_PAGE  whether each head has only one
// Hooks: page_start

// Where a head's key or value starts, as the `raw_key` and `raw_value` functions count.
fn place_of(head: u32, number: u32, depth: u32) -> u32 {
#if ONE_PAGE
  return u32(page_start(head)) + number * depth;
#else
#if PAGE
  return u32(page_start(head * params.pages + number / PAGE)) + number % PAGE * depth;
#else
  return (head * params.keys + number) * depth;
#end
#end
}
