#pragma once

#include <map>
#include <span>

#include "generate/sequence.h"

// What the host adds to a token's score: biases and bans, and the end of a thought that has used up its budget.
namespace torchwick::generate {

// Whether a choice at a slot up to `last` depends on tokens that the host has not read back, or on their count.
bool needs_latest_tokens(const Config& config, const Sequence& sequence, int32_t last);

// For the token at `slot`. Without the `text` before it, rules that need that are left out.
std::map<Token, float> biases_at(const Config& config, const Sampling& sampling, int32_t slot,
                                 std::optional<std::span<const Token>> text);

}  // namespace torchwick::generate
