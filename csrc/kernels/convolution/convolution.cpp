#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/matmul/matrix_tiles.h"
#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

using namespace ir::convolution;
using ir::DType;
using ir::Expr;

constexpr int kDirectThreads = 256;
// The direct kernel's threads wait for their loads in turn.
constexpr int64_t kLongestDirectSplit = 128;
constexpr int64_t kShortestTiledSplit = 512;
constexpr int64_t kMostUnrolledSplits = 8;
constexpr int64_t kSumsAThread = 32;

int64_t rows_of_tiles(const ir::Node& matmul) { return std::max(matmul.dims[ir::matmul::kRows], kRowClasses[1]); }

// For each group, a matmul of the factor's rows, one for each output channel, with the matrix of windows.
class WindowProduct {
 public:
  explicit WindowProduct(const ir::Node& node)
      : node_(node),
        sums_places_(node.family == ir::Family::FilterGradient),
        groups_(node.dims[kGroups]),
        rows_(node.dims[kOutputs]),
        places_(node.dims[kBatch] * over_axes(kPlaces)),
        columns_(sums_places_ ? over_axes(kTaps) * node.dims[kInputs] : places_),
        depth_(sums_places_ ? places_ : over_axes(kTaps) * node.dims[kInputs]) {}

  bool stores_quads() const {
    const bool turned = is_turned();
    return (turned ? rows_ : columns_) % 4 == 0 && holds_quads(store(turned));
  }

  void lower_tiled(Lowering& lowering) const {
    const bool turned = is_turned();
    const int side = turned ? 0 : 1;
    const Gathered gathered{side, !sums_places_, node_.dims[kInputs], [&](Hooks& hooks) {
                              add_windows(hooks, true);
                              hooks.add_code(expand_template(embedded_wgsl().at("gathered_windows"), {{"SIDE", side}}));
                            }};
    ir::Node matmul{
        .family = ir::Family::Matmul,
        .dims = {groups_, turned ? columns_ : rows_, turned ? rows_ : columns_, depth_},
        .inputs = {turned ? node_.inputs[kInput] : factor(), {}, {}, turned ? factor() : node_.inputs[kInput]},
        .may_round = node_.may_round};

    const int64_t outputs = groups_ * rows_ * columns_;
    const std::optional<MatrixTiling> tiling = tiling_of(matmul, lowering);
    const int64_t enough = kSumsAThread * lowering.target.profile.busy_threads;
    const int64_t wanted =
        tiling ? tiling->splits : std::clamp(enough / outputs, fewest_splits(), most_splits(lowering));
    const int64_t splits = ceil_div(depth_, split_span(depth_, wanted));
    const Expr partial = splits > 1 ? lowering.graph.add_temporary(DType::F32, splits * outputs) : Expr();
    matmul.stores = {partial ? ir::Store{partial, ir::result(ir::matmul::kRight, DType::F32)}
                             : with_result(store(turned), ir::result(ir::matmul::kRight, DType::F32))};
    const int64_t rows = std::max(row_class(rows_of_tiles(matmul), lowering.target), kRowClasses[1]);
    TiledMatmul(matmul, splits, lowering, &gathered)
        .add(groups_, rows, tiling ? std::optional(tiling->tile) : std::nullopt);
    if (!partial) return;
    if (splits <= kMostUnrolledSplits) return lower_sum_of_splits(store(turned), partial, lowering, stores_quads());
    add_up(reindex(partial, {ir::Layout({{outputs, 1}, {splits, outputs}})}), store(turned), lowering);
  }

  void lower_direct(Lowering& lowering) const {
    const int64_t outputs = groups_ * rows_ * columns_;
    const int64_t most_sums = lowering.target.capabilities.max_binding_bytes / 4;
    const int64_t wanted = sums_places_ ? std::min(ceil_div(depth_, kLongestDirectSplit), most_sums / outputs) : 1;
    const int64_t splits = std::max(wanted, fewest_splits());
    const Expr sum = ir::result(0, DType::F32);
    const Expr partial = splits > 1 ? lowering.graph.add_temporary(DType::F32, outputs * splits) : Expr();

    Hooks hooks(lowering.graph, lowering.target, {"direct_convolution"}, kDirectThreads);
    hooks.add_store("store", partial ? ir::Store{partial, sum} : store(false), {sum});
    hooks.write_stores();
    const int64_t area = over_axes(kSources);
    const int64_t channels = groups_ * node_.dims[kInputs];
    const bool channels_last = runs_along_inner(node_.inputs[kInput], channels);
    const ir::Layout by_channel({{node_.dims[kBatch], area * channels}, {channels, 1}, {area, channels}});
    hooks.add_value("input",
                    widened(channels_last ? node_.inputs[kInput] : reindex(node_.inputs[kInput], {by_channel})));
    hooks.add_value("factor", widened(factor()));
    add_windows(hooks, channels_last);
    hooks.define("SUMS_PLACES", sums_places_);
    hooks.add_parameter("count", outputs * splits);
    hooks.add_parameter("splits", splits);
    hooks.add_parameter("rows", rows_);
    hooks.add_parameter("columns", columns_);
    hooks.add_parameter("depth", depth_);
    lowering.dispatches.push_back(hooks.finish("direct_convolution", ceil_div(outputs * splits, kDirectThreads)));
    if (partial) add_up(partial, store(false), lowering);
  }

