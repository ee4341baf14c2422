#include <algorithm>
#include <array>
#include <cstring>

#include "base/parallel.h"
#include "ir/ops.h"
#include "runtime/runtime.h"
#include "runtime/segments.h"
#include "runtime/session.h"

namespace torchwick::runtime {
namespace {

constexpr int64_t kLargestStaging = 64 * kMiB;
// The libraries make new staging memory for each large write, which takes longer than the copy.
constexpr int64_t kSmallestStagedUpload = 4 * kMiB;
constexpr int64_t kUploadStagingBytes = 18 * kMiB;
constexpr size_t kUploadStagingBuffers = 3;
constexpr int64_t kRecordBytes = sizeof(gpu::Record);

// Whole words that are copied to the staging buffer, of which the first `skipped` bytes are not wanted.
struct Piece {
  gpu::BufferRange words;
  int64_t skipped;
  std::span<std::byte> to;
};

// One thread copies far more slowly than memory allows, above all from a file's mapped pages.
void copy_in_parallel(std::span<const std::byte> from, std::span<std::byte> to) {
  constexpr size_t kPiece = kMiB;
  in_parallel((to.size() + kPiece - 1) / kPiece, [&](size_t piece) {
    const size_t start = piece * kPiece;
    std::memcpy(&to[start], &from[start], std::min(kPiece, to.size() - start));
  });
}

}  // namespace

void Runtime::upload(gpu::Buffer& to, int64_t offset, int64_t bytes,
                     const std::function<void(std::span<std::byte>)>& produce) {
  const Session session(*this);
  // It is taken out, since one of the host's signal handlers may upload something during a wait.
  gpu::Buffer staging;
  if (upload_staging_.size() >= kUploadStagingBuffers) {
    staging = std::move(upload_staging_.front());
    upload_staging_.pop_front();
  }
  if (staging.bytes < bytes) staging = device_.create_buffer(std::max(bytes, kUploadStagingBytes), gpu::Usage::Upload);
  queue_.fill(staging, bytes, produce);
  for_each_copy({&to, offset, bytes}, capabilities(), [&](const gpu::BufferRange& part, int64_t start) {
    queue_.copy({&staging, start, part.bytes}, *part.buffer, part.offset);
  });
  queue_.submit();
  upload_staging_.push_back(std::move(staging));
  counters().bytes_uploaded += bytes;
}

void Runtime::upload(gpu::Buffer& to, int64_t offset, std::span<const std::byte> data) {
  const Session session(*this);
  while (std::ssize(data) >= kSmallestStagedUpload) {
    const int64_t bytes = std::min(round_down(std::ssize(data), 4), kUploadStagingBytes);
    upload(to, offset, bytes, [&](std::span<std::byte> staged) { copy_in_parallel(data, staged); });
    data = data.subspan(bytes);
    offset += bytes;
  }
  const auto write = [&](int64_t at, std::span<const std::byte> words) {
    for_each_copy({&to, at, std::ssize(words)}, capabilities(), [&](const gpu::BufferRange& part, int64_t start) {
      queue_.write(*part.buffer, part.offset, words.subspan(start, part.bytes));
    });
  };
  const int64_t whole = round_down(std::ssize(data), 4);
  write(offset, data.first(whole));
  if (whole < std::ssize(data)) {
    std::array<std::byte, 4> word{};
    std::ranges::copy(data.subspan(whole), word.begin());
    write(offset + whole, word);
  }
  counters().bytes_uploaded += std::ssize(data);
}

void Runtime::copy_rows(const gpu::BufferRange& first_row, int64_t from_stride, gpu::Buffer& to, int64_t to_stride,
                        int64_t rows) {
  const Session session(*this);
  for (int64_t row = 0; row < rows; ++row) {
    queue_.copy({first_row.buffer, first_row.offset + row * from_stride, first_row.bytes}, to, row * to_stride);
  }
  queue_.submit();
}

// WebGPU copies only between two buffers.
void Runtime::copy(const gpu::BufferRange& from, gpu::Buffer& to, int64_t offset) {
  const Session session(*this);
  const Block between = allocate(from.bytes);
  queue_.copy(from, *between, 0);
  queue_.copy({between.get(), 0, from.bytes}, to, offset);
  queue_.submit();
}

void Runtime::download(std::span<const Download> downloads) {
  const Session session(*this);
  read_back(downloads);
  ++counters().readbacks;
  for (const Download& download : downloads) counters().bytes_downloaded += std::ssize(download.to);
}

PendingDownload Runtime::start_download(gpu::Buffer& from, int64_t bytes) {
  const Session session(*this);
  Block staging(readbacks_.take(bytes + kRecordBytes).release(), {this, &readbacks_});
  const uint64_t submission = queue_.submit_readback(
      [&] {
        queue_.copy({&from, 0, bytes}, *staging, 0);
      },
      *staging, bytes);
  return {std::move(staging), submission};
}

void Runtime::finish_download(PendingDownload pending, std::span<std::byte> to) {
  const Session session(*this);
  const gpu::Record record = queue_.read(*pending.staging, std::ssize(to), pending.submission,
                                         [&](const std::byte* data) { std::memcpy(to.data(), data, to.size()); });
  ++counters().readbacks;
  counters().bytes_downloaded += std::ssize(to);
  raise_any_fault(record);
}

void Runtime::read_back(std::span<const Download> downloads) {
  int64_t total = 0;
  for (const Download& download : downloads) total += std::ssize(download.to) + 16;
  const int64_t wanted = std::clamp(next_power_of_two(total), 64 * kKiB, kLargestStaging) + kRecordBytes;
  // It is taken out, since one of the host's signal handlers may read something back during a wait.
  gpu::Buffer staging = std::exchange(staging_, {});
  if (staging.bytes < wanted) staging = device_.create_buffer(wanted, gpu::Usage::Readback);
  const int64_t room = staging.bytes - kRecordBytes;

  std::vector<Piece> pieces;
  int64_t used = 0;
  const auto drain = [&] {
    const auto encode_copies = [&] {
      for (int64_t at = 0; const Piece& piece : pieces)
        queue_.copy(piece.words, staging, std::exchange(at, at + piece.words.bytes));
    };
    const uint64_t submission = queue_.submit_readback(encode_copies, staging, room);
    const gpu::Record record = queue_.read(staging, room, submission, [&](const std::byte* data) {
      for (const Piece& piece : pieces) {
        std::memcpy(piece.to.data(), data + piece.skipped, piece.to.size());
        data += piece.words.bytes;
      }
    });
    pieces.clear();
    used = 0;
    return record;
  };
  for (Download rest : downloads) {
    while (!rest.to.empty()) {
      if (used == room) drain();
      const int64_t skipped = rest.offset % 4;
      const int64_t span = std::min(round_up(skipped + std::ssize(rest.to), 4), room - used);
      const gpu::BufferRange words = locate({rest.from, rest.offset - skipped, span}, capabilities());
      const int64_t bytes = std::min<int64_t>(std::ssize(rest.to), words.bytes - skipped);
      pieces.push_back({words, skipped, rest.to.first(bytes)});
      used += words.bytes;
      rest = {rest.from, rest.offset + bytes, rest.to.subspan(bytes)};
    }
  }
  const gpu::Record record = drain();
  staging_ = std::move(staging);
  raise_any_fault(record);
}

void Runtime::raise_any_fault(const gpu::Record& record) {
  const auto [fault, index_low, index_high, size, count] = record.fault;
  if (fault == 0) return;
  const gpu::Record cleared;
  queue_.write(queue_.record(), 0, std::as_bytes(std::span(cleared.fault)));
  constexpr std::string_view kWhen = "the device runs behind Python, so an earlier op may be the cause";
  switch (static_cast<ir::Fault>(fault)) {
    case ir::Fault::IndexOutOfRange:
      fail<IndexOutOfRange>(
          "index {} is out of range for a dimension of size {}, such as a token id past the vocabulary ({})",
          static_cast<int64_t>(uint64_t{index_high} << 32 | index_low), size, kWhen);
    case ir::Fault::DivisionByZero: fail("ZeroDivisionError: integer division by zero ({})", kWhen);
    case ir::Fault::BadProbabilities:
      fail("probability tensor contains inf, nan or an element < 0, or a row sums to 0 ({})", kWhen);
    default: fail("an assertion on the device failed ({})", kWhen);
  }
}

}  // namespace torchwick::runtime
