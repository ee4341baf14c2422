#pragma once

#include <c10/util/Exception.h>

#include "base/error.h"

namespace torchwick::backend {

// The device has the op, but not for these arguments; it runs on the CPU instead. Thrown before anything is written.
struct Unsupported : Error {
  using Error::Error;
};

// The op needs real data, so it cannot be part of a compiled plan.
struct NotRecordable : Error {
  NotRecordable() : Error("an op needs the contents of a tensor, or draws random numbers") { ++made; }

  // One that passes through a kernel written in Python loses its type.
  static inline thread_local uint64_t made = 0;
};

// Gives the core's errors the types that Python sees as torch.OutOfMemoryError and IndexError.
template <class Body>
decltype(auto) with_torch_errors(Body&& body) {
  try {
    return body();
  } catch (const OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  } catch (const IndexOutOfRange& error) {
    C10_THROW_ERROR(IndexError, error.what());
  }
}

}  // namespace torchwick::backend
