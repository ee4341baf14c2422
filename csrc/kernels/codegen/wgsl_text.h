#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace torchwick::kernels {

using Defines = std::map<std::string, int64_t, std::less<>>;

// The .wgsl files under kernels by name, without their group's folder and the extension. The build generates this.
const std::map<std::string_view, std::string_view>& embedded_wgsl();

// Expands the lines `#if NAME`, `#else`, `#for counter in NAME` and `#end`, and `$counter` or `${counter}` in a loop.
// Loops are unrolled here because drivers differ in what they unroll, and only unrolled sums stay in registers.
std::string expand_template(std::string_view text, const Defines& defines);

// The declarations from kernels/codegen/lib that `code` needs, directly or not. Those of the `variants` files
// take the place of their namesakes.
std::string library_for(std::string_view code, std::span<const std::string_view> variants);

}  // namespace torchwick::kernels
