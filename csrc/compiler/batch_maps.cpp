#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/passes.h"

namespace torchwick::compiler {

void batch_maps(Dataflow& flow, const Target& target) {
  constexpr size_t kMostStores = 16;
  const size_t none = flow.size();
  size_t open = none;
  for (size_t number = 0; number < flow.size(); ++number) {
    const ir::Node& node = flow.node(number);
    if (node.dead()) continue;
    if (node.family != ir::Family::Map || kernels::runs_as_transpose(node, target)) {
      open = none;
      continue;
    }
    if (open != none && flow.node(open).stores.size() < kMostStores) {
      ir::Node batch = flow.node(open);
      batch.stores.push_back(node.stores[0]);
      if (fits_one_dispatch(batch, flow.graph(), target.capabilities)) {
        flow.remove(number);
        flow.replace(open, std::move(batch));
        continue;
      }
    }
    open = number;
  }
}

}  // namespace torchwick::compiler
