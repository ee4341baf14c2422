#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace torchwick {

// A cache key built from whole numbers. Equal keys mean equal contents: nothing relies on a hash being unique.
class Key {
 public:
  Key() { bytes_.reserve(256); }

  template <class... Numbers>
  void add(Numbers... numbers) {
    const int64_t words[] = {static_cast<int64_t>(numbers)...};
    bytes_.append(reinterpret_cast<const char*>(words), sizeof words);
  }

  // Keeps the room, for a key that is built on every op.
  void clear() { bytes_.clear(); }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

template <class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // The pointer holds until the next insertion.
  Value* find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  template <class Make>
  Value& find_or_make(std::string_view key, Make&& make) {
    if (Value* found = find(key)) return *found;
    entries_.emplace_front(key, make());
    index_.emplace(entries_.front().first, entries_.begin());
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

  template <class Test>
  void erase_if(Test&& test) {
    entries_.remove_if([&](const auto& entry) { return test(entry.second) && index_.erase(entry.first) > 0; });
  }

  void clear() {
    index_.clear();
    entries_.clear();
  }

 private:
  using Entries = std::list<std::pair<std::string, Value>>;

  size_t capacity_;
  Entries entries_;
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace torchwick
