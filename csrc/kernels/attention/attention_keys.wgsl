// Finds a key or a value in memory, for all the attention kernels.
//
// Defines:
//   PAGE      the keys in a page; 0 if they are not paged, and 1 with ONE_PAGE
//   ONE_PAGE  whether each head has only one
// Hooks: page_start

// What `place_of` needs to know of a head. A kernel keeps it, or a driver would load a page's start again and again.
fn origin_of(head: u32) -> u32 {
#if ONE_PAGE
  return u32(page_start(head));
#else
  return head;
#end
}

// Where a head's key or value starts, as the `raw_key` and `raw_value` functions count.
fn place_of(origin: u32, number: u32, depth: u32) -> u32 {
#if ONE_PAGE
  return origin + number * depth;
#else
#if PAGE
  return u32(page_start(origin * params.pages + number / PAGE)) + number % PAGE * depth;
#else
  return (origin * params.keys + number) * depth;
#end
#end
}
