#include "kernels/matmul/tiled_matmul.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "kernels/bindings.h"
#include "kernels/codegen/formats.h"
#include "kernels/matmul/indexed.h"
#include "kernels/matmul/rounded_rows.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;
using ir::DType;

constexpr int64_t kLongestStep = 64;
constexpr int64_t kQuadsAtOnce = 4;

int64_t staged_bytes(const Tile& tile, const MatrixShape& shape, bool along_depth) {
  const auto bytes_of = [&](int64_t lines) {
    return (shape.f32_operands ? 4 : 2) * lines * tile.step + 16 * (along_depth ? lines : std::max(lines, tile.step));
  };
  const int64_t staged = (tile.stages_left() ? bytes_of(tile.rows) : 0) + bytes_of(tile.columns);
  const int64_t band_rows = tile.rows / tile.rows_each;
  return std::max(staged, 4 * tile.parts * band_rows * (tile.columns + 8));
}

// Both fit the specification's workgroup memory. Larger ones are no faster.
Tile byte_tile(int64_t rows, const Profile& profile) {
  return rows > 32 && profile.matvec_sums >= 32 ? Tile{64, 64, 64, 8, 4} : Tile{32, 64, 64, 4, 4};
}

}  // namespace

int64_t split_span(int64_t depth, int64_t splits, int64_t step) {
  return round_up(ceil_div(depth, splits), std::max(step, kLongestStep));
}

int64_t plain_workgroup_bytes(const Tile& tile) { return 4 * tile.step * (tile.rows + tile.columns) + 256; }

int64_t matrix_workgroup_bytes(const Tile& tile, const MatrixShape& shape, bool along_depth) {
  return staged_bytes(tile, shape, along_depth) + 16;
}

int64_t subgroups_in(const Tile& tile, const MatrixShape& shape) {
  return tile.parts * tile.rows * tile.columns / (tile.rows_each * tile.columns_each * shape.rows * shape.columns);
}

bool may_trust_range(const ir::Expr& weights, const ir::Graph& graph, const Target& target) {
  const ir::BlockFormat* format = block_format_of(weights, graph);
  return format != nullptr && has_f16_factors(*format) && rounds_to_bytes(weights, target) &&
         target.capabilities.has_exact_halves;
}

ir::Expr add_skipped_flags(Hooks& hooks, ir::Graph& graph, int64_t workgroups) {
  ir::Expr flags = graph.add_temporary(DType::I32, workgroups);
  hooks.add_store("store_skipped", {flags, ir::result(0, DType::I32)}, {ir::result(0, DType::I32)});
  return flags;
}

TiledMatmul::TiledMatmul(const ir::Node& node, int64_t splits, Lowering& lowering, const Gathered* gathered)
    : node_(node), splits_(splits), lowering_(lowering), gathered_(gathered) {}

TiledMatmul::Operand TiledMatmul::operand(int side) const {
  const ir::Expr& expr = node_.inputs[side == 0 ? kLeft : kRight];
  if (is_gathered(side)) return {expr, gathered_->along_depth, gathered_->run};
  const int64_t lines = node_.dims[side == 0 ? kRows : kColumns];
  const int64_t depth = node_.dims[kDepth];
  if (side == 1 && is_indexed(expr) ? !is_transposed(expr, depth) : runs_along_inner(expr, depth))
    return {expr, true, depth};
  return {reindex(expr, {ir::Layout({{node_.dims[kBatch], lines * depth}, {depth, 1}, {lines, depth}})}), false, lines};
}

int TiledMatmul::widest_packet(const Operand& operand) const {
  const ir::Expr& expr = operand.expr;
  constexpr int kStrip = ir::BlockFormat::kStrip;
  if (operand.inner % kStrip == 0 && is_quantized_in_runs(expr, kStrip, lowering_.graph)) return kStrip;
  // A packet may not run from one indexed matrix into the next.
  const int packet = packet_length(expr, operand.inner, lowering_.graph);
  return !is_indexed(expr) || is_packed(*expr, packet) ? packet : 1;
}

