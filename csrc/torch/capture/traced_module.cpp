#include "torch/capture/traced_module.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "base/arithmetic.h"
#include "torch/dispatch/recorder.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

void write_weight(const c10::Storage& storage, int64_t bytes, std::ostream& file) {
  std::vector<char> piece;
  for (int64_t done = 0; done < bytes; done += std::ssize(piece)) {
    piece.resize(std::min(64 * kMiB, bytes - done));
    const runtime::Download download{allocation_of(storage)->block.get(), done,
                                     std::as_writable_bytes(std::span(piece))};
    runtime::open_device(storage.device().index()).download({&download, 1});
    file.write(piece.data(), std::ssize(piece));
  }
}

}  // namespace

TracedModule::TracedModule(std::map<uintptr_t, std::string> names)
    : loaded_(std::make_shared<runtime::LoadedModule>()), names_(std::move(names)) {}

TracedModule::TracedModule(const std::filesystem::path& path)
    : loaded_(with_torch_errors([&] { return std::make_shared<runtime::LoadedModule>(path); })) {}

std::string TracedModule::name_weight(const c10::Storage& storage) {
  const std::lock_guard lock(mutex_);
  const auto address = reinterpret_cast<uintptr_t>(storage.data());
  const std::string& name = names_.try_emplace(address, fmt::format("@constant.{}", names_.size())).first->second;
  weights_.try_emplace(name, storage.getWeakStorageImpl());
  return name;
}

c10::Storage TracedModule::weight(const std::string& name) {
  const std::lock_guard lock(mutex_);
  c10::Storage storage(weights_.at(name).lock());
  TORCH_CHECK(storage && storage.nbytes() > 0, "the tensor \"", name,
              "\", which a traced function used, has been freed");
  return storage;
}

void TracedModule::save(const std::filesystem::path& path) {
  plan::Module module = loaded_->contents();
  const std::filesystem::path beside = std::filesystem::path(path).concat(".weights");
  std::ofstream file(beside, std::ios::binary);
  for (auto& [name, buffer] : module.buffers) {
    if (!buffer.is_weight) continue;
    buffer.source = {beside.filename().string(), file.tellp()};
    write_weight(weight(name), buffer.type.bytes, file);
  }
  if (!file.flush()) fail("cannot write {}", beside.string());
  module.save(path);
}

TracedInstance::TracedInstance(std::shared_ptr<TracedModule> module, c10::Device device)
    : module_(std::move(module)),
      device_(kWebGpu, device.has_index() ? device.index() : current_device()),
      instance_(module_->loaded(), device_.index(), std::bind_front(&TracedInstance::find_weight, this)) {}

runtime::Instance::Bound TracedInstance::find_weight(const std::string& name) {
  const c10::Storage& storage = weights_.emplace_back(module_->weight(name));
  return {allocation_of(storage)->block.get(), buffer_type_of(storage), storage.device().index()};
}

void TracedInstance::bind(const std::string& name, const at::Tensor& tensor, bool may_grow) {
  TORCH_CHECK(on_webgpu(tensor) && tensor.numel() > 0, "\"", name, "\" needs a tensor on the device that is not empty");
  Variable variable{tensor.storage(), buffer_type_of(tensor.storage(), dtype_of(tensor))};
  variable.type.may_grow = may_grow;
  check_has_memory(*allocation_of(tensor.storage()));
  instance_.bind(name, {allocation_of(tensor.storage())->block.get(), variable.type, tensor.device().index()});
  variables_.insert_or_assign(name, std::move(variable));
}

void TracedInstance::unbind(const std::string& name) {
  instance_.unbind(name);
  variables_.erase(name);
}

void TracedInstance::trace(const std::string& name, const std::function<void(at::Tensor)>& function,
                           int64_t input_words, const engine::Options& options, bool sizes_vary) {
  const at::Tensor input = new_tensor({input_words}, {}, at::kInt, device_);
  const TracedFunction traced([&] { function(input); }, device_);

  std::vector<std::string> names;
  std::vector<plan::Buffer> buffers;
  for (const c10::Storage& storage : traced.arguments()) {
    const auto variable = std::ranges::find_if(
        variables_, [&](const auto& each) { return each.second.storage.data() == storage.data(); });
    const bool is_input = storage.is_alias_of(input.storage());
    const bool is_variable = variable != variables_.end();
    names.push_back(is_input      ? std::string(plan::kInput)
                    : is_variable ? variable->first
                                  : module_->name_weight(storage));
    buffers.push_back(
        {is_variable ? variable->second.type : buffer_type_of(storage), storage.device().index(), !is_variable});
  }

  with_torch_errors([&] {
    plan::Program program = traced.compile(std::move(names), [&](ir::Graph graph, c10::DeviceIndex device) {
      engine::Engine& engine = engine::Engine::of_device(device);
      if (sizes_vary) engine.prepare_other_sizes(graph, options);
      return engine.compile(std::move(graph), options);
    });
    program.input_bytes = static_cast<int64_t>(input.nbytes());
    module_->loaded()->add(name, std::move(program), buffers);
  });
}

}  // namespace torchwick::backend
