#include "runtime/loaded_module.h"

#include <algorithm>
#include <fstream>

#include "base/arithmetic.h"
#include "base/error.h"
#include "runtime/devices.h"

namespace torchwick::runtime {
namespace {

constexpr int64_t kPieceBytes = 16 * kMiB;

Block read_weight(const std::filesystem::path& folder, const plan::Buffer& weight) {
  const std::filesystem::path path = folder / weight.source.file;
  std::ifstream file(path, std::ios::binary);
  file.seekg(weight.source.offset);
  Runtime& runtime = open_device(weight.device);
  Block block = runtime.allocate(weight.type.bytes);
  std::vector<char> piece;
  for (int64_t done = 0; done < weight.type.bytes; done += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, weight.type.bytes - done));
    if (!file.read(piece.data(), std::ssize(piece))) fail("{} is missing or cut short", path.string());
    runtime.upload(*block, done, std::as_bytes(std::span(piece)));
  }
  return block;
}

}  // namespace

LoadedModule::LoadedModule(const std::filesystem::path& path) : module_(plan::Module::open(path)) {
  for (const auto& [name, buffer] : module_.buffers) {
    if (buffer.is_weight) weights_.emplace(name, read_weight(path.parent_path(), buffer));
  }
  for (const auto& [name, program] : plan::Module(module_).programs) load(name, program);
}

void LoadedModule::load(const std::string& name, std::shared_ptr<const plan::Program> program) {
  LoadedProgram loaded{program, {}};
  for (const plan::Program::Stage& stage : program->stages) {
    auto& executables = loaded.executables.emplace_back();
    for (const plan::Program::Part& part : stage.parts) executables.push_back(open_device(part.device).load(part.plan));
  }
  const std::lock_guard lock(mutex_);
  module_.programs[name] = std::move(program);
  programs_[name] = std::make_shared<const LoadedProgram>(std::move(loaded));
}

void LoadedModule::add(const std::string& name, plan::Program program, std::span<const plan::Buffer> buffers) {
  {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (program.arguments[i] != plan::kInput) module_.declare(program.arguments[i], buffers[i]);
    }
  }
  load(name, std::make_shared<const plan::Program>(std::move(program)));
}

std::shared_ptr<const LoadedProgram> LoadedModule::program(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = programs_.find(name);
  return found == programs_.end() ? nullptr : found->second;
}

const plan::Buffer& LoadedModule::buffer(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  return module_.buffers.at(name);
}

Memory* LoadedModule::weight(std::string_view name) const {
  const auto found = weights_.find(name);
  return found == weights_.end() ? nullptr : found->second.get();
}

plan::Module LoadedModule::contents() const {
  const std::lock_guard lock(mutex_);
  return module_;
}

}  // namespace torchwick::runtime
