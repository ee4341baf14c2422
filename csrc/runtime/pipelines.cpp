#include <cstdio>
#include <set>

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

std::shared_ptr<gpu::Pipeline> Runtime::pipeline_for(const plan::Shader& shader) {
  return pipelines_.find_or_make(shader.source, [&] { return build(shader, device_, settings_); });
}

void Runtime::build_pipelines(std::span<const plan::Plan> plans) {
  const Session session(*this);
  std::set<const plan::Shader*> seen;
  std::set<std::string_view> sources;
  std::vector<const plan::Shader*> missing;
  for (const plan::Plan& plan : plans) {
    for (const plan::Dispatch& dispatch : plan.dispatches) {
      const plan::Shader* shader = dispatch.shader.get();
      if (!seen.insert(shader).second || pipelines_.find(shader->source) != nullptr) continue;
      if (sources.insert(shader->source).second) missing.push_back(shader);
    }
  }
  std::vector<std::shared_ptr<gpu::Pipeline>> built(missing.size());
  in_parallel(missing.size(), [&](size_t i) { built[i] = build(*missing[i], device_, settings_); });
  for (size_t i = 0; i < missing.size(); ++i) pipelines_.find_or_make(missing[i]->source, [&] { return built[i]; });
}

}  // namespace torchwick::runtime
