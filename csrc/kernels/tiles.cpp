#include "kernels/tiles.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/tiled_product.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

// By their need for workgroup memory.
constexpr Tile kTiles[] = {
    {64, 64, 16, 1, 1},   {32, 128, 16, 2, 2}, {64, 128, 16, 2, 2},  {64, 64, 32, 1, 1},
    {128, 128, 16, 4, 2}, {32, 128, 32, 2, 1}, {128, 128, 32, 2, 2},
};

}  // namespace

int64_t row_class(int64_t rows, const Target& target) {
  return target.variants.rows.value_or(*std::lower_bound(kRowClasses.begin(), kRowClasses.end() - 1, rows));
}

std::vector<Tile> tiles_for(const Capabilities& capabilities) {
  std::vector<Tile> tiles;
  std::ranges::copy_if(kTiles, std::back_inserter(tiles), [&](const Tile& tile) {
    return plain_workgroup_bytes(tile) <= capabilities.max_workgroup_bytes;
  });
  return tiles;
}

std::string describe_tiles() {
  std::string text = fmt::format("{}{}", embedded_wgsl().at("matmul"), embedded_wgsl().at("matmul_tile"));
  for (const Tile& tile : kTiles) {
    text += fmt::format(" {} {} {} {} {}", tile.rows, tile.columns, tile.step, tile.rows_each, tile.columns_each);
  }
  return text;
}

std::vector<plan::Plan> tile_trials(std::vector<int64_t> dims, const Capabilities& capabilities) {
  ir::Graph graph;
  const int64_t each_line = dims[kBatch] * dims[kDepth];
  const ir::BufferId operands = graph.add_buffer(4 * each_line * std::max(dims[kRows], dims[kColumns]), true);
  const ir::BufferId products = graph.add_buffer(4 * dims[kColumns], true);
  const ir::Layout one_row({{dims[kBatch] * dims[kRows], 0}, {dims[kColumns], 1}});
  const auto all_of = [](ir::BufferId buffer, int64_t count) {
    return ir::load(buffer, ir::DType::F32, ir::Layout::contiguous(count));
  };
  ir::Node node{
      .family = ir::Family::Matmul,
      .inputs = {all_of(operands, each_line * dims[kRows]), {}, {}, all_of(operands, each_line * dims[kColumns])},
      .stores = {{ir::load(products, ir::DType::F32, one_row), ir::result(kRight, ir::DType::F32)}}};
  node.dims = std::move(dims);

  const Target target{capabilities};
  std::vector<plan::Plan> plans;
  for (const Tile& tile : tiles_for(capabilities)) {
    Lowering lowering{graph, target};
    if (tile.rows <= node.dims[kRows]) TiledProduct(node, 1, lowering).add_plain(tile);
    plans.push_back({.argument_count = 2, .scratch_bytes = {}, .dispatches = std::move(lowering.dispatches)});
  }
  return plans;
}

}  // namespace torchwick::kernels
