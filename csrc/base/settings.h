#pragma once

#include <cstdint>
#include <limits>
#include <string>

namespace torchwick {

// The TORCHWICK_* variables that shape a device. They are read when adapters are first listed.
struct Settings {
  std::string adapter;
  int64_t memory_limit = std::numeric_limits<int64_t>::max();
  bool core_limits = false;
  bool shader_checks = false;
  bool show_plans = false;
  bool show_wgsl = false;
  bool show_times = false;

  static Settings from_environment();
};

std::string environment_text(const char* name);
bool environment_flag(const char* name);

}  // namespace torchwick
