#include "engine/targets.h"

#include <array>

#include "kernels/probes.h"
#include "runtime/counters.h"

namespace torchwick::engine {
namespace {

Capabilities allowed_by(const KernelSettings& settings, const Capabilities& offered) {
  Capabilities allowed = settings.core_limits ? runtime::core_capabilities(offered) : offered;
  allowed.has_exact_halves = !settings.safe_subnormals;
  allowed.has_ieee_math = !settings.safe_math;
  allowed.emulates_flushing = settings.flushes_subnormals;
  if (settings.safe_subgroups) allowed.min_subgroup_size = 1;
  if (settings.safe_subgroups || settings.safe_matrices) allowed.matrices.reset();
  if (settings.safe_activations) allowed.has_byte_products = false;
  if (settings.emulated_matrices) allowed.matrices = settings.emulated_matrices;
  return allowed;
}

void run_probe(runtime::Runtime& runtime, plan::Plan plan, std::span<uint32_t> words) {
  const runtime::Uncounted uncounted;
  const runtime::Block results = runtime.allocate(static_cast<int64_t>(words.size_bytes()));
  runtime.run(*runtime.load(std::move(plan)), std::array{results.get()});
  runtime.download(std::array{runtime::Download{results.get(), 0, std::as_writable_bytes(words)}});
}

}  // namespace

kernels::Target find_target(runtime::Runtime& runtime, const runtime::Adapter& adapter,
                            const KernelSettings& settings) {
  const kernels::Profile& profile =
      settings.profile.empty() ? kernels::profile_for(adapter.capabilities) : kernels::profile_named(settings.profile);
  Capabilities capabilities = allowed_by(settings, runtime.capabilities());
  if (!settings.passes_probes && !settings.has_no_gpu) {
    capabilities = kernels::probe(
        capabilities, [&](plan::Plan plan, std::span<uint32_t> words) { run_probe(runtime, std::move(plan), words); });
  }
  return {.capabilities = capabilities, .profile = profile};
}

plan::Plan probe_for(const Capabilities& hoped_for) { return kernels::basic_probe(hoped_for); }

int64_t probe_bytes() { return int64_t{4} * kernels::kProbeThreads; }

}  // namespace torchwick::engine
