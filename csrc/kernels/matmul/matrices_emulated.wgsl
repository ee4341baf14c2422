// For tests: matrices.wgsl in core WGSL, for any shape. A right operand is only a view of `staged`.
// Loads and stores are renamed to the functions here, since those cannot take template arguments.

const PER_ITEM = 8u >> F32_OPERANDS;
const OWN_SUMS = max(MATRIX_ROWS * MATRIX_COLUMNS / SUBGROUP, 4u);

struct View {
  first: u32,
  row_step: u32,
  column_step: u32,
}

alias Sums = array<f32, OWN_SUMS>;
// The row of each quad of a lane's sums.
alias Left = array<f32, OWN_SUMS / 4u * MATRIX_DEPTH>;

var<private> lane: u32;

fn load_Right_row_major(at: u32, stride: u32) -> View {
  return View(at * PER_ITEM, stride * PER_ITEM, 1u);
}

fn load_Right_col_major(at: u32, stride: u32) -> View {
  return View(at * PER_ITEM, 1u, stride * PER_ITEM);
}

fn element_of(view: View, row: u32, column: u32) -> f32 {
  let at = view.first + row * view.row_step + column * view.column_step;
#if F32_OPERANDS
  return bitcast<f32>(staged[at / 4u][at % 4u]);
#else
  return unpack_halves(staged[at / 8u][at / 2u % 4u])[at % 2u];
#end
}

// A lane has whole items, since a write to part of a vector may write all of it.
fn place_of_sum(own: u32) -> vec2u {
  let number = (own / 4u * SUBGROUP + lane) * 4u + own % 4u;
  return vec2u(number / MATRIX_COLUMNS, number % MATRIX_COLUMNS);
}

fn own_rows(view: View) -> Left {
  var rows: Left;
  for (var i = 0u; i < OWN_SUMS / 4u * MATRIX_DEPTH; i++) {
    rows[i] = element_of(view, place_of_sum(i / MATRIX_DEPTH * 4u).x % MATRIX_ROWS, i % MATRIX_DEPTH);
  }
  return rows;
}

fn load_Left_row_major(at: u32, stride: u32) -> Left {
  return own_rows(load_Right_row_major(at, stride));
}

fn load_Left_col_major(at: u32, stride: u32) -> Left {
  return own_rows(load_Right_col_major(at, stride));
}

#if STAGES_LEFT
#else
fn load_halved(first: u32, stride: u32) -> Left {
  var rows: Left;
  for (var i = 0u; i < OWN_SUMS / 4u * MATRIX_DEPTH; i++) {
    let k = i % MATRIX_DEPTH;
    let item = b$HALVED_BINDING[first + place_of_sum(i / MATRIX_DEPTH * 4u).x % MATRIX_ROWS * stride + k / 8u];
    rows[i] = unpack_halves(item[k / 2u % 4u])[k % 2u];
  }
  return rows;
}
#end

fn load_Sums_row_major(first: u32, stride: u32) -> Sums {
  var sums: Sums;
  for (var own = 0u; own < OWN_SUMS; own++) {
    let at = place_of_sum(own);
    sums[own] = bitcast<f32>(staged[first + at.x % MATRIX_ROWS * stride + at.y / 4u][own % 4u]);
  }
  return sums;
}

fn subgroupMatrixMultiplyAccumulate(left: Left, right: View, sums: Sums) -> Sums {
  var rows = left;
  var added = sums;
  for (var step = 0u; step < OWN_SUMS * MATRIX_DEPTH; step++) {
    let at = place_of_sum(step / MATRIX_DEPTH);
    let k = step % MATRIX_DEPTH;
    added[step / MATRIX_DEPTH] += rows[step / (4u * MATRIX_DEPTH) * MATRIX_DEPTH + k] * element_of(right, k, at.y);
  }
  return added;
}

// Neighbouring rows share an item, so they take turns.
fn store_col_major(first: u32, sums: Sums, stride: u32) {
  var own_sums = sums;
  for (var turn = 0u; turn < 4u; turn++) {
    for (var own = 0u; own < OWN_SUMS; own++) {
      let at = place_of_sum(own);
      if at.x < MATRIX_ROWS && at.x % 4u == turn {
        staged[first + at.y * stride + at.x / 4u][turn] = bitcast<u32>(own_sums[own]);
      }
    }
    workgroupBarrier();
  }
}

fn store_row_major(first: u32, sums: Sums, stride: u32) {
  var own_sums = sums;
  for (var own = 0u; own < OWN_SUMS; own += 4u) {
    let at = place_of_sum(own);
    if at.x < MATRIX_ROWS {
      let quad = vec4f(own_sums[own], own_sums[own + 1u], own_sums[own + 2u], own_sums[own + 3u]);
      staged[first + at.x * stride + at.y / 4u] = bitcast<vec4u>(quad);
    }
  }
}
