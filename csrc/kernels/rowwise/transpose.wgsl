// A map that reads along one dimension and writes along another. Its domain is a batch of matrices, whose rows are read
// together and whose columns are written together. A thread turns a block of 4 x 4.
//
// Hooks: column_quad, over the domain with each matrix transposed; store

// So many neighbouring threads read one run of memory. The next ones write beside them.
const READERS = 8u;

fn run(group: u32, thread: u32) {
  let unit = group * THREADS + thread;
  let across = params.columns / 4u;
  let down = (params.rows + 4u * READERS - 1u) / (4u * READERS);
  let band = unit / READERS / across;
  let matrix = band / down;
  let row = 4u * (band % down * READERS + unit % READERS);
  let column = 4u * (unit / READERS % across);
  if matrix >= params.matrices || row >= params.rows {
    return;
  }
  let start = matrix * params.rows * params.columns;
#for j in FOUR
  let quad_$j = column_quad(start + (column + ${j}u) * params.rows + row)[0];
#end
  let block = transpose(mat4x4f(quad_0, quad_1, quad_2, quad_3));
#for i in FOUR
  store(start + (row + ${i}u) * params.columns + column, array(block[$i]));
#end
}
