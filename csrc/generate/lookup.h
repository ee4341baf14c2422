#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "generate/config.h"

namespace torchwick::generate {

// Drafts without a model: it finds where the text's ending has occurred before, and proposes what followed there.
class Lookup {
 public:
  // A match has from `shortest` to `longest` tokens.
  Lookup(std::span<const Token> prompt, int32_t shortest, int32_t longest);

  void append(Token token);
  bool has_match() const { return match_end_ > 0; }
  // Needs a match. Past the end of the text, the drafts go on repeating themselves.
  Tokens drafts(int count) const;

 private:
  void find_match();

  size_t shortest_;
  size_t longest_;
  Tokens text_;
  // For each token, the lengths of the text just after it came.
  std::unordered_map<Token, std::vector<size_t>> ends_;
  size_t match_end_ = 0;
};

}  // namespace torchwick::generate
