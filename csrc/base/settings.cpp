#include "base/settings.h"

#include <charconv>
#include <cstdlib>
#include <map>
#include <regex>
#include <sstream>

#include "base/error.h"

namespace torchwick {
namespace {

void read_number(const char* variable, std::string_view unit, int64_t least, int64_t& number) {
  const std::string text = environment_text(variable);
  if (text.empty()) return;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0' || number < least) {
    fail("{} is \"{}\"; set it to a number of {}, {} or more", variable, text, unit, least);
  }
}

void read_switches(std::string_view variable, const std::string& list, const std::map<std::string, bool*>& switches) {
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');) {
    const auto found = switches.find(name);
    if (found == switches.end()) {
      std::string known;
      for (const auto& [each, flag] : switches) known += (known.empty() ? "" : ", ") + each;
      fail("{} names \"{}\"; it takes any of {}, with commas between", variable, name, known);
    }
    *found->second = true;
  }
}

MatrixShape read_matrix_shape(const std::string& text) {
  std::smatch parts;
  if (!std::regex_match(text, parts, std::regex("matrices-(8|16)x(8|16)x(8|16)-(f16|f32)-(8|16|32)"))) {
    fail("TORCHWICK_EMULATE is \"{}\"; a shape is written as matrices-8x8x16-f16-8, with its subgroup size last", text);
  }
  return {.rows = std::stoi(parts[1]),
          .columns = std::stoi(parts[2]),
          .depth = std::stoi(parts[3]),
          .f32_operands = parts[4] == "f32",
          .subgroup_size = std::stoi(parts[5]),
          .is_emulated = true};
}

}  // namespace

std::string environment_text(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool environment_flag(const char* name) {
  const std::string value = environment_text(name);
  if (!value.empty() && value != "0" && value != "1") fail("{} is \"{}\"; set it to 0 or 1", name, value);
  return value == "1";
}

void KernelSettings::read(const std::string& variable, const std::string& value) {
  if (variable == "TORCHWICK_PROFILE") {
    profile = value;
  } else if (variable == "TORCHWICK_LIMITS") {
    if (!value.empty() && value != "core") fail(R"(TORCHWICK_LIMITS is "{}"; set it to "core" or unset it)", value);
    core_limits = value == "core";
  } else if (variable == "TORCHWICK_SAFE") {
    read_switches(variable, value,
                  {{"subnormals", &safe_subnormals},
                   {"math", &safe_math},
                   {"subgroups", &safe_subgroups},
                   {"matrices", &safe_matrices},
                   {"activations", &safe_activations}});
  } else if (value.starts_with("matrices-")) {
    emulated_matrices = read_matrix_shape(value);
  } else {
    read_switches(
        variable, value,
        {{"flushed-subnormals", &flushes_subnormals}, {"passing-probes", &passes_probes}, {"no-gpu", &has_no_gpu}});
  }
}

const Settings& Settings::of_process() {
  static const Settings settings = [] {
    Settings read;
    read.adapter = environment_text("TORCHWICK_ADAPTER");
    read.shader_checks = environment_flag("TORCHWICK_CHECKS");
    read.shader_folder = environment_text("TORCHWICK_SHADER_FOLDER");
    read_number("TORCHWICK_MEMORY_LIMIT", "bytes", 1, read.memory_limit);
    read_number("TORCHWICK_BUFFER_LIMIT", "bytes", kMiB, read.buffer_limit);
    read_number("TORCHWICK_TIMEOUT", "seconds", 1, read.timeout_seconds);
    read_switches("TORCHWICK_DEBUG", environment_text("TORCHWICK_DEBUG"),
                  {{"plan", &read.show_plans}, {"wgsl", &read.show_wgsl}, {"time", &read.show_times}});
    for (const char* variable : {"TORCHWICK_PROFILE", "TORCHWICK_LIMITS", "TORCHWICK_SAFE", "TORCHWICK_EMULATE"}) {
      read.kernels.read(variable, environment_text(variable));
    }
    return read;
  }();
  return settings;
}

}  // namespace torchwick
