@compute @workgroup_size(THREADS)
#if SUBGROUP
#if SETS_SUBGROUP
@subgroup_size(SUBGROUP)
#end
#if EMULATED
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let subgroup = thread / SUBGROUP;
  lane = thread % SUBGROUP;
#else
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32,
        @builtin(subgroup_id) subgroup: u32) {
#end
#else
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
#end
  let group = params.first_workgroup + id.y * GRID_WIDTH + id.x;
  if group < params.end_workgroup {
#if SUBGROUP
    run(group, thread, subgroup);
#else
    run(group, thread);
#end
  }
}