void TiledMatmul::add_store(Hooks& hooks) const {
  const Results sums = {ir::result(kRight, DType::F32)};
  const bool quads = stores_quads(node_);
  hooks.define("STORE_QUADS", quads);
  quads ? hooks.add_late_quad_store("store", node_.stores[0], sums) : hooks.add_store("store", node_.stores[0], sums);
}

ir::Expr TiledMatmul::place_operand(Hooks& hooks, int side, int packet, int height) const {
  Operand parts = operand(side);
  const bool indexed = side == 1 && is_indexed(parts.expr);
  if (indexed) {
    const IndexedOperand matrices(node_.inputs[kRight], node_.dims[kBatch], node_.dims[kDepth]);
    hooks.add_value("place", matrices.place);
    hooks.add_parameter("stride", parts.along_depth ? matrices.column_stride : matrices.depth_stride);
    parts.expr = matrices.table;
  }
  const auto define = [&](std::string_view name, int64_t value) {
    hooks.define(fmt::format("{}_{}", name, side), value);
  };
  define("INDEXED", indexed);
  define("ALONG_DEPTH", parts.along_depth);
  define("ALIGNED", packet > 1);
  define("QUADS", ceil_div(packet, 4));
  define("HEIGHT", height);
  define("GATHERED", is_gathered(side));
  define("HALVED", 0);
  return parts.expr;
}

void TiledMatmul::add_operand(Hooks& hooks, int side, int packet, int height) const {
  const DType raw = hooks.add_raw_packet(fmt::format("_{}", side), place_operand(hooks, side, packet, height), packet);
  hooks.define(fmt::format("IS_F16_{}", side), raw == DType::F16);
  if (is_gathered(side)) gathered_->add_hook(hooks);
}

void TiledMatmul::add_strips(Hooks& hooks) const {
  const Operand parts = operand(1);
  const bool in_pairs = parts.inner % kRoundedPacket == 0 && is_packed(*parts.expr, kRoundedPacket);
  const int strips = in_pairs ? 2 : 1;
  hooks.add_raw_strips("_1", place_operand(hooks, 1, strips * ir::BlockFormat::kStrip, 1), strips);
}

int64_t TiledMatmul::workgroups(const Tile& tile) const {
  return splits_ * node_.dims[kBatch] * ceil_div(node_.dims[kRows], tile.rows) *
         ceil_div(node_.dims[kColumns], tile.columns);
}

void TiledMatmul::finish(Hooks& hooks, const Tile& tile, std::string_view name) {
  const int64_t depth = node_.dims[kDepth];
  for (const int side : {0, 1}) {
    const int64_t lines = side == 0 ? tile.rows : tile.columns;
    const auto defined = [&](std::string_view what) { return hooks.defined(fmt::format("{}_{}", what, side)); };
    const int64_t packet = 4 * defined("QUADS");
    const int64_t units = side == 1 || tile.stages_left() ? lines * tile.step / (packet * defined("HEIGHT")) : 0;
    const int64_t loads = ceil_div(units, hooks.defined("THREADS"));
    const bool loads_share_lines = defined("ALONG_DEPTH") == 0 && hooks.defined("THREADS") * packet % lines == 0;
    hooks.define(fmt::format("LINES_{}", side), lines);
    hooks.define(fmt::format("UNITS_{}", side), units);
    hooks.define(fmt::format("LOADS_{}", side), loads);
    hooks.define(fmt::format("TRACKED_{}", side), loads_share_lines ? 1 : std::max<int64_t>(loads, 1));
  }
  hooks.define("SIDES", 2);
  hooks.define("STEP", tile.step);
  hooks.define("WHOLE_STEPS", depth % tile.step == 0);
  hooks.define("ROWS_EACH", tile.rows_each);
  hooks.define("COLUMNS_EACH", tile.columns_each);
  hooks.add_parameter("batches", node_.dims[kBatch]);
  hooks.add_parameter("lines_0", node_.dims[kRows]);
  hooks.add_parameter("lines_1", node_.dims[kColumns]);
  hooks.add_parameter("depth", depth);
  hooks.add_parameter("span", split_span(depth, splits_, std::max(tile.step, skipped_tile_.step)));
  plan::Dispatch& dispatch = lowering_.dispatches.emplace_back(
      hooks.finish(fmt::format("{}_{}x{}", name, tile.rows, tile.columns), workgroups(tile)));
  if (const ir::Expr& right = node_.inputs[kRight]; right->is_load() && lowering_.target.profile.has_own_memory) {
    dispatch.scattered_reads = plan::binding_of(dispatch, right->buffer);
  }
}

