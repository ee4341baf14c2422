#include "generate/conversation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace torchwick::generate {
namespace {

// Notes the plans that a session prepares, and runs nothing.
struct PlanList : Backend {
  std::vector<std::pair<PlanKey, size_t>> plans;

  void prepare(const PlanKey& key, size_t input_bytes) override { plans.emplace_back(key, input_bytes); }
  void run(const PlanKey& /*key*/, std::span<const std::byte> /*input*/) override {}
  void resume() override {}
  void write(std::string_view /*buffer*/, int64_t /*offset*/, std::span<const std::byte> /*data*/) override {}
  void copy_row(std::string_view /*buffer*/, int32_t /*rows*/, int32_t /*from*/, int32_t /*to*/) override {}
  void start_read(std::string_view /*buffer*/, int64_t /*bytes*/) override {}
  void finish_read(std::span<std::byte> /*to*/) override {}
  void synchronize() override {}
  void abandon() override {}
};

}  // namespace

Conversation::Conversation(Config config, Backend& backend, Capacity::Grow grow, Generator::Options options)
    : config_(std::move(config)),
      backend_(backend),
      grow_(std::move(grow)),
      options_(std::move(options)),
      rows_(config_, backend, false) {}

// Keys that were turned by one set of frequencies are of no use with the other.
bool Conversation::has_long_rope(size_t length) const {
  return options_.restarts_after && std::cmp_greater(length, *options_.restarts_after);
}

void Conversation::cut(int32_t length) {
  tokens_.resize(length);
  std::erase_if(snapshots_, [&](const Snapshot& snapshot) { return snapshot.length > length; });
  drafter_start_ = std::min(drafter_start_, length);
  drafter_computed_ = std::min(drafter_computed_, length);
  is_exact_ = false;
}

void Conversation::clear() {
  cut(0);
  capacity_ = 0;
  grow_(0);
}

void Conversation::grow(int32_t slots) {
  if (slots <= capacity_) return;
  try {
    grow_(slots);
    capacity_ = slots;
  } catch (...) {
    // Only some layers have grown.
    clear();
    throw;
  }
}

int32_t Conversation::go_back(std::span<const Token> prompt, int32_t most) {
  if (prompt.empty()) fail("the prompt is empty");
  const auto shared = std::ranges::mismatch(tokens_, prompt.first(prompt.size() - 1)).in1 - tokens_.begin();
  const bool changes_rope = std::exchange(had_long_rope_, has_long_rope(prompt.size())) != has_long_rope(prompt.size());
  const int32_t wanted = changes_rope ? 0 : std::min(static_cast<int32_t>(shared), most);
  if (wanted == length() && is_exact_) return wanted;
  cut(wanted);
  if (config_.has_state_rows() && snapshots_.empty()) {
    cut(0);
    rows_.clear();
  } else if (config_.has_state_rows()) {
    cut(snapshots_.back().length);
    rows_.restore(0, snapshots_.back().number);
  }
  is_exact_ = true;
  return length();
}

void Conversation::fill(Tokens tokens, const std::function<void()>& write) {
  Capacity capacity(config_, std::bind_front(&Conversation::grow, this));
  capacity.reserve(static_cast<int32_t>(tokens.size()));
  is_exact_ = false;
  write();
  tokens_ = std::move(tokens);
  is_exact_ = true;
  // A head has missed the hidden states of these.
  if (config_.draft_method == DraftMethod::Head) drafter_start_ = length();
}

void Conversation::take_snapshot(int32_t length) {
  if (length == 0 || (!snapshots_.empty() && snapshots_.back().length == length)) return;
  if (std::ssize(snapshots_) == config_.snapshots) snapshots_.erase(snapshots_.begin());
  int32_t number = 0;
  while (std::ranges::count(snapshots_, number, &Snapshot::number) > 0) ++number;
  rows_.save(0, number);
  snapshots_.push_back({length, number});
}

// A session is only bookkeeping, so each turn has its own.
void Conversation::generate(Request request, int32_t lasting, Tokens& reply, const Observer& observer) {
  if (config_.drafter_is_recurrent) {
    StateRows(config_, backend_, true).clear();
    drafter_computed_ = 0;
  }
  request.prompt_length = static_cast<int32_t>(request.text.size());
  request.computed = length();
  request.drafter_start = drafter_start_;
  request.drafter_computed = drafter_computed_;
  lasting = std::clamp(lasting, request.computed, request.prompt_length - 1);

  Session session(config_, backend_, {.grow = std::bind_front(&Conversation::grow, this)}, draft_costs_);
  session.reserve(capacity_);
  session.add(std::move(request));
  Generator generator(session, backend_, options_);
  if (config_.has_state_rows()) {
    generator.prefill_to(lasting);
    take_snapshot(lasting);
  }
  generator.prefill();
  generator.run([&](std::span<const Token> tokens) {
    reply.push_back(tokens[0]);
    observer(tokens[0]);
    return std::vector<size_t>();
  });
  drafter_computed_ = session.sequence(0).drafter_computed;
  for (const auto& [drafts, cost] : session.draft_costs()) draft_costs_[drafts] = cost;
}

void Conversation::reply(Request request, int32_t lasting, const Observer& observer) {
  const int32_t known = go_back(request.text);
  Tokens text = request.text;
  Tokens reply;
  const auto finish = [&](bool has_ended) {
    backend_.abandon();
    text.insert(text.end(), reply.begin(), reply.end());
    if (capacity_ == 0 || has_long_rope(text.size()) != had_long_rope_) return cut(0);
    // Without a token, the prefill may have failed half-way.
    if (reply.empty()) return cut(known);
    tokens_ = text;
    cut(length() - 1);
    is_exact_ = has_ended;
  };
  try {
    generate(std::move(request), lasting, reply, observer);
  } catch (...) {
    finish(false);
    throw;
  }
  finish(true);
}

std::vector<std::pair<PlanKey, size_t>> Conversation::usual_plans() const {
  PlanList list;
  Session session(config_, list, {.grow = [](int32_t /*slots*/) {}});
  session.reserve(capacity_);
  session.warm_up();
  return std::move(list.plans);
}

}  // namespace torchwick::generate
