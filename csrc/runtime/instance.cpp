#include "runtime/instance.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "runtime/devices.h"

namespace torchwick::runtime {
namespace {

// The host waits once for all of them.
void make_calls(std::span<const plan::Program::HostCall> calls, std::span<Memory* const> buffers) {
  std::vector<std::vector<std::byte>> inputs;
  std::vector<Download> downloads;
  inputs.reserve(calls.size());
  for (const auto& call : calls)
    downloads.push_back({buffers[call.input.buffer], 0, inputs.emplace_back(call.input.bytes)});
  open_device(calls[0].input.device).download(downloads);
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto& [buffer, device, bytes] = calls[i].output;
    std::vector<std::byte> output(calls[i].function ? bytes : 0);
    if (calls[i].function) calls[i].function(inputs[i], output);
    open_device(device).upload(*buffers[buffer], 0, calls[i].function ? output : inputs[i]);
  }
}

}  // namespace

Instance::Instance(std::shared_ptr<const LoadedModule> module, int device, FindWeight find_weight)
    : module_(std::move(module)), runtime_(open_device(device)), find_weight_(std::move(find_weight)) {}

void Instance::bind(const std::string& name, const Bound& bound) {
  unbind(name);
  bound_.emplace(name, bound);
}

void Instance::unbind(const std::string& name) {
  if (bound_.erase(name) == 0) return;
  for (auto& [_, ready] : ready_) {
    if (!ready.arguments.empty() && std::ranges::count(ready.loaded->program->arguments, name) > 0)
      ready.arguments.clear();
  }
}

const Instance::Bound& Instance::bound(std::string_view name) const {
  const auto found = bound_.find(name);
  if (found == bound_.end()) fail("the module's buffer \"{}\" has not been bound", name);
  return found->second;
}

Memory* Instance::checked(const std::string& name) {
  const plan::Buffer& buffer = module_->buffer(name);
  if (buffer.is_weight && !bound_.contains(name)) bound_.emplace(name, find_weight_(name));
  const Bound& bound = this->bound(name);
  if (!buffer.type.accepts(bound.type) || buffer.device != bound.device) {
    fail("the module's buffer \"{}\" is {} on device {}, and was bound to {} on device {}", name, describe(buffer.type),
         buffer.device, describe(bound.type), bound.device);
  }
  return bound.memory;
}

Instance::Ready& Instance::find(std::string_view program) {
  auto found = ready_.find(program);
  if (found == ready_.end()) {
    Ready made{module_->program(program)};
    if (!made.loaded) fail("the module has no program \"{}\"", program);
    found = ready_.emplace(program, std::move(made)).first;
  }
  return found->second;
}

Instance::Ready& Instance::ready(std::string_view program) {
  Ready& ready = find(program);
  if (ready.arguments.empty()) {
    std::vector<Memory*> arguments;
    for (const std::string& name : ready.loaded->program->arguments)
      arguments.push_back(name == plan::kInput ? nullptr : checked(name));
    ready.arguments = std::move(arguments);
  }
  return ready;
}

Instance::Input& Instance::input_of(Ready& ready, int use) {
  Input& input = ready.inputs[use];
  const int64_t bytes = ready.loaded->program->input_bytes;
  if (!input.memory && bytes > 0) input.memory = runtime_.allocate(bytes);
  return input;
}

void Instance::prepare(std::string_view program, int use) { input_of(find(program), use); }

void Instance::run(std::string_view program, std::span<const std::byte> input, Submit when, int use) {
  Ready& found = ready(program);
  if (const int64_t bytes = found.loaded->program->input_bytes; bytes != std::ssize(input))
    fail("the program \"{}\" takes an input of {} bytes, and not {}", program, bytes, input.size());
  Input& own = input_of(found, use);
  if (!std::ranges::equal(input, own.held)) {
    own.held.clear();
    runtime_.upload(*own.memory, 0, input);
    own.held.assign(input.begin(), input.end());
  }
  ++found.runs;
  Run run{found.loaded, found.arguments};
  std::ranges::replace(run.buffers, nullptr, own.memory.get());
  go_on(std::move(run), when);
}

std::map<std::string, int64_t> Instance::runs() const {
  std::map<std::string, int64_t> counts;
  for (const auto& [name, ready] : ready_) {
    if (ready.runs > 0) counts[name] = ready.runs;
  }
  return counts;
}

void Instance::resume(Submit when) {
  if (std::optional<Run> run = std::exchange(paused_, std::nullopt)) go_on(std::move(*run), when);
}

void Instance::go_on(Run run, Submit when) {
  const plan::Program& program = *run.loaded->program;
  const size_t first_temporary = program.arguments.size();
  run.buffers.resize(first_temporary + program.temporaries.size());
  // A device is idle while the host or another device works, so each stage starts as early as it can.
  if (!program.stages[0].calls.empty()) when = Submit::Early;
  std::vector<Memory*> arguments;
  while (run.stage < program.stages.size()) {
    const plan::Program::Stage& stage = program.stages[run.stage];
    for (const int buffer : stage.made) {
      const auto [bytes, device] = program.temporaries[buffer - first_temporary];
      run.buffers[buffer] = (run.temporaries[buffer] = open_device(device).allocate(bytes)).get();
    }
    for (size_t part = 0; part < stage.parts.size(); ++part) {
      arguments.clear();
      for (const int buffer : stage.parts[part].buffers) arguments.push_back(run.buffers[buffer]);
      open_device(stage.parts[part].device).run(*run.loaded->executables[run.stage][part], arguments, when);
    }
    for (const int buffer : stage.dropped) run.temporaries.erase(buffer);
    if (!stage.calls.empty()) make_calls(stage.calls, run.buffers);
    ++run.stage;
    if (stage.pauses) {
      paused_ = std::move(run);
      return;
    }
  }
}

}  // namespace torchwick::runtime
