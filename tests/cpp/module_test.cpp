#include "plan/module.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace torchwick::plan {
namespace {

Module sample_module() {
  const auto shader = std::make_shared<const Shader>(Shader{"map", "fn main() {}", {false, true}, true});
  const Dispatch dispatch{shader, {{0, 256, 64}, {kFaultBuffer}}, {7, 0, 3}, 3, 99, true, GrowingCache{1, 512}, 0};
  Program program{{"weight", std::string(kInput)}, {{48, 1}}, {}, 8};
  program.stages.push_back({{{0, {2, {16}, {dispatch, dispatch}}, {0, 2}}}, {{{0, 0, 4}, {2, 1, 4}}}, {2}, {2}, true});
  Module module;
  module.declare("weight", {{ir::DType::BF16, "Q8_0", 544}, 0, true, {{"model.bin"}, 68, {4096}, {{8, -68}}}});
  module.declare("@cache", {{ir::DType::F32, "", 64, true}, 1});
  module.programs["step"] = std::make_shared<const Program>(std::move(program));
  return module;
}

TEST(Module, ItOpensAsItWasSaved) {
  const std::string first = sample_module().save();
  const Module opened = Module::open(first);
  EXPECT_EQ(opened.save(), first);

  EXPECT_EQ(opened.buffers.at("weight").source, sample_module().buffers.at("weight").source);
  const Program::Stage& stage = opened.programs.at("step")->stages.at(0);
  const std::vector<Dispatch>& dispatches = stage.parts.at(0).plan.dispatches;
  EXPECT_TRUE(stage.pauses);
  EXPECT_EQ(dispatches.at(0).shader, dispatches.at(1).shader);
  EXPECT_EQ(dispatches[1].shader->writable, (std::vector{false, true}));
  EXPECT_EQ(dispatches[1].cache.value_or(GrowingCache{}).bytes, 512);
}

TEST(Module, AnyDamageIsRefused) {
  const std::string whole = sample_module().save();
  for (size_t place = 0; place < whole.size(); ++place) {
    std::string changed = whole;
    changed[place] ^= 1;
    for (const std::string& damaged : {changed, whole.substr(0, place)}) {
      ASSERT_THROW(Module::open(damaged), Error) << place;
    }
  }
}

TEST(Module, ABufferKeepsItsTypeAndOnlyACacheMayGrow) {
  Module module = sample_module();
  module.declare("@cache", {{ir::DType::F32, "", 128}});
  EXPECT_THROW(module.declare("@cache", {{ir::DType::F16, "", 64}}), Error);
  EXPECT_THROW(module.declare("weight", {{ir::DType::BF16, "Q8_0", 1088}}), Error);
}

}  // namespace
}  // namespace torchwick::plan
