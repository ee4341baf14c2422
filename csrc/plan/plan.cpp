#include "plan/plan.h"

#include <numeric>

#include "base/error.h"

namespace torchwick::plan {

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
