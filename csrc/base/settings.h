#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "base/capabilities.h"

namespace torchwick {

// The settings that pick among kernel variants. They can change while a device is open.
struct KernelSettings {
  // Empty for the one that suits the adapter.
  std::string profile;
  bool core_limits = false;

  // Each takes the place of a failed probe.
  bool safe_subnormals = false;
  bool safe_math = false;
  bool safe_subgroups = false;
  bool safe_matrices = false;
  // Keeps activations from being rounded to 8 bits.
  bool safe_activations = false;

  // For tests.
  bool flushes_subnormals = false;
  bool passes_probes = false;
  bool has_no_gpu = false;
  std::optional<MatrixShape> emulated_matrices;

  // Takes the name and the value of a variable. Lists add to what is already set.
  void read(const std::string& variable, const std::string& value);
};

// The TORCHWICK_* variables that shape a device. They are read when adapters are first listed.
struct Settings {
  std::string adapter;
  int64_t memory_limit = std::numeric_limits<int64_t>::max();
  int64_t buffer_limit = std::numeric_limits<int64_t>::max();
  // Zero for the one that suits the adapter.
  int64_t timeout_seconds = 0;
  bool shader_checks = false;
  bool show_plans = false;
  bool show_wgsl = false;
  bool show_times = false;
  std::string shader_folder;
  KernelSettings kernels;

  static const Settings& of_process();
};

std::string environment_text(const char* name);
bool environment_flag(const char* name);

}  // namespace torchwick