void TiledMatmul::add(int64_t batch, int64_t rows, const std::optional<Tile>& on_matrices,
                      const PreparedRows* prepared) {
  const Target& target = lowering_.target;
  if (prepared != nullptr && prepared->form == PreparedRows::Form::PacketsOfBytes) {
    return add_bytes(byte_tile(rows, target.profile), *prepared);
  }
  if (on_matrices && suits_matrices()) return add_matrices(*on_matrices, *target.capabilities.matrices, prepared);
  add_plain(fastest_tile(batch * splits_, rows, node_.dims[kColumns], target));
}

void TiledMatmul::add_plain(const Tile& tile) {
  const auto threads = static_cast<int>(tile.rows * tile.columns / (16 * tile.rows_each * tile.columns_each));
  Hooks hooks(lowering_.graph, lowering_.target, {"matmul", "matmul_tile"}, threads);
  add_store(hooks);
  hooks.write_stores();
  for (const int side : {0, 1}) {
    const Operand parts = operand(side);
    // A thread turns four lines at once. Wide packets save on addresses, as long as they leave most threads a share.
    const int height = parts.along_depth ? 4 : 1;
    int packet = widest_packet(parts);
    while (packet > 4 && 2 * (side == 0 ? tile.rows : tile.columns) * tile.step < threads * height * packet)
      packet /= 2;
    add_operand(hooks, side, packet, height);
  }
  hooks.define("EARLY", !lowering_.target.capabilities.matrices);
  const bool halves = node_.inputs[kRowIsUsed] && tile.rows_each > 1;
  hooks.define("HAS_IDLE_ROWS", halves);
  hooks.define("EXTENTS", halves ? 2 : 1);
  if (halves) hooks.add_value("row_is_used", node_.inputs[kRowIsUsed]);
  // Longer code pays only where many threads run it together, and narrow weights leave them registers to spare.
  const int64_t unroll = threads >= 256 && hooks.defined("QUADS_1") > 1 ? tile.step / 4 : 4;
  hooks.define("UNROLL", lowering_.target.profile.threads_cooperate && !skipped_ ? unroll : 1);
  hooks.define("ONLY_SKIPPED", static_cast<bool>(skipped_));
  if (skipped_) {
    hooks.add_value("skipped", skipped_);
    hooks.define("SKIPPED_ROWS", skipped_tile_.rows);
    hooks.define("SKIPPED_COLUMNS", skipped_tile_.columns);
  }
  finish(hooks, tile, skipped_ ? "matmul_skipped" : "matmul");
}

bool TiledMatmul::runs_along_depth() const { return operand(0).along_depth && operand(1).along_depth; }

bool TiledMatmul::suits_matrices() const {
  const auto whole = [&](const Operand& parts) {
    return parts.inner % 8 == 0 && (!is_indexed(parts.expr) || is_packed(*parts.expr, 8));
  };
  // The halved rows, their units and the skipped tiles may add one each.
  const Capabilities& limits = lowering_.target.capabilities;
  const size_t bindings = count_bindings(node_, lowering_.graph, limits) + 3;
  return whole(operand(0)) && whole(operand(1)) && std::cmp_less_equal(bindings, limits.max_storage_buffers);
}

