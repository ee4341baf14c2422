#include <cstdio>
#include <map>

#include "base/parallel.h"
#include "runtime/runtime.h"
#include "runtime/session.h"

namespace torchwick::runtime {
namespace {

std::shared_ptr<gpu::Pipeline> build(const plan::Shader& shader, gpu::Device& device, const Settings& settings) {
  if (settings.show_wgsl) fmt::print(stderr, "// {}\n{}\n", shader.name, shader.source);
  ++counters().shaders_compiled;
  return std::make_shared<gpu::Pipeline>(device.create_pipeline(shader.name, shader.source, shader.writable));
}

}  // namespace

Runtime::Pipelines Runtime::pipelines_for(std::span<const plan::Plan> plans) {
  Pipelines found;
  // Several shaders may have one source.
  std::map<std::string_view, std::vector<const plan::Shader*>> missing;
  for (const plan::Plan& plan : plans) {
    for (const plan::Dispatch& dispatch : plan.dispatches) {
      const plan::Shader* shader = dispatch.shader.get();
      if (found.contains(shader)) continue;
      const std::shared_ptr<gpu::Pipeline>* cached = pipelines_.find(shader->source);
      found[shader] = cached != nullptr ? *cached : nullptr;
      if (cached == nullptr) missing[shader->source].push_back(shader);
    }
  }
  const std::vector<decltype(missing)::value_type> jobs(missing.begin(), missing.end());
  std::vector<std::shared_ptr<gpu::Pipeline>> built(jobs.size());
  in_parallel(jobs.size(), [&](size_t i) { built[i] = build(*jobs[i].second[0], device_, settings_); });
  for (size_t i = 0; i < jobs.size(); ++i) {
    pipelines_.find_or_make(jobs[i].first, [&] { return built[i]; });
    for (const plan::Shader* shader : jobs[i].second) found[shader] = built[i];
  }
  return found;
}

void Runtime::forget_pipelines() {
  const Session session(*this);
  pipelines_.clear();
}

void Runtime::build_pipelines(std::span<const plan::Plan> plans) {
  const Session session(*this);
  pipelines_for(plans);
}

}  // namespace torchwick::runtime
