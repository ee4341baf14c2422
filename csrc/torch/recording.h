#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "engine/decode_loop.h"

namespace torchwick::backend {

// The ops that a function ran, as one plan. Its results are whatever it wrote to tensors that already existed.
// A run may swap the `arguments` for others of the same layout. Other tensors that it used, such as weights, stay
// bound, but are not kept alive.
class Recording {
 public:
  Recording(const std::function<void()>& function, const std::vector<at::Tensor>& arguments, bool sizes_vary);

  void run(const std::vector<at::Tensor>& arguments) const;
  // Runs as the loop's step. The first two arguments are the loop's tokens and its ended rows.
  void repeat(const std::vector<at::Tensor>& arguments, engine::DecodeLoop& loop, int64_t steps,
              const engine::DecodeLoop::Observer& observer) const;

 private:
  struct Bound {
    std::vector<c10::Storage> storages;
    std::vector<runtime::Memory*> memory;
  };
  Bound bind(const std::vector<at::Tensor>& arguments) const;

  runtime::Runtime* runtime_;
  std::shared_ptr<const runtime::Executable> executable_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> captured_;
  // Of the arguments, and then of the captured storages.
  std::vector<size_t> sizes_;
};

}  // namespace torchwick::backend
