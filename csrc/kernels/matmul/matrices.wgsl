// Subgroup matrices, which a subgroup's threads load, multiply and store together. They lie in `staged`, an array of
// vec4u; places and strides count its items. Kernels call the built-in functions directly: behind functions of
// ours, NVIDIA's code is a fifth slower.
//
// Defines:
//   MATRIX_ROWS, MATRIX_COLUMNS, MATRIX_DEPTH  the shape of one multiplication
//   F32_OPERANDS                               otherwise they are f16

#if F32_OPERANDS
alias Operand = f32;
#else
alias Operand = f16;
#end

alias Left = subgroup_matrix_left<Operand, MATRIX_DEPTH, MATRIX_ROWS>;
alias Right = subgroup_matrix_right<Operand, MATRIX_COLUMNS, MATRIX_DEPTH>;
alias Sums = subgroup_matrix_result<f32, MATRIX_COLUMNS, MATRIX_ROWS>;