 private:
  int64_t over_axes(Dim first) const { return node_.dims[first] * node_.dims[first + 1] * node_.dims[first + 2]; }

  int64_t fewest_splits() const { return ceil_div(depth_, kMaxMatmulDepth); }

  int64_t most_splits(const Lowering& lowering) const {
    const int64_t room = std::min(lowering.target.capabilities.max_binding_bytes, 64 * kMiB);
    return std::max(std::min(depth_ / kShortestTiledSplit, room / (4 * groups_ * rows_ * columns_)), fewest_splits());
  }

  // A layer's channels never vary, so its tile is chosen for them, and not for a class of sizes.
  std::optional<MatrixTiling> tiling_of(const ir::Node& matmul, const Lowering& lowering) const {
    if (!may_use_matrices(matmul, matmul.inputs[ir::matmul::kRight], lowering.target)) return std::nullopt;
    const auto converts = [&](const Expr& operand) { return !fits_f16(operand, lowering.graph); };
    return choose_matrix_tiling({.batch = groups_,
                                 .rows = rows_of_tiles(matmul),
                                 .columns = matmul.dims[ir::matmul::kColumns],
                                 .depth = depth_,
                                 .converted = static_cast<int>(std::ranges::count_if(node_.inputs, converts)),
                                 .fewest_splits = fewest_splits(),
                                 .most_splits = most_splits(lowering)},
                                lowering.target);
  }

  // From the order (groups, rows, places) to that of the output's domain.
  ir::Layout by_rows() const { return ir::Layout({{groups_ * rows_, 1}, {places_, groups_ * rows_}}); }

  Expr factor() const { return sums_places_ ? reindex(node_.inputs[kFactor], {by_rows()}) : node_.inputs[kFactor]; }

  // A tile is stored along its columns. So where memory runs along the channels, the windows are the left operand.
  bool is_turned() const { return !sums_places_ && runs_along_inner(node_.stores[0].place, groups_ * rows_); }

  ir::Store store(bool turned) const {
    if (sums_places_) return node_.stores[0];
    const ir::Layout by_places({{groups_, rows_}, {places_, groups_ * rows_}, {rows_, 1}});
    return reindex(node_.stores[0], {turned ? by_places : by_rows()});
  }

  static ir::Store with_result(ir::Store store, const Expr& result) {
    store.value =
        rewrite(store.value, [&](const Expr& term) { return term->kind == ir::Term::Kind::Result ? result : term; });
    return store;
  }

  // `parts` has a row for each element of the store.
  static void add_up(const Expr& parts, ir::Store store, Lowering& lowering) {
    const int64_t outputs = store.place->count();
    lower_reduce({.family = ir::Family::Reduce,
                  .dims = {outputs, parts->count() / outputs},
                  .inputs = {parts},
                  .stores = {std::move(store)}},
                 lowering);
  }

  void add_windows(Hooks& hooks, bool channels_last) const {
    const size_t axes = node_.slides.size();
    for (size_t a = 0; a < axes; ++a) {
      const size_t axis = axes - 1 - a;
      const auto add = [&](std::string_view name, int64_t value) {
        hooks.add_parameter(fmt::format("{}_{}", name, a), value);
      };
      add("sources", node_.dims[kSources + axis]);
      add("places", node_.dims[kPlaces + axis]);
      add("stride", node_.slides[axis].stride);
      add("dilation", node_.slides[axis].dilation);
      add("padding", node_.slides[axis].padding);
      hooks.define(fmt::format("TAPS_{}", a), node_.dims[kTaps + axis]);
    }
    hooks.add_parameter("inputs", node_.dims[kInputs]);
    hooks.add_parameter("channels", groups_ * node_.dims[kInputs]);
    hooks.add_code(expand_template(embedded_wgsl().at("windows"),
                                   {{"AXES", static_cast<int64_t>(axes)}, {"CHANNELS_LAST", channels_last}}));
  }

  const ir::Node& node_;
  bool sums_places_;
  int64_t groups_;
  int64_t rows_;
  int64_t places_;
  int64_t columns_;
  int64_t depth_;
};

}  // namespace

bool convolves_in_tiles(const ir::Node& convolution) { return convolution.dims[kInputs] % kChannelUnit == 0; }

bool convolves_into_quads(const ir::Node& convolution) {
  return convolves_in_tiles(convolution) && WindowProduct(convolution).stores_quads();
}

void lower_convolution(const ir::Node& node, Lowering& lowering) {
  const WindowProduct product(node);
  convolves_in_tiles(node) ? product.lower_tiled(lowering) : product.lower_direct(lowering);
}

}  // namespace torchwick::kernels
