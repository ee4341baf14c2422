#include "torch/capture/traced_module.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "torch/dispatch/recorder.h"
#include "torch/errors.h"
#include "weights/loader.h"

namespace torchwick::backend {
namespace {

// Far more than tables such as RoPE's take. Anything larger is a weight, of which a cache may hold no copy.
constexpr int64_t kMostConstantBytes = 64 * kMiB;

std::string contents_of(runtime::Memory& memory, const plan::Buffer& buffer) {
  std::string contents(buffer.type.bytes, 0);
  const runtime::Download download{&memory, 0, std::as_writable_bytes(std::span(contents))};
  runtime::open_device(buffer.device).download({&download, 1});
  return contents;
}

}  // namespace

TracedModule::TracedModule(const std::map<std::string, at::Tensor>& named, std::string_view saved) {
  const auto add = [&](const std::string& name, const c10::Storage& storage) {
    names_.try_emplace(storage.data(), name);
    weights_.try_emplace(name, storage.getWeakStorageImpl());
  };
  for (const auto& [name, tensor] : named) add(name, tensor.storage());
  plan::Module module = saved.empty() ? plan::Module() : plan::Module::open(saved);
  weights::Loader loader;
  for (const auto& [name, buffer] : module.buffers) {
    if (!buffer.is_weight || named.contains(name)) continue;
    Allocation allocation{buffer.type.bytes, with_torch_errors([&] { return loader.load(buffer); })};
    add(name, constants_.emplace_back(
                  storage_over(std::move(allocation), {kWebGpu, static_cast<c10::DeviceIndex>(buffer.device)})));
  }
  loaded_ = std::make_shared<runtime::LoadedModule>(std::move(module));
}

std::string TracedModule::name_weight(const c10::Storage& storage) {
  const std::lock_guard lock(mutex_);
  std::string& name = names_[storage.data()];
  for (size_t number = weights_.size(); name.empty(); ++number) {
    if (std::string free = fmt::format("@constant.{}", number); !weights_.contains(free)) name = std::move(free);
  }
  weights_.try_emplace(name, storage.getWeakStorageImpl());
  return name;
}

c10::Storage TracedModule::weight(const std::string& name) {
  const std::lock_guard lock(mutex_);
  c10::Storage storage(weights_.at(name).lock());
  if (!storage || storage.nbytes() == 0) fail("the tensor \"{}\", which a traced function used, has been freed", name);
  return storage;
}

std::string TracedModule::save(const std::map<std::string, plan::Source>& sources) {
  plan::Module module = loaded_->contents();
  weights::Loader loader;
  int64_t constant_bytes = 0;
  for (auto& [name, buffer] : module.buffers) {
    if (!buffer.is_weight) continue;
    const c10::Storage storage = weight(name);
    runtime::Memory& memory = *allocation_of(storage)->block;
    if (const auto source = sources.find(name); source != sources.end()) {
      buffer.source = source->second;
      if (!buffer.source.files.empty() && !loader.would_give(buffer, memory))
        fail("{} is not as its file has it", name);
    } else {
      constant_bytes += buffer.type.bytes;
      if (constant_bytes > kMostConstantBytes)
        fail("its constants, such as {}, take more than {}", name, format_bytes(kMostConstantBytes));
      buffer.source = {.contents = contents_of(memory, buffer)};
    }
  }
  return module.save();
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
