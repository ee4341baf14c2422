#pragma once

#include <atomic>
#include <list>
#include <set>

#include "base/error.h"
#include "generate/config.h"
#include "runtime/instance.h"

namespace torchwick::generate {

// What is asked needs the model itself, to trace a plan.
struct TORCHWICK_THROWN Unsaved : Error {
  using Error::Error;
};

// A model and its drafter, from their saved modules. It has all the memory that a conversation needs, without torch.
class SavedModel {
 public:
  // A contiguous KV cache's keys or values.
  struct Cache {
    // Eight slots are whole groups of an 8-bit cache.
    static constexpr int32_t kUnitSlots = 8;

    std::string name;
    // One for each head of each row.
    int64_t pages = 0;
    int64_t unit_bytes = 0;
    int32_t most_slots = kNoLimit;
  };

  // The target, or its drafter.
  struct Part {
    std::string module;
    std::vector<Cache> caches;
    // The weights that go into host memory.
    std::set<std::string> in_host;
    // The programs whose shaders are built while the weights load.
    std::vector<std::string> first_programs;
  };

  explicit SavedModel(const std::vector<Part>& parts);
  SavedModel(const SavedModel&) = delete;
  SavedModel& operator=(const SavedModel&) = delete;

  // Variables that have no `contents` start as zeros.
  void load(const std::map<std::string, Tokens>& contents);
  // Another thread may call these two meanwhile.
  void cancel() { is_cancelled_ = true; }
  std::pair<int64_t, int64_t> progress() const { return {loaded_bytes_, weight_bytes_}; }

  runtime::Instance& instance(int part) { return std::next(parts_.begin(), part)->instance; }
  // With no slots, it empties the caches.
  void grow(int32_t slots);

 private:
  struct Loaded {
    Part given;
    std::shared_ptr<runtime::LoadedModule> loaded;
    plan::Module module;
    runtime::Instance instance;
    // By name. Parts share all others.
    std::map<std::string, runtime::Block> state = {};
  };

  void build_shaders();
  void load_weights();
  void make_variables(const std::map<std::string, Tokens>& contents);

  std::list<Loaded> parts_;
  std::vector<runtime::Block> weights_;
  std::map<std::string, runtime::Block> variables_;
  int32_t capacity_ = 0;
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<int64_t> loaded_bytes_ = 0;
  std::atomic<int64_t> weight_bytes_ = 0;
};

}  // namespace torchwick::generate
