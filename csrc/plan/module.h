#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>

#include "plan/plan.h"
#include "plan/source.h"

namespace torchwick::plan {

struct BufferType {
  ir::DType dtype = ir::DType::U8;
  // The name of its block format, if it is quantised.
  std::string blocks = {};
  int64_t bytes = 0;
  // For a KV cache, whose plans serve any size.
  bool may_grow = false;

  bool accepts(const BufferType& given) const;
};

struct Buffer {
  BufferType type;
  int device = 0;
  // The caller binds all others, which are the variables.
  bool is_weight = false;
  Source source = {};
};

// The argument that holds the words which the host gives to one run.
constexpr std::string_view kInput = "@input";

// One traced function. That is a single plan, unless it uses several devices, calls the host, or pauses.
//
// Its buffers are numbered with the arguments first, and the temporaries after them.
struct Program {
  struct Temporary {
    int64_t bytes;
    int device;
  };

  struct Part {
    int device;
    Plan plan;
    std::vector<int> buffers;
  };

  struct Operand {
    int buffer;
    int device;
    int64_t bytes;
  };

  struct HostCall {
    Operand input;
    Operand output;
    // Without one, the input is copied to the output, which is on another device.
    std::function<void(std::span<std::byte> input, std::span<std::byte> output)> function = {};
  };

  struct Stage {
    // One for each device that has work.
    std::vector<Part> parts;
    // These follow the parts. Several are always copies from one device.
    std::vector<HostCall> calls;
    // The temporaries whose first use, and whose last use, is in this stage.
    std::vector<int> made;
    std::vector<int> dropped;
    // The caller then runs other programs, and says when this one goes on.
    bool pauses = false;
  };

  std::vector<std::string> arguments;
  std::vector<Temporary> temporaries;
  std::vector<Stage> stages;
  int64_t input_bytes = 0;
};

// All that was compiled for a model: programs by name, over buffers by name.
struct Module {
  std::map<std::string, Buffer, std::less<>> buffers;
  std::map<std::string, std::shared_ptr<const Program>, std::less<>> programs;

  // Throws if the name already has another type.
  void declare(const std::string& name, const Buffer& buffer);

  // The bytes serve only this build and adapter. Throws if a program has a function.
  std::string save() const;
  // Throws if they are damaged, or of another layout.
  static Module open(std::string_view bytes);
};

std::string describe(const BufferType& type);

}  // namespace torchwick::plan
