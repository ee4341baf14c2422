#pragma once

#include "generate/backend.h"

namespace torchwick::generate {

// Says which row is whose, in the state that cannot be cut back: recurrent state, and the rings of windows. A snapshot
// is a row too, and saving or restoring it is a copy.
//
// A pass changes the first rows in place. So a state moves when its sequence starts or stops decoding, and is not
// gathered in every step.
class StateRows {
 public:
  // Beside a paged cache, the sequences' rows are followed by one for packed prefill and one of zeros. The snapshots
  // come last.
  static int32_t prefill_row(const Config& config);
  static int32_t count(const Config& config);

  StateRows(const Config& config, Backend& backend, bool of_drafter);

  void prepare();
  // Gives the pass's sequences its rows, and puts its spans in that order.
  void arrange(Pass& pass);
  void save(int32_t sequence, int32_t snapshot);
  // At once, since another sequence may be saved there in this very step.
  void restore(int32_t sequence, int32_t snapshot);
  void leave(int32_t sequence);
  void clear();

 private:
  static constexpr int32_t kNobody = -1;

  void copy(int32_t from, int32_t to);
  void move(int32_t sequence, int32_t row);
  void park(int32_t sequence);
  void line_up(Pass& pass);
  int32_t row_of_snapshot(int32_t snapshot) const { return count(config_) - config_.snapshots + snapshot; }

  const Config& config_;
  Backend& backend_;
  bool of_drafter_;
  bool is_recurrent_;
  int32_t prefill_row_;
  // By sequence, and by row. New sequences share the row of zeros.
  std::vector<int32_t> rows_;
  std::vector<int32_t> owners_;
};

}  // namespace torchwick::generate
