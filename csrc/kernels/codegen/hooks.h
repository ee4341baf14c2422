#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/codegen/dispatch_builder.h"
#include "kernels/codegen/expr_writer.h"

namespace torchwick::kernels {

// The results that a hook takes as arguments, after the element's number.
using Results = std::vector<ir::Expr>;

// A 16-bit store rounds anyway, so a cast to that type just before it would round twice.
ir::Expr value_to_encode(const ir::Store& store, ir::DType stored);

// Builds a dispatch together with the functions through which its skeleton loads and stores.
// Add the stores first: they decide how written buffers are bound.
class Hooks : public DispatchBuilder {
 public:
  using DispatchBuilder::DispatchBuilder;

  // fn name(i, results...)
  void add_store(std::string_view name, const ir::Store& store, const Results& results = {});
  // fn name(unit), where a unit is a word if the elements are narrow and contiguous. Returns the number of units.
  int64_t add_unit_store(std::string_view name, const ir::Store& store);
  // fn name(i, values: array<vec4f, length / 4>), for a float place that `is_packed`. The store's own value is unused.
  void add_packet_store(std::string_view name, const ir::Store& store, int length);
  // fn name(i, results: vec4f...), for i a multiple of 4 and a store that `holds_quads`.
  void add_quad_store(std::string_view name, const ir::Store& store, const Results& results = {});
  // The same in two steps, so that a kernel can ask for what several quads load before it stores any: fn name_words(i,
  // results...) -> words, and fn name(i, words). The first ignores the store's guard.
  void add_late_quad_store(std::string_view name, const ir::Store& store, const Results& results);
  // fn name(i), for a float place that `is_packed` in `length` elements, which fill at most 16 bytes.
  void add_run_store(std::string_view name, const ir::Store& store, int length);
  // Writes the stores, once all are bound.
  void write_stores();

  // fn name(i, results...) -> value
  void add_value(std::string_view name, const ir::Expr& expr, const Results& results = {});
  // fn name(i) -> array<vec4f, length / 4>, for i a multiple of `length`. A length of 1 gives (value, 0, 0, 0).
  void add_packet(std::string_view name, const ir::Expr& expr, int length);
  // A packet in two steps, so that a kernel can work while memory answers: the type Raw, fn raw(i) -> Raw, and
  // fn decoded(Raw) -> array<vec4f, length / 4>, all suffixed. Returns the dtype of the elements in a Raw.
  // Defines LEVELS, suffixed: whether a Raw is a strip of integers, which fn strip(Raw) then gives.
  ir::DType add_raw_packet(std::string_view suffix, const ir::Expr& expr, int length);
  // The same for `count` strips of a quantised load that `is_packed` in so many: decoded(Raw) -> array<Strip, count>.
  void add_raw_strips(std::string_view suffix, const ir::Expr& load, int count);
  // For a node that folds: the types Value and Shared, and element(i), identity(i) and combine(i, x, y), all suffixed.
  // With a `packet`, element(i) folds the i-th run of so many.
  void add_fold(std::string_view suffix, const ir::Node& node, int packet = 1);

 private:
  // Adds `raw`, and returns its type.
  std::string add_packed_strips(std::string_view suffix, const ir::Expr& load, int count);
  struct Pending {
    enum class Form : uint8_t { Element, Word, Packet, Quad, QuadToWords, Words };

    Form form;
    std::string signature;
    ir::Store store;
    BoundBuffer buffer;
    int length = 1;
  };

  void write_element_store(const Pending& pending);
  void write_word_store(const Pending& pending);
  std::string packet_words(const Pending& pending);
  void write_packet_store(const Pending& pending);

  ExprWriter writer_{*this};
  std::vector<Pending> pending_;
};

}  // namespace torchwick::kernels
