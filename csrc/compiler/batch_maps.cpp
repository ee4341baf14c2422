#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "compiler/legality.h"
#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

constexpr size_t kMostStores = 16;
// Running a map early keeps its result for longer.
constexpr int64_t kMostHoistedElements = 4096;

bool try_to_join(Dataflow& flow, size_t number, size_t into, const Target& target) {
  if (flow.node(into).stores.size() >= kMostStores) return false;
  ir::Node batch = flow.node(into);
  batch.stores.push_back(flow.node(number).stores[0]);
  if (!fits_one_dispatch(batch, flow.graph(), target.capabilities)) return false;
  flow.remove(number);
  flow.replace(into, std::move(batch));
  return true;
}

}  // namespace

void batch_maps(Dataflow& flow, const Target& target) {
  // The batches that the plan starts with. In a decode step, they work out positions and slots from its input.
  std::vector<size_t> opening;
  bool is_opening = true;
  std::optional<size_t> open;
  for (size_t number = 0; number < flow.size(); ++number) {
    const ir::Node& node = flow.node(number);
    if (node.dead()) continue;
    if (node.family != ir::Family::Map || kernels::runs_as_transpose(node, target)) {
      open.reset();
      is_opening = false;
      continue;
    }
    const auto hoists_into = [&](size_t batch) {
      return flow.can_move(number, batch) && try_to_join(flow, number, batch, target);
    };
    const bool may_hoist = target.options.has_one_size && node.stores[0].place->count() <= kMostHoistedElements;
    if (may_hoist && std::ranges::any_of(opening, hoists_into)) continue;
    if (open && try_to_join(flow, number, *open, target)) continue;
    open = number;
    if (is_opening) opening.push_back(number);
  }
}

}  // namespace torchwick::compiler
