#include "kernels/probes.h"

#include <bit>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "kernels/codegen/hooks.h"

namespace torchwick::kernels {
namespace {

constexpr uint32_t kWrongHalves = 1;
constexpr uint32_t kWrongMath = 2;
// And the bits above it, for each wider shuffle.
constexpr uint32_t kWrongShuffle = 4;

plan::Plan plan_of(std::string_view skeleton, int threads, const Capabilities& capabilities,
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
  return {.argument_count = 1, .scratch_bytes = {}, .dispatches = {hooks.finish(std::string(skeleton), 1)}};
}

// The bits that any thread stores.
uint32_t failures(plan::Plan plan, int threads, const ProbeRunner& run) {
  std::vector<uint32_t> words(threads);
  run(std::move(plan), words);
  return std::reduce(words.begin(), words.end(), 0U, std::bit_or());
}

bool matrices_work(const MatrixShape& shape, const Capabilities& capabilities, const ProbeRunner& run) {
  const int threads = 2 * shape.subgroup_size;
  const auto specialise = [&](Hooks& hooks) { hooks.use_matrices(shape); };
  try {
    return failures(plan_of("probe_matrices", threads, capabilities, specialise), threads, run) == 0;
  } catch (const Error&) {
    // The feature is experimental, and a driver may refuse a shape that it has offered.
    return false;
  }
}

int shuffles_of(const Capabilities& capabilities) {
  return std::countr_zero(static_cast<unsigned>(capabilities.min_subgroup_size));
}

}  // namespace

plan::Plan basic_probe(const Capabilities& hoped_for) {
  return plan_of("probe", kProbeThreads, hoped_for, [&](Hooks& hooks) {
    hooks.define("SHUFFLES", shuffles_of(hoped_for));
    hooks.define("WRONG_HALVES", hoped_for.has_exact_halves ? kWrongHalves : 0);
    hooks.define("WRONG_MATH", hoped_for.has_ieee_math ? kWrongMath : 0);
    hooks.define("WRONG_SHUFFLE", kWrongShuffle);
    hooks.add_parameter("infinity", 0x7f800000);
  });
}

Capabilities probe(Capabilities hoped_for, const ProbeRunner& run) {
  const uint32_t wrong = failures(basic_probe(hoped_for), kProbeThreads, run);
  Capabilities found = hoped_for;
  found.has_exact_halves &= (wrong & kWrongHalves) == 0;
  found.has_ieee_math &= (wrong & kWrongMath) == 0;
  found.min_subgroup_size = 1 << std::min(shuffles_of(hoped_for), std::countr_zero(wrong / kWrongShuffle));
  if (found.matrices && !matrices_work(*found.matrices, found, run)) found.matrices.reset();
  return found;
}

}  // namespace torchwick::kernels
