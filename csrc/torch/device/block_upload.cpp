#include "torch/device/block_upload.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "runtime/devices.h"
#include "torch/device/storage.h"
#include "torch/errors.h"
#include "weights/packed.h"

namespace torchwick::backend {
namespace {

using Bytes = std::span<const std::byte>;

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

  const weights::Read groups = weights::regrouping(blocks, std::bind_front(&OrderedPieces::read, &pieces));
  with_torch_errors([&] {
    weights::upload(runtime::open_device(memory.device().index()), memory_of(memory), total, groups, &blocks,
                    book_bytes);
  });
}

at::Tensor unpack_blocks(const plan::PackedMatrix& matrix, std::string_view format,
                         const std::vector<at::Tensor>& stored) {
  constexpr int64_t kRowsATurn = 64;
  const ir::BlockFormat& blocks = ir::block_format(format);
  std::vector<Bytes> files;
  std::ranges::transform(stored, std::back_inserter(files), bytes_of);
  const weights::Read read = weights::unpacking({&matrix, 1}, blocks, std::move(files));
  const int64_t size = weights::unpacked_bytes({&matrix, 1}, blocks) / std::max<int64_t>(matrix.rows, 1);
  at::Tensor rows = at::detail::empty_cpu({matrix.rows, size}, at::kByte);
  const std::span all(static_cast<std::byte*>(rows.mutable_data_ptr()), rows.nbytes());
  in_parallel(ceil_div(matrix.rows, kRowsATurn), [&](size_t turn) {
    const int64_t first = static_cast<int64_t>(turn) * kRowsATurn;
    read(first * size, all.subspan(first * size, std::min(kRowsATurn, matrix.rows - first) * size));
  });
  return rows;
}

}  // namespace torchwick::backend
