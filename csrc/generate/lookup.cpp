#include "generate/lookup.h"

#include <algorithm>

namespace torchwick::generate {
namespace {

// These bound the work for a token to microseconds, however long and repetitive the text is.
constexpr size_t kLongestMatch = 32;
constexpr size_t kMostCandidates = 4096;

}  // namespace

Lookup::Lookup(std::span<const int64_t> prompt) : text_(prompt.begin(), prompt.end()) {
  for (size_t end = 1; end <= text_.size(); ++end) ends_[text_[end - 1]].push_back(end);
  if (!text_.empty()) find_match();
}

void Lookup::append(int64_t token) {
  text_.push_back(token);
  ends_[token].push_back(text_.size());
  find_match();
}

// The longest match wins, and of those the latest.
void Lookup::find_match() {
  const std::vector<size_t>& ends = ends_[text_.back()];
  const size_t candidates = std::min(ends.size() - 1, kMostCandidates);
  size_t longest = 0;
  match_end_ = 0;
  for (size_t back = 1; back <= candidates && longest < kLongestMatch; ++back) {
    const size_t end = ends[ends.size() - 1 - back];
    size_t length = 1;
    while (length < std::min(end, kLongestMatch) && text_[end - 1 - length] == text_[text_.size() - 1 - length])
      ++length;
    if (length > longest) {
      longest = length;
      match_end_ = end;
    }
  }
}

std::vector<int64_t> Lookup::drafts(int count) const {
  std::vector<int64_t> tokens(count);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = text_[match_end_ + i % (text_.size() - match_end_)];
  return tokens;
}

}  // namespace torchwick::generate
