#include "weights/upload.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/parallel.h"

namespace torchwick::weights {
namespace {

// What one thread takes at a time stays in its cache.
constexpr int64_t kBytesATurn = 128 * kKiB;
constexpr int64_t kPlainChapterBytes = 16 * kMiB;

}  // namespace

// Staging memory may be slow to write out of order, so the groups are made beside it.
Read regrouping(const ir::BlockFormat& format, Read blocks) {
  return [&format, blocks = std::move(blocks)](int64_t from, std::span<std::byte> to) {
    std::vector<std::byte> stored(to.size());
    std::vector<std::byte> groups(to.size());
    blocks(from, stored);
    format.regroup(stored, groups);
    std::ranges::copy(groups, to.begin());
  };
}

void upload(runtime::Runtime& runtime, runtime::Memory& memory, int64_t bytes, const Read& read,
            const ir::BlockFormat* format, std::span<const std::byte> book) {
  const int64_t chapter = format != nullptr ? format->bytes_for(ir::BlockFormat::kChapterElements) : kPlainChapterBytes;
  const int64_t turn = round_up(kBytesATurn, format != nullptr ? format->group_bytes() : 1);
  for (int64_t number = 0; number * chapter < bytes; ++number) {
    const int64_t start = number * chapter;
    runtime.upload(memory, start, round_up(std::min(chapter, bytes - start), 4), [&](std::span<std::byte> staged) {
      // A last word may be only partly the weight's.
      std::ranges::fill(staged.last(4), std::byte{0});
      std::ranges::copy(book, staged.begin());
      const std::span<std::byte> rest = staged.subspan(book.size());
      in_parallel(ceil_div(std::ssize(rest), turn), [&](size_t part) {
        const int64_t first = static_cast<int64_t>(part) * turn;
        read(start - number * std::ssize(book) + first,
             rest.subspan(first, std::min<int64_t>(turn, std::ssize(rest) - first)));
      });
    });
  }
}

}  // namespace torchwick::weights
