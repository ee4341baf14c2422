#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>

#include "base/parallel.h"
#include "runtime/runtime.h"
#include "runtime/session.h"

namespace torchwick::runtime {
namespace {

void save(const plan::Shader& shader, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  const std::filesystem::path file =
      folder / fmt::format("{}-{:016x}.wgsl", shader.name, std::hash<std::string>()(shader.source));
  if (!(std::ofstream(file) << shader.source)) fail("TORCHWICK_SHADER_FOLDER: \"{}\" cannot be written", file.string());
}

std::shared_ptr<gpu::Pipeline> build(const plan::Shader& shader, gpu::Device& device, const Settings& settings) {
  if (settings.show_wgsl) fmt::print(stderr, "// {}\n{}\n", shader.name, shader.source);
  if (!settings.shader_folder.empty()) save(shader, settings.shader_folder);
  ++counters().shaders_compiled;
  return std::make_shared<gpu::Pipeline>(device.create_pipeline(shader.name, shader.source, shader.writable));
}

}  // namespace

Runtime::Pipelines Runtime::pipelines_for(std::span<const plan::Plan> plans) {
  Pipelines found;
  // Several shaders may have one source.
  std::map<std::string_view, std::vector<const plan::Shader*>> missing;
  std::optional<Session> session(*this);
  for (const plan::Plan& plan : plans) {
    for (const plan::Dispatch& dispatch : plan.dispatches) {
      const plan::Shader* shader = dispatch.shader.get();
      if (found.contains(shader)) continue;
      const std::shared_ptr<gpu::Pipeline>* cached = pipelines_.find(shader->source);
      found[shader] = cached != nullptr ? *cached : nullptr;
      if (cached == nullptr) missing[shader->source].push_back(shader);
    }
  }
  session.reset();
  const std::vector<decltype(missing)::value_type> jobs(missing.begin(), missing.end());
  std::vector<std::shared_ptr<gpu::Pipeline>> built(jobs.size());
  const auto build_one = [&](size_t i) { built[i] = build(*jobs[i].second[0], device_, settings_); };
  if (settings_.show_wgsl) {
    // What a driver prints about a shader then follows its source.
    for (size_t i = 0; i < jobs.size(); ++i) build_one(i);
  } else {
    in_parallel(jobs.size(), build_one);
  }
  session.emplace(*this);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto pipeline = pipelines_.find_or_make(jobs[i].first, [&] { return built[i]; });
    for (const plan::Shader* shader : jobs[i].second) found[shader] = pipeline;
  }
  return found;
}

void Runtime::forget_pipelines() {
  const Session session(*this);
  pipelines_.clear();
}

void Runtime::build_pipelines(std::span<const plan::Plan> plans) { pipelines_for(plans); }

}  // namespace torchwick::runtime
