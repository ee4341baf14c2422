#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <mutex>

#include "runtime/devices.h"

namespace torchwick::engine {

// Times the matmul kernel's tiles on one device, and remembers the fastest in a file that may be deleted at any time.
// Every tile adds in the same order, so the choice never shows in a result.
class Tuner {
 public:
  Tuner(runtime::Runtime& runtime, const runtime::Adapter& adapter, const std::filesystem::path& folder);

  size_t fastest_tile(int64_t batch, int64_t rows, int64_t columns);

 private:
  // Batch, rows and columns.
  using Shape = std::array<int64_t, 3>;

  size_t measure(const Shape& shape);
  void read_file();
  void write_file() const;

  runtime::Runtime& runtime_;
  std::filesystem::path file_;
  std::mutex mutex_;
  std::map<Shape, size_t> fastest_;
};

}  // namespace torchwick::engine
