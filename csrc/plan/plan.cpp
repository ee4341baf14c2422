#include "plan/plan.h"

#include <numeric>

#include "base/error.h"

#include <algorithm>

namespace torchwick::plan {

size_t binding_of(const Dispatch& dispatch, ir::BufferId buffer) {
  return std::ranges::find(dispatch.bindings, buffer, &Binding::buffer) - dispatch.bindings.begin();
}

int64_t scaled(int64_t work, int64_t part, int64_t whole) {
  return static_cast<int64_t>(static_cast<double>(work) * static_cast<double>(part) / static_cast<double>(whole));
}

std::string describe(const Dispatch& dispatch) {
  std::string reads;
  std::string writes;
  for (size_t i = 0; i < dispatch.bindings.size(); ++i) {
    const ir::BufferId buffer = dispatch.bindings[i].buffer;
    if (buffer != kFaultBuffer) (dispatch.shader->writable[i] ? writes : reads) += fmt::format(" %{}", buffer);
  }
  return fmt::format("{} x{}:{} ->{}", dispatch.shader->name, dispatch.workgroups, reads, writes);
}

std::string describe(const Plan& plan) {
  const int64_t scratch = std::accumulate(plan.scratch_bytes.begin(), plan.scratch_bytes.end(), int64_t{0});
  std::string text = fmt::format("plan: {} dispatches, {} arguments, {} of scratch\n", plan.dispatches.size(),
                                 plan.argument_count, format_bytes(scratch));
  for (const Dispatch& dispatch : plan.dispatches) text += fmt::format("  {}\n", describe(dispatch));
  return text;
}

}  // namespace torchwick::plan
