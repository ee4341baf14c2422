#pragma once

#include <string>

#include "base/error.h"

namespace torchwick {

// Empty if `action` throws nothing. Any other exception than ours fails the test.
std::string error_text(const auto& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace torchwick
