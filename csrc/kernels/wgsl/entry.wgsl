@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = id.y * GRID_WIDTH + id.x;
  if group < params.workgroups {
    run(group, thread);
  }
}
