#pragma once

#include <string>
#include <string_view>

#include "ir/blocks.h"
#include "ir/dtype.h"

// WGSL for moving values between dtypes, and between memory and registers. Arguments and results are WGSL expressions.
namespace torchwick::kernels {

std::string_view wgsl_type(ir::DType dtype);

// The element that starts `shift` bits into `word`. For i64, `word` is a pair of words.
std::string decode(ir::DType dtype, std::string_view word, std::string_view shift);
// An element's bits, at the low end of a word that is otherwise zero.
std::string encode(ir::DType dtype, std::string_view value);
// Rounds or wraps as a conversion in memory would.
std::string convert(ir::DType from, ir::DType to, std::string_view value);

// Of what blocks.wgsl decodes: whether a strip may have an offset, and whether each two have the same factors.
bool has_offsets(const ir::BlockFormat& format);
bool strips_share_factors(const ir::BlockFormat& format);
// Whether its factors are f16, so that its weights are no finer than f16's subnormals.
bool has_f16_factors(const ir::BlockFormat& format);

}  // namespace torchwick::kernels
