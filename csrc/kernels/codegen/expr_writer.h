#pragma once

#include <string>
#include <vector>

#include "kernels/codegen/dispatch_builder.h"

namespace torchwick::kernels {

// Whether each `length` elements from a multiple of `length` lie side by side, at a position that is such a multiple.
bool keeps_packets(const ir::Layout& layout, int64_t length);
bool is_packed(const ir::Term& access, int64_t length);
// Whether its elements lie alike in every packet, though perhaps apart.
bool has_regular_packets(const ir::Term& access, int64_t length);

// Whether every term's innermost axis is a broadcast that holds whole packets of `length`.
bool is_uniform(const ir::Expr& expr, int64_t length);

// Turns expressions into the statements of WGSL functions, for one shader.
class ExprWriter {
 public:
  // Element `start + lane` of a domain. With a `packet` above 1, `start` is a multiple of it, and loads take all of a
  // packet at once where its layout allows.
  struct Element {
    std::string start;
    int lane = 0;
    int packet = 1;
  };

  explicit ExprWriter(DispatchBuilder& builder) : builder_(builder) {}

  // These add statements to the current function, and return WGSL for the value.
  std::string value(const ir::Expr& expr, const Element& element);
  std::string address(const ir::Expr& access, const BoundBuffer& buffer, const Element& element);
  // An array of the PackedStrips of a quantised load, from an element that starts so many.
  std::string strips(const ir::Expr& expr, const Element& element, int count);
  // The words of a packet of 16-bit floats.
  std::string words(const ir::Expr& expr, const Element& element);
  std::string let(const std::string& value);

  void statement(std::string_view text);
  void open_block(std::string_view head);
  void close_block();
  void finish_function(std::string_view signature);

 private:
  struct Known {
    const ir::Term* term;
    std::string element;
    std::string name;
  };

  std::string evaluate(const ir::Expr& expr, const Element& element);
  std::string constant(const ir::Expr& expr);
  std::string apply(const ir::Term& term, const Element& element);
  std::string concat(const ir::Expr& expr, const Element& element);
  std::string interleaved(const ir::Expr& expr, const Element& element);
  std::string load(const ir::Expr& expr, const Element& element);
  std::string load_quantized(const ir::Expr& expr, const Element& element);
  std::string load_from_packet(const ir::Expr& expr, const Element& element);
  std::string position(const ir::Expr& expr, int64_t base, const Element& element);
  std::string position_in_packet(const ir::Expr& expr, int64_t base, const Element& element);
  std::string layout_formula(const ir::Layout& layout, int64_t base);
  template <class Make>
  std::string remembered(const ir::Term* term, const std::string& element, Make&& make);

  struct Declared {
    ir::Expr expr;
    int64_t base;
    std::string name;
  };

  DispatchBuilder& builder_;
  std::vector<Declared> declared_;
  std::vector<std::string> declared_ops_;
  std::string body_;
  std::vector<Known> known_;
  // How many values were known when each open block began; later ones go out of scope with it.
  std::vector<size_t> blocks_;
  int names_ = 0;
};

}  // namespace torchwick::kernels
