#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

// The extensions catch what the core throws, and Apple's runtime tells types apart by their exported symbols.
#ifdef _WIN32
#define TORCHWICK_THROWN
#else
#define TORCHWICK_THROWN [[gnu::visibility("default")]]
#endif

namespace torchwick {

struct TORCHWICK_THROWN Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TORCHWICK_THROWN OutOfMemory : Error {
  using Error::Error;
};

struct TORCHWICK_THROWN IndexOutOfRange : Error {
  using Error::Error;
};

template <class Exception = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

inline std::string format_bytes(uint64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (bytes >= 1U << 30) return fmt::format("{:.1f} GiB", size / (1U << 30));
  if (bytes >= 1U << 20) return fmt::format("{:.1f} MiB", size / (1U << 20));
  return fmt::format("{} bytes", bytes);
}

}  // namespace torchwick
