#include "torch/device/block_upload.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "runtime/devices.h"
#include "torch/device/storage.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

using Bytes = std::span<const std::byte>;

// What one thread regroups at a time stays in its cache.
constexpr int64_t kBytesATurn = 128 * kKiB;

Bytes bytes_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "expected a contiguous tensor on the CPU");
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// The pieces in their order, as if they were one run of bytes.
class OrderedPieces {
 public:
  OrderedPieces(const std::vector<at::Tensor>& stored, const at::Tensor& order, int64_t count) {
    int64_t total = 0;
    for (const at::Tensor& tensor : stored) total += std::ssize(bytes_of(tensor));
    TORCH_CHECK(count > 0 && total > 0 && total % count == 0, total, " bytes are not ", count, " equal pieces");
    piece_bytes_ = total / count;

    std::vector<const std::byte*> starts;
    for (const at::Tensor& tensor : stored) {
      for (Bytes rest = bytes_of(tensor); std::ssize(rest) >= piece_bytes_; rest = rest.subspan(piece_bytes_)) {
        starts.push_back(rest.data());
      }
    }
    const at::Tensor numbers = order.contiguous();
    for (const int64_t number : std::span(numbers.const_data_ptr<int64_t>(), numbers.numel())) {
      starts_.push_back(starts.at(number));
    }
  }

  int64_t size() const { return std::ssize(starts_) * piece_bytes_; }

  // Past the end, it leaves `to` as it is.
  void read(int64_t from, std::span<std::byte> to) const {
    while (!to.empty() && from < size()) {
      const int64_t length = std::min<int64_t>(piece_bytes_ - from % piece_bytes_, std::ssize(to));
      std::memcpy(to.data(), starts_[from / piece_bytes_] + from % piece_bytes_, length);
      to = to.subspan(length);
      from += length;
    }
  }

 private:
  int64_t piece_bytes_;
  std::vector<const std::byte*> starts_;
};

// Staging memory may be slow to write out of order, so each turn's groups are made beside it.
void write_groups(const ir::BlockFormat& format, const OrderedPieces& pieces, int64_t from, std::span<std::byte> to) {
  const int64_t turn = round_up(kBytesATurn, format.group_bytes());
  in_parallel(ceil_div(std::ssize(to), turn), [&](size_t number) {
    const int64_t start = static_cast<int64_t>(number) * turn;
    std::vector<std::byte> blocks(std::min(turn, std::ssize(to) - start));
    std::vector<std::byte> groups(blocks.size());
    pieces.read(from + start, blocks);
    format.regroup(blocks, groups);
    std::ranges::copy(groups, to.begin() + start);
  });
}

}  // namespace

void upload_blocks(const at::Tensor& memory, std::string_view format, const std::optional<at::Tensor>& book,
                   const std::vector<at::Tensor>& stored, const at::Tensor& order, int64_t piece_count) {
  const ir::BlockFormat& blocks = ir::block_format(format);
  const OrderedPieces pieces(stored, order, piece_count);
  const Bytes book_bytes = book ? bytes_of(*book) : Bytes();
  const int64_t total = blocks.bytes_for(pieces.size() * blocks.group_elements() / blocks.group_bytes());
  TORCH_CHECK(std::cmp_equal(memory.nbytes(), total) && memory.storage_offset() == 0 &&
                  std::ssize(book_bytes) == blocks.book_bytes,
              "expected ", total, " bytes of memory, and a code book of ", blocks.book_bytes);

  const int64_t chapter = blocks.bytes_for(ir::BlockFormat::kChapterElements);
  with_torch_errors([&] {
    runtime::Runtime& runtime = runtime::open_device(memory.device().index());
    for (int64_t number = 0; number * chapter < total; ++number) {
      const int64_t start = number * chapter;
      runtime.upload(memory_of(memory), start, std::min(chapter, total - start), [&](std::span<std::byte> staged) {
        std::ranges::copy(book_bytes, staged.begin());
        write_groups(blocks, pieces, start - number * blocks.book_bytes, staged.subspan(book_bytes.size()));
      });
    }
  });
}

}  // namespace torchwick::backend
