#include "plan/module.h"

#include "base/error.h"

namespace torchwick::plan {

bool BufferType::accepts(const BufferType& given) const {
  return dtype == given.dtype && blocks == given.blocks && (may_grow || bytes == given.bytes);
}

void Module::declare(const std::string& name, const Buffer& buffer) {
  const BufferType& known = buffers.try_emplace(name, buffer).first->second.type;
  if (!known.accepts(buffer.type))
    fail("the module's buffer \"{}\" is {}, and not {}", name, describe(known), describe(buffer.type));
}

std::string describe(const BufferType& type) {
  return fmt::format("{} of {}", format_bytes(type.bytes), type.blocks.empty() ? name_of(type.dtype) : type.blocks);
}

}  // namespace torchwick::plan