void TiledMatmul::add_matrices(const Tile& tile, const MatrixShape& shape, const PreparedRows* halves) {
  ir::Node node = node_;
  std::vector<std::string_view> skeletons = {"matmul_matrices", "matmul_tile"};
  if (halves != nullptr) {
    node.inputs[kLeft] = halves->values;
    skeletons.emplace_back("halved_rows");
  }
  TiledMatmul own(node, splits_, lowering_, gathered_);
  Hooks hooks(lowering_.graph, lowering_.target, std::move(skeletons),
              static_cast<int>(subgroups_in(tile, shape) * shape.subgroup_size));
  hooks.use_matrices(shape);
  const ir::Expr& right = node.inputs[kRight];
  const bool checked =
      !shape.f32_operands &&
      !(fits_f16(node.inputs[kLeft], lowering_.graph) &&
        (fits_f16(right, lowering_.graph) || may_trust_range(right, lowering_.graph, lowering_.target)));
  add_store(hooks);
  if (checked) {
    skipped_ = add_skipped_flags(hooks, lowering_.graph, workgroups(tile));
    skipped_tile_ = tile;
  }
  hooks.write_stores();
  for (const int side : {0, 1}) {
    const int packet = std::max(own.widest_packet(own.operand(side)), 8);
    own.add_operand(hooks, side, packet, 1);
    hooks.define(fmt::format("ITEMS_{}", side), packet / 8);
  }
  hooks.define("STAGES_LEFT", tile.stages_left());
  hooks.define("LOADS_EARLY", tile.left == LeftLoads::Early);
  hooks.define("LOADS_LATE", tile.left == LeftLoads::Late);
  if (halves != nullptr) {
    hooks.define("HALVED_0", 1);
    hooks.define("HALVED_BINDING", std::stoi(hooks.bind_for_reading(*halves->values, 4).name.substr(1)));
    hooks.add_value("unit_of_row", halves->units);
  }
  hooks.define("CHECKED", checked);
  const int64_t band_quads = tile.rows / tile.rows_each * tile.columns / 4;
  const int64_t threads = hooks.defined("THREADS");
  hooks.define("QUADS_AT_ONCE",
               stores_quads(node_) && band_quads % threads == 0 ? std::gcd(band_quads / threads, kQuadsAtOnce) : 1);
  hooks.define("ITEM", shape.f32_operands ? 4 : 8);
  hooks.define("MATRIX_STEPS", tile.step / (shape.depth * tile.parts));
  hooks.define("PARTS", tile.parts);
  hooks.define("SHARED_ITEMS", staged_bytes(tile, shape, own.runs_along_depth()) / 16);
  finish(hooks, tile, "matmul_matrices");
  const auto within = [](int64_t lines) { return std::min<int64_t>(std::bit_floor(static_cast<size_t>(lines)), 64); };
  if (checked) add_plain({within(tile.rows), within(tile.columns), 16, 1, 1});
}

void TiledMatmul::add_bytes(const Tile& tile, const PreparedRows& rows) {
  const auto threads = static_cast<int>(tile.rows * tile.columns / (tile.rows_each * tile.columns_each));
  Hooks hooks(lowering_.graph, lowering_.target, {"matmul_bytes", "matmul_tile"}, threads);
  add_store(hooks);
  hooks.write_stores();
  place_operand(hooks, 0, kRoundedPacket, 1);
  add_rounded_left(hooks, node_, rows.values);
  add_strips(hooks);
  const ir::BlockFormat& format = *hooks.format_of(*node_.inputs[kRight]);
  hooks.define("HAS_OFFSETS", has_offsets(format));
  hooks.define("SHARE_FACTORS", strips_share_factors(format));
  hooks.define("STEP_PACKETS", tile.step / kRoundedPacket);
  hooks.define("COLUMN_QUADS", tile.columns_each / 4);
  finish(hooks, tile, "matmul_bytes");
}

}  // namespace torchwick::kernels
