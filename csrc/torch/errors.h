#pragma once

#include <c10/util/Exception.h>

#include <string>

#include "base/error.h"

namespace torchwick::backend {

// The device has the op, but not for these arguments; it runs on the CPU instead. Thrown before anything is written.
struct Unsupported : Error {
  using Error::Error;
};

// The op cannot be part of a compiled plan, for the reason given.
struct NotRecordable : Error {
  explicit NotRecordable(const std::string& reason) : Error(reason) {
    ++made;
    latest_reason = reason;
  }

  // One that passes through Python loses its type, and may be caught there.
  static inline thread_local uint64_t made = 0;
  static inline thread_local std::string latest_reason;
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
