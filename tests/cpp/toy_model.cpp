#include "toy_model.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "generate/state_rows.h"

namespace torchwick::generate {
namespace {

template <class Record>
std::vector<Record> records_in(std::span<const std::byte> bytes, size_t count) {
  if (bytes.size() < count * sizeof(Record)) fail("an input is too short");
  std::vector<Record> records(count);
  std::ranges::copy(bytes.first(count * sizeof(Record)), std::as_writable_bytes(std::span(records)).begin());
  return records;
}

}  // namespace

Token toy_token(const Config& config, std::span<const Token> seen) {
  uint32_t hash = 0;
  for (const Token token : seen) hash = hash * 31 + token + 1;
  // It often repeats itself, so that a lookup has something to find.
  return seen.size() > 2 && hash % 3 != 0 ? seen.end()[-3] : static_cast<Token>(hash / 3 % config.vocabulary);
}

ToyBackend::ToyBackend(const Config& config)
    : config_(config),
      sequences_((config.sequences + 1L) * SequenceRow::width(config)),
      tables_(config.is_paged() ? (config.sequences + 1L) * table_width(config) : 0),
      hidden_(config.batch_tokens + 1),
      logits_(static_cast<size_t>(std::max(config.projected_rows, config.sequences * (config.most_drafts + 1))) *
              config.vocabulary) {
  for (Model& model : models_) model.states.resize(StateRows::count(config));
}

void ToyBackend::grow(int32_t capacity) {
  capacity_ = capacity;
  for (Model& model : models_) {
    if (capacity == 0) model.cache.clear();
  }
}

// The toy's whole cache stands for a ring.
void ToyBackend::copy_row(std::string_view /*buffer*/, int32_t rows, int32_t from, int32_t to) {
  if (std::max(from, to) >= rows) fail("a ring has no row {}", std::max(from, to));
  Tokens row = models_[0].cache[from];
  models_[0].cache[to] = std::move(row);
}

void ToyBackend::abandon() {
  reads_.clear();
  uncommitted_.clear();
}

int32_t ToyBackend::readable(const DecodeRow& row) {
  int32_t count = 0;
  while (count < row.count && std::ranges::count(end_tokens, own(row.sequence, SequenceRow::kTokens + count)) == 0)
    ++count;
  return count;
}

Token& ToyBackend::cached(Model& model, int32_t sequence, int32_t slot) {
  const int32_t size = config_.is_paged() ? config_.block_size : capacity_;
  if (!config_.is_paged() && sequence >= config_.sequences) fail("a contiguous cache has no row {}", sequence);
  Tokens& block =
      model.cache[config_.is_paged() ? tables_.at(sequence * table_width(config_) + slot / size) : sequence];
  block.resize(size);
  return block.at(config_.is_paged() ? slot % size : slot);
}

// The recurrent state, if there is one, must have read what the cache holds.
Token ToyBackend::predict(const PlanKey& key, int32_t sequence, int32_t start, int32_t slot, const Tokens* state) {
  if (slot >= key.reach) fail("{} does not reach slot {}", key.name(), slot);
  Tokens seen;
  for (int32_t each = start; each <= slot; ++each)
    seen.push_back(cached(models_[key.of_drafter ? 1 : 0], sequence, each));
  if (state != nullptr && config_.is_recurrent && *state != seen)
    fail("{}: the state is not that of its text", key.name());
  return toy_token(config_, seen);
}

void ToyBackend::leave(int32_t row, Token token) {
  for (Token each = 0; each < config_.vocabulary; ++each)
    logits_.at(row * config_.vocabulary + each) =
        -static_cast<float>((each - token + config_.vocabulary) % config_.vocabulary);
}

void ToyBackend::prefill(const PlanKey& key, std::span<const std::byte> input) {
  const auto tokens = records_in<PrefillToken>(input, static_cast<size_t>(key.rows) * key.width);
  const bool is_packed = config_.is_paged() && key.rows == 1;
  const auto places =
      records_in<int32_t>(input.subspan(bytes_of(tokens).size()), is_packed ? key.reach / config_.block_size : 0);
  Model& model = models_[key.of_drafter ? 1 : 0];
  for (const PrefillToken& token : tokens) cached(model, token.sequence, token.slot) = token.token;
  for (int32_t number = 0; const PrefillToken& token : tokens) {
    const int32_t row = number++ / key.width;
    if (key.of_drafter || token.is_token == 0 || token.slot < token.start) continue;
    if (is_packed && places.at((token.base + token.slot) / config_.block_size) !=
                         token.sequence * table_width(config_) + token.slot / config_.block_size) {
      fail("a packed pass lacks a block");
    }
    Tokens& state = model.states.at(is_packed ? StateRows::prefill_row(config_) : row);
    state.push_back(token.token);
    ++prefilled;
    hidden_.at(token.row) = predict(key, token.sequence, token.start, token.slot, &state);
    if (config_.projected_rows == 0) leave(row, hidden_[token.row]);
  }
}

void ToyBackend::decode(const PlanKey& key, std::span<const std::byte> input) {
  Model& model = models_[0];
  for (int32_t row = -1; const DecodeRow& given : records_in<DecodeRow>(input, key.rows)) {
    Tokens state = model.states.at(++row);
    Tokens read;
    const int32_t length = given.count > 0 ? own(given.sequence, SequenceRow::kLength) : 0;
    // Padding writes too, and spoils any state in its row.
    for (int32_t column = given.count; column < key.width; ++column)
      cached(model, config_.is_paged() ? config_.spare_sequence() : given.sequence,
             config_.is_paged() ? 0 : length + column) = -1;
    for (int32_t column = 0; column < readable(given); ++column) {
      read.push_back(given.forced >= 0 ? given.forced : own(given.sequence, SequenceRow::kTokens + column));
      state.push_back(cached(model, given.sequence, length + column) = read.back());
      hidden_.at(given.row + column) = predict(key, given.sequence, given.start, length + column, &state);
      if (config_.projected_rows == 0) leave(row * key.width + column, hidden_[given.row + column]);
    }
    if (key.width == 1 || given.count == 0) model.states[row] = given.count > 0 ? state : Tokens{-1};
    if (key.width > 1) uncommitted_.emplace_back(given.sequence, read);
  }
}

void ToyBackend::resume() {
  for (int32_t row = 0; const auto& [sequence, read] : std::exchange(uncommitted_, {})) {
    const int64_t accepted = std::min<int64_t>(own(sequence, SequenceRow::kAccepted), std::ssize(read));
    std::copy_n(read.begin(), accepted, std::back_inserter(models_[0].states[row++]));
  }
}

// An assistant is the target, except at some slots. A head's cache lacks the first token, so it takes the target's.
void ToyBackend::guess(const PlanKey& key, std::span<const std::byte> input) {
  const int32_t number = records_in<PassHeader>(input, 1)[0].number;
  const int32_t lead = config_.draft_method == DraftMethod::Assistant ? 1 : 0;
  for (int32_t row = -1; const DecodeRow& given : records_in<DecodeRow>(input.subspan(sizeof(PassHeader)), key.rows)) {
    ++row;
    if (given.count == 0) continue;
    const bool follows = key.kind == PlanKind::Follow;
    const int32_t count = follows ? own(given.sequence, SequenceRow::kAccepted) : 1;
    const int32_t end = own(given.sequence, SequenceRow::kLength) + lead + (follows ? 0 : number + 1);
    if (end > given.room) continue;
    for (int32_t column = 0; column < count; ++column) {
      const int32_t source = follows ? SequenceRow::chosen(config_) + column : SequenceRow::kTokens + 1 + number;
      cached(models_[1], given.sequence, end - count + column) = own(given.sequence, source);
    }
    if (end > key.reach) fail("{} does not reach slot {}", key.name(), end - 1);
    Tokens seen(1 - lead, cached(models_[0], given.sequence, given.start));
    for (int32_t slot = given.start; slot < end; ++slot) seen.push_back(cached(models_[1], given.sequence, slot));
    leave(row, (toy_token(config_, seen) + (seen.size() % 5 == 0 ? 1 : 0)) % config_.vocabulary);
  }
}

void ToyBackend::accept(const PlanKey& key, std::span<const std::byte> input) {
  for (const DecodeRow& given : records_in<DecodeRow>(input, key.rows)) {
    const auto chosen = [&](int32_t column) { return own(given.sequence, SequenceRow::chosen(config_) + column); };
    const int32_t count = readable(given);
    int32_t accepted = std::min(count, 1);
    while (accepted < count && own(given.sequence, SequenceRow::kTokens + accepted) == chosen(accepted - 1)) ++accepted;
    own(given.sequence, SequenceRow::kLength) += own(given.sequence, SequenceRow::kAccepted) = accepted;
    if (accepted > 0) own(given.sequence, SequenceRow::kTokens) = chosen(accepted - 1);
  }
}

void ToyBackend::prepare(const PlanKey& key, size_t input_bytes) { prepared[key.name()] = input_bytes; }

void ToyBackend::run(const PlanKey& key, std::span<const std::byte> input) {
  if (before_run) before_run();
  runs.push_back(key);
  if (prepared.contains(key.name()) && prepared[key.name()] != input.size())
    fail("{} was made for another input", key.name());
  switch (key.kind) {
    case PlanKind::Prefill: return prefill(key, input.subspan(sizeof(PassHeader)));
    case PlanKind::Decode: return decode(key, input.subspan(sizeof(PassHeader)));
    case PlanKind::Follow:
    case PlanKind::Draft: return guess(key, input);
    case PlanKind::Accept: return accept(key, input);
    case PlanKind::Project:
      for (int32_t row = 0; const ChoiceRow& choice : records_in<ChoiceRow>(input, key.rows))
        leave(row++, hidden_.at(choice.row));
      return;
    case PlanKind::Bias: {
      const std::vector<float> before = logits_;
      for (const auto [place, value] : records_in<BiasRow>(input, key.rows)) logits_.at(place) = before[place] + value;
      return;
    }
    case PlanKind::Choose:
      for (size_t row = 0; const ChoiceRow& choice : records_in<ChoiceRow>(input, key.rows)) {
        const auto scores = std::span(logits_).subspan(row++ * config_.vocabulary, config_.vocabulary);
        own(choice.sequence, choice.column) = static_cast<Token>(std::ranges::max_element(scores) - scores.begin());
      }
      return;
    case PlanKind::CopyState: {
      const auto rows = records_in<int32_t>(input, 2);
      models_[key.of_drafter ? 1 : 0].states.at(rows[1]) = models_[key.of_drafter ? 1 : 0].states.at(rows[0]);
      return;
    }
    case PlanKind::ClearState:
      std::fill_n(models_[key.of_drafter ? 1 : 0].states.begin(), config_.sequences, Tokens());
      return;
    default: fail("the toy has no plan {}", key.name());
  }
}

void ToyBackend::write(std::string_view buffer, int64_t offset, std::span<const std::byte> data) {
  const auto words = records_in<int32_t>(data, data.size() / sizeof(int32_t));
  for (size_t i = 0; i < words.size(); ++i)
    (buffer == kTables ? tables_ : sequences_).at(offset / sizeof(int32_t) + i) = words[i];
}

void ToyBackend::start_read(std::string_view /*buffer*/, int64_t /*bytes*/) {
  reads_.push_back(sequences_);
  most_unread = std::max(most_unread, reads_.size());
}

void ToyBackend::finish_read(std::span<std::byte> to) {
  std::memcpy(to.data(), reads_.at(0).data(), to.size());
  reads_.pop_front();
}

}  // namespace torchwick::generate
