#include "runtime/loaded_module.h"

#include "runtime/devices.h"

namespace torchwick::runtime {

void LoadedModule::add(const std::string& name, plan::Program program, std::span<const plan::Buffer> buffers) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (program.arguments[i] != plan::kInput) module_.declare(program.arguments[i], buffers[i]);
  }
  module_.programs[name] = std::make_shared<const plan::Program>(std::move(program));
  loaded_.erase(name);
}

bool LoadedModule::has(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  return module_.programs.contains(name);
}

void LoadedModule::build_shaders(std::span<const std::string> programs) const {
  const plan::Module module = contents();
  std::map<int, std::vector<plan::Plan>> by_device;
  for (const std::string& name : programs) {
    for (const plan::Program::Stage& stage : module.programs.at(name)->stages) {
      for (const plan::Program::Part& part : stage.parts) by_device[part.device].push_back(part.plan);
    }
  }
  for (const auto& [device, plans] : by_device) open_device(device).build_pipelines(plans);
}

std::shared_ptr<const LoadedProgram> LoadedModule::program(std::string_view name) const {
  std::unique_lock lock(mutex_);
  if (const auto found = loaded_.find(name); found != loaded_.end()) return found->second;
  const auto found = module_.programs.find(name);
  if (found == module_.programs.end()) return nullptr;
  LoadedProgram loaded{found->second, {}};
  // Other threads go on with their own programs while shaders compile.
  lock.unlock();
  for (const plan::Program::Stage& stage : loaded.program->stages) {
    auto& executables = loaded.executables.emplace_back();
    for (const plan::Program::Part& part : stage.parts) executables.push_back(open_device(part.device).load(part.plan));
  }
  lock.lock();
  return loaded_.try_emplace(std::string(name), std::make_shared<const LoadedProgram>(std::move(loaded))).first->second;
}

const plan::Buffer& LoadedModule::buffer(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  return module_.buffers.at(name);
}

plan::Module LoadedModule::contents() const {
  const std::lock_guard lock(mutex_);
  return module_;
}

}  // namespace torchwick::runtime
