#include "base/settings.h"

#include <charconv>
#include <cstdlib>
#include <sstream>

#include "base/error.h"

namespace torchwick {

std::string environment_text(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool environment_flag(const char* name) {
  const std::string value = environment_text(name);
  if (!value.empty() && value != "0" && value != "1") fail("{} is \"{}\"; set it to 0 or 1", name, value);
  return value == "1";
}

Settings Settings::from_environment() {
  Settings settings;
  settings.adapter = environment_text("TORCHWICK_ADAPTER");
  settings.shader_checks = environment_flag("TORCHWICK_CHECKS");

  const std::string limits = environment_text("TORCHWICK_LIMITS");
  if (!limits.empty() && limits != "core") fail(R"(TORCHWICK_LIMITS is "{}"; set it to "core" or unset it)", limits);
  settings.core_limits = limits == "core";

  if (const std::string budget = environment_text("TORCHWICK_MEMORY_LIMIT"); !budget.empty()) {
    const auto [end, error] = std::from_chars(budget.data(), budget.data() + budget.size(), settings.memory_limit);
    if (error != std::errc() || *end != '\0' || settings.memory_limit <= 0) {
      fail("TORCHWICK_MEMORY_LIMIT is \"{}\"; set it to a number of bytes", budget);
    }
  }

  std::istringstream topics(environment_text("TORCHWICK_DEBUG"));
  for (std::string topic; std::getline(topics, topic, ',');) {
    if (topic == "plan") {
      settings.show_plans = true;
    } else if (topic == "wgsl") {
      settings.show_wgsl = true;
    } else if (topic == "time") {
      settings.show_times = true;
    } else {
      fail("TORCHWICK_DEBUG names \"{}\"; its topics are plan, wgsl and time, with commas between", topic);
    }
  }
  return settings;
}

}  // namespace torchwick
