#pragma once

#include "plan/module.h"
#include "weights/mapped_file.h"
#include "weights/upload.h"

namespace torchwick::weights {

// Reads weights from their sources. Files stay mapped while it lives.
class Loader {
 public:
  runtime::Block load(const plan::Buffer& weight, bool in_host_memory = false);
  // Whether loading would give what this memory holds. Of a large weight it compares ranges from all over.
  bool would_give(const plan::Buffer& weight, runtime::Memory& memory);
  // The bytes as the device has them, without code books. Throws if the source has another size than the weight.
  Read reader_for(const plan::Buffer& weight);

 private:
  std::map<std::filesystem::path, MappedFile> files_;
};

}  // namespace torchwick::weights
