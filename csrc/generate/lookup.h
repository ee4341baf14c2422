#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace torchwick::generate {

// Drafts without a model: it finds where the text's ending has occurred before, and proposes what followed there.
class Lookup {
 public:
  explicit Lookup(std::span<const int64_t> prompt);

  void append(int64_t token);
  bool has_match() const { return match_end_ > 0; }
  // Needs a match. Past the end of the text, the drafts go on repeating themselves.
  std::vector<int64_t> drafts(int count) const;

 private:
  void find_match();

  std::vector<int64_t> text_;
  // For each token, the lengths of the text just after it came.
  std::unordered_map<int64_t, std::vector<size_t>> ends_;
  size_t match_end_ = 0;
};

}  // namespace torchwick::generate
