#include <algorithm>
#include <array>
#include <cstring>

#include "ir/ops.h"
#include "runtime/runtime.h"
#include "runtime/session.h"

namespace torchwick::runtime {
namespace {

constexpr int64_t kLargestStaging = 64 * kMiB;

using FaultRecord = std::array<uint32_t, 5>;

}  // namespace

void Runtime::upload(gpu::Buffer& to, int64_t offset, std::span<const std::byte> data) {
  const Session session(*this);
  const int64_t whole = round_down(std::ssize(data), 4);
  queue_.write(to, offset, data.first(whole));
  if (whole < std::ssize(data)) {
    std::array<std::byte, 4> word{};
    std::ranges::copy(data.subspan(whole), word.begin());
    queue_.write(to, offset + whole, word);
  }
  counters().bytes_uploaded += std::ssize(data);
}

void Runtime::download(std::span<const Download> downloads) {
  const Session session(*this);
  read_back(downloads);
  ++counters().readbacks;
  for (const Download& download : downloads) counters().bytes_downloaded += std::ssize(download.to);
}

PendingDownload Runtime::start_download(gpu::Buffer& from, int64_t bytes) {
  const Session session(*this);
  constexpr auto kFaultBytes = static_cast<int64_t>(sizeof(FaultRecord));
  Block staging(readbacks_.take(bytes + kFaultBytes).release(), {this, &readbacks_});
  queue_.copy({&from, 0, bytes}, *staging, 0);
  queue_.copy({&faults_, 0, kFaultBytes}, *staging, bytes);
  return {std::move(staging), queue_.submit()};
}

void Runtime::finish_download(PendingDownload pending, std::span<std::byte> to) {
  const Session session(*this);
  FaultRecord fault{};
  queue_.read(*pending.staging, pending.submission, [&](const std::byte* data) {
    std::memcpy(to.data(), data, to.size());
    std::memcpy(fault.data(), data + to.size(), sizeof fault);
  });
  ++counters().readbacks;
  counters().bytes_downloaded += std::ssize(to);
  if (fault[0] != 0) raise_fault(fault);
}

void Runtime::read_back(std::span<const Download> downloads) {
  FaultRecord fault{};
  std::vector<Download> waiting(downloads.begin(), downloads.end());
  if (may_have_faulted_) waiting.push_back({&faults_, 0, std::as_writable_bytes(std::span(fault))});

  int64_t total = 0;
  for (const Download& download : waiting) total += std::ssize(download.to) + 16;
  if (const int64_t wanted = std::clamp(next_power_of_two(total), 64 * kKiB, kLargestStaging);
      staging_.bytes < wanted) {
    staging_ = device_.create_buffer(wanted, gpu::Usage::Readback);
  }

  // Their offsets are into the staging buffer.
  std::vector<Download> staged;
  int64_t used = 0;
  const auto drain = [&] {
    queue_.read(staging_, queue_.submit(), [&](const std::byte* data) {
      for (const Download& piece : staged) std::memcpy(piece.to.data(), data + piece.offset, piece.to.size());
    });
    staged.clear();
    used = 0;
  };
  for (Download rest : waiting) {
    while (!rest.to.empty()) {
      if (used == staging_.bytes) drain();
      const int64_t skipped = rest.offset % 4;
      const int64_t bytes = std::min(std::ssize(rest.to), staging_.bytes - used - skipped);
      queue_.copy({rest.from, rest.offset - skipped, round_up(skipped + bytes, 4)}, staging_, used);
      staged.push_back({&staging_, used + skipped, rest.to.first(bytes)});
      used += round_up(skipped + bytes, 4);
      rest = {rest.from, rest.offset + bytes, rest.to.subspan(bytes)};
    }
  }
  if (used > 0) drain();
  may_have_faulted_ = false;
  if (fault[0] != 0) raise_fault(fault);
}

void Runtime::raise_fault(std::span<const uint32_t> record) {
  const FaultRecord cleared{};
  queue_.write(faults_, 0, std::as_bytes(std::span(cleared)));
  constexpr std::string_view kWhen = "the device runs behind Python, so an earlier op may be the cause";
  switch (static_cast<ir::Fault>(record[0])) {
    case ir::Fault::IndexOutOfRange:
      fail<IndexOutOfRange>(
          "index {} is out of range for a dimension of size {}, such as a token id past the vocabulary ({})",
          static_cast<int64_t>(uint64_t{record[2]} << 32 | record[1]), record[3], kWhen);
    case ir::Fault::DivisionByZero: fail("ZeroDivisionError: integer division by zero ({})", kWhen);
    case ir::Fault::BadProbabilities:
      fail("probability tensor contains inf, nan or an element < 0, or a row sums to 0 ({})", kWhen);
    default: fail("an assertion on the device failed ({})", kWhen);
  }
}

}  // namespace torchwick::runtime
