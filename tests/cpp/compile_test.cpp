#include "compiler/compile.h"

#include <gtest/gtest.h>

namespace torchwick::compiler {
namespace {

using ir::DType;
using ir::Expr;
using ir::Layout;

const kernels::Target kCoreLimits{};  // NOLINT(bugprone-throwing-static-initialization): a test may stop there.

Expr add_argument(ir::Graph& graph, int64_t count) {
  return ir::load(graph.add_buffer(4 * count, true), DType::F32, Layout::contiguous(count));
}

Expr add_step(ir::Graph& graph, const Expr& value, int64_t count) {
  Expr result = graph.add_temporary(DType::F32, count);
  graph.nodes.push_back(ir::map({result, value}));
  return result;
}

TEST(Compile, APointwiseChainIsOneDispatchWithoutScratch) {
  ir::Graph graph;
  Expr value = add_argument(graph, 100);
  for (int step = 0; step < 5; ++step) value = add_step(graph, ir::apply(ir::Op::Tanh, {value}), 100);
  graph.nodes.push_back(ir::map({add_argument(graph, 100), value}));
  const plan::Plan plan = compile(graph, kCoreLimits);
  EXPECT_EQ(plan.dispatches.size(), 1);
  EXPECT_TRUE(plan.scratch_bytes.empty());
}

TEST(Compile, FusionStopsAtTheLimitOnBuffers) {
  ir::Graph graph;
  Expr sum = add_argument(graph, 100);
  for (int step = 0; step < 20; ++step) sum = add_step(graph, sum + add_argument(graph, 100), 100);
  graph.nodes.push_back(ir::map({add_argument(graph, 100), sum}));
  const plan::Plan plan = compile(graph, kCoreLimits);
  EXPECT_LT(plan.dispatches.size(), 6);
  for (const plan::Dispatch& dispatch : plan.dispatches) EXPECT_LE(dispatch.bindings.size(), 8);
}

TEST(Compile, LargeTensorsAreBoundInAlignedWindows) {
  constexpr int64_t kCount = 100'000'001;
  ir::Graph graph;
  const Expr input = add_argument(graph, kCount);
  graph.nodes.push_back(ir::map({add_argument(graph, kCount), -input}));
  int64_t covered = 0;
  for (const plan::Dispatch& dispatch : compile(graph, kCoreLimits).dispatches) {
    for (const plan::Binding& binding : dispatch.bindings) {
      EXPECT_LE(binding.bytes, 128 * kMiB);
      EXPECT_EQ(binding.offset % 256, 0);
      covered += binding.bytes;
    }
  }
  EXPECT_GE(covered, kCount * 8);
}

TEST(Compile, AnOverlappingShiftReadsACopy) {
  ir::Graph graph;
  const ir::BufferId buffer = graph.add_buffer(400, true);
  const auto from = [&](int64_t offset) { return ir::load(buffer, DType::F32, Layout::contiguous(99, offset)); };
  graph.nodes.push_back(ir::map({from(1), from(0)}));
  EXPECT_EQ(compile(graph, kCoreLimits).dispatches.size(), 2);
}

TEST(Compile, SizesAndConstantsAreParameters) {
  const auto dispatch_for = [](int64_t count, float factor) {
    ir::Graph graph;
    const Expr input = add_argument(graph, count);
    graph.nodes.push_back(ir::map({add_argument(graph, count), input * ir::constant(factor)}));
    return compile(graph, kCoreLimits).dispatches.at(0);
  };
  EXPECT_EQ(dispatch_for(7, 2).shader->source, dispatch_for(4096, 3).shader->source);
  EXPECT_NE(dispatch_for(7, 2).parameters, dispatch_for(7, 3).parameters);
}

}  // namespace
}  // namespace torchwick::compiler
