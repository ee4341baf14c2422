#include "generate/decode_loop.h"

#include <algorithm>
#include <utility>

namespace torchwick::generate {

DecodeLoop::DecodeLoop(size_t rows, std::vector<int64_t> end_tokens, std::optional<int64_t> padding, bool runs_ahead)
    : end_tokens_(std::move(end_tokens)),
      padding_(padding),
      runs_ahead_(runs_ahead),
      ended_(rows),
      ended_on_device_(rows) {}

bool DecodeLoop::has_ended() const { return std::ranges::count(ended_, 0) == 0; }

void DecodeLoop::accept(std::span<int64_t> tokens, const Observer& observer) {
  for (size_t row = 0; row < tokens.size(); ++row) {
    if (ended_[row] != 0) tokens[row] = padding_.value_or(tokens[row]);
    if (std::ranges::count(end_tokens_, tokens[row]) > 0) ended_[row] = 1;
  }
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (const size_t row : observer(tokens)) ended_.at(row) = 1;
}

void DecodeLoop::run(const Work& step, int64_t steps, const Observer& observer) {
  runtime::Memory& tokens_on_device = *step.arguments.at(0);
  std::vector<int64_t> tokens(ended_.size());
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(tokens));
  const auto submit_step = [&] {
    step.run(runtime::Submit::Later);
    return step.runtime.start_download(tokens_on_device, std::ssize(bytes));
  };
  const auto send_ended_rows = [&] {
    if (!padding_ || ended_ == ended_on_device_) return;
    ended_on_device_ = ended_;
    step.runtime.upload(*step.arguments.at(1), 0, std::as_bytes(std::span(ended_)));
  };
  send_ended_rows();
  runtime::PendingDownload pending = step.runtime.start_download(tokens_on_device, std::ssize(bytes));
  for (int64_t taken = 0; taken <= steps && !has_ended(); ++taken) {
    runtime::PendingDownload next = taken < steps && runs_ahead_ ? submit_step() : runtime::PendingDownload();
    step.runtime.finish_download(std::exchange(pending, std::move(next)), bytes);
    accept(tokens, observer);
    if (taken == steps || has_ended()) return;

    if (!runs_ahead_) pending = submit_step();
    // The step that is under way reads a row's last token. The next is the first that must read padding.
    send_ended_rows();
  }
}

}  // namespace torchwick::generate
