#include "kernels/probes.h"

#include <bit>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "kernels/hooks.h"

namespace torchwick::kernels {
namespace {

constexpr uint32_t kWrongHalves = 1;
constexpr uint32_t kWrongMath = 2;
// And the bits above it, for each wider shuffle.
constexpr uint32_t kWrongShuffle = 4;

// The bits that any thread stores.
uint32_t failures(std::string_view skeleton, int threads, const Capabilities& capabilities, const ProbeRunner& run,
                  const std::function<void(Hooks&)>& specialise) {
  ir::Graph graph;
  const Target target{capabilities};
  const ir::Expr bits = ir::result(0, ir::DType::I32);
  const ir::BufferId buffer = graph.add_buffer(int64_t{4} * threads, true);
  Hooks hooks(graph, target, {skeleton}, threads);
  hooks.add_store("store", {ir::load(buffer, ir::DType::I32, ir::Layout::contiguous(threads)), bits}, {bits});
  hooks.write_stores();
  hooks.add_parameter("zero", 0);
  specialise(hooks);

  std::vector<uint32_t> words(threads);
  run({.argument_count = 1, .scratch_bytes = {}, .dispatches = {hooks.finish(std::string(skeleton), 1)}}, words);
  return std::reduce(words.begin(), words.end(), 0U, std::bit_or());
}

bool matrices_work(const MatrixShape& shape, const Capabilities& capabilities, const ProbeRunner& run) {
  try {
    return failures("probe_matrices", 2 * shape.subgroup_size, capabilities, run,
                    [&](Hooks& hooks) { hooks.use_matrices(shape); }) == 0;
  } catch (const Error&) {
    // The feature is experimental, and a driver may refuse a shape that it has offered.
    return false;
  }
}

}  // namespace

Capabilities probe(Capabilities hoped_for, const ProbeRunner& run) {
  const int shuffles = std::countr_zero(static_cast<unsigned>(hoped_for.min_subgroup_size));
  const uint32_t wrong = failures("probe", 256, hoped_for, run, [&](Hooks& hooks) {
    hooks.define("SHUFFLES", shuffles);
    hooks.define("WRONG_HALVES", kWrongHalves);
    hooks.define("WRONG_MATH", kWrongMath);
    hooks.define("WRONG_SHUFFLE", kWrongShuffle);
    hooks.add_parameter("infinity", 0x7f800000);
  });
  Capabilities found = hoped_for;
  found.has_exact_halves &= (wrong & kWrongHalves) == 0;
  found.has_ieee_math &= (wrong & kWrongMath) == 0;
  found.min_subgroup_size = 1 << std::min(shuffles, std::countr_zero(wrong / kWrongShuffle));
  if (found.matrices && !matrices_work(*found.matrices, found, run)) found.matrices.reset();
  return found;
}

}  // namespace torchwick::kernels
