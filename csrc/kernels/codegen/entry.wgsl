// Every shader ends with this. It calls the skeleton's `run`, for the slice of workgroups that a dispatch takes.
//
// Defines:
//   THREADS        in a workgroup; every skeleton has this, and FOUR for loops over a quad
//   GRID_WIDTH     the workgroups in a row of the dispatch
//   SUBGROUP       the size of a subgroup, in kernels on subgroup matrices; otherwise 0
//   SETS_SUBGROUP  whether the shader must ask for that size
//   EMULATED       whether plain WGSL stands in for the matrices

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
