// Where a head's key or value starts, as the `raw_key` and `raw_value` functions count.
fn place_of(head: u32, number: u32, depth: u32) -> u32 {
#if PAGE
  return u32(page_start(head * params.pages + number / PAGE)) + number % PAGE * depth;
#else
  return (head * params.keys + number) * depth;
#end
}
