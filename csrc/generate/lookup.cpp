#include "generate/lookup.h"

#include <algorithm>

namespace torchwick::generate {
namespace {

// This bounds the work for a token to microseconds, however long and repetitive the text is.
constexpr size_t kMostCandidates = 4096;

}  // namespace

Lookup::Lookup(std::span<const Token> prompt, int32_t shortest, int32_t longest)
    : shortest_(shortest), longest_(longest), text_(prompt.begin(), prompt.end()) {
  for (size_t end = 1; end <= text_.size(); ++end) ends_[text_[end - 1]].push_back(end);
  if (!text_.empty()) find_match();
}

void Lookup::append(Token token) {
  text_.push_back(token);
  ends_[token].push_back(text_.size());
  find_match();
}

// The longest match wins, and of those the latest.
void Lookup::find_match() {
  const std::vector<size_t>& ends = ends_[text_.back()];
  const size_t candidates = std::min(ends.size() - 1, kMostCandidates);
  // The empty n-gram matches anywhere.
  size_t longest = std::max<size_t>(shortest_, 1) - 1;
  match_end_ = shortest_ == 0 ? text_.size() - 1 : 0;
  for (size_t back = 1; back <= candidates && longest < longest_; ++back) {
    const size_t end = ends[ends.size() - 1 - back];
    size_t length = 1;
    while (length < std::min(end, longest_) && text_[end - 1 - length] == text_[text_.size() - 1 - length]) ++length;
    if (length > longest) {
      longest = length;
      match_end_ = end;
    }
  }
}

Tokens Lookup::drafts(int count) const {
  Tokens tokens(count);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = text_[match_end_ + i % (text_.size() - match_end_)];
  return tokens;
}

}  // namespace torchwick::generate
