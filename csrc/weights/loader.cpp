#include "weights/loader.h"

#include <fmt/std.h>

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "runtime/devices.h"
#include "weights/floats.h"
#include "weights/packed.h"

namespace torchwick::weights {
namespace {

using Bytes = std::span<const std::byte>;
using plan::Source;

constexpr int64_t kSamples = 32;
constexpr int64_t kSampleBytes = 2 * kKiB;
// Its multiples fall in step with no count of rows or heads.
constexpr double kGoldenRatio = 0.6180339887498949;

const ir::BlockFormat* format_of(const plan::Buffer& weight) {
  return weight.type.blocks.empty() ? nullptr : &ir::block_format(weight.type.blocks);
}

Bytes contents_of(const Source& source) { return std::as_bytes(std::span(source.contents)); }

int64_t pieces_from_a_start(const Source& source) {
  int64_t count = 1;
  for (const auto& axis : source.axes) count *= axis.first;
  return count;
}

int64_t stored_bytes(const Source& source) {
  return source.piece_bytes * std::ssize(source.starts) * pieces_from_a_start(source);
}

int64_t address_of(const Source& source, int64_t piece) {
  const int64_t count = pieces_from_a_start(source);
  return source.starts[piece / count] + offset_along(source.axes, piece % count);
}

Read pieces_of(const Source& source, std::vector<Bytes> files) {
  return [&source, files = std::move(files), size = stored_bytes(source)](int64_t from, std::span<std::byte> to) {
    while (!to.empty() && from < size) {
      const int64_t length = std::min<int64_t>(source.piece_bytes - from % source.piece_bytes, std::ssize(to));
      const int64_t address = address_of(source, from / source.piece_bytes) + from % source.piece_bytes;
      const Bytes file = files.at(address / Source::kFileSpan);
      const int64_t offset = address % Source::kFileSpan;
      if (offset < 0 || offset + length > std::ssize(file))
        fail("{} is cut short", source.files[address / Source::kFileSpan]);
      std::ranges::copy(file.subspan(offset, length), to.begin());
      to = to.subspan(length);
      from += length;
    }
  };
}

Read converting(const Source& source, Read stored) {
  return [&source, stored = std::move(stored), size = stored_bytes(source)](int64_t from, std::span<std::byte> to) {
    const auto in_file = [&](int64_t bytes) { return bytes / size_of(source.kept) * size_of(source.stored); };
    std::vector<std::byte> floats(std::min<int64_t>(in_file(std::ssize(to)), size - in_file(from)));
    stored(in_file(from), floats);
    convert_floats(source, floats, to);
  };
}

}  // namespace

Read Loader::reader_for(const plan::Buffer& weight) {
  const Source& source = weight.source;
  const ir::BlockFormat* format = format_of(weight);
  const bool is_packed = format != nullptr && !source.matrices.empty();
  const int64_t stored = is_packed ? unpacked_bytes(source.matrices, *format) : stored_bytes(source);
  const int64_t bytes = format != nullptr ? format->bytes_for(stored * format->group_elements() / format->group_bytes())
                                          : stored / size_of(source.stored) * size_of(source.kept);
  if (bytes != weight.type.bytes || std::ssize(source.contents) != (format != nullptr ? format->book_bytes : 0))
    fail("a source gives {}, for a weight that is {}", format_bytes(bytes), describe(weight.type));

  std::vector<Bytes> files;
  files.reserve(source.files.size());
  for (const std::filesystem::path& path : source.files)
    files.push_back(files_.try_emplace(path, path).first->second.bytes());
  Read read = is_packed ? unpacking(source.matrices, *format, std::move(files)) : pieces_of(source, std::move(files));
  if (format != nullptr) return regrouping(*format, std::move(read));
  return source.stored == source.kept && source.change == Source::Change::None ? read
                                                                               : converting(source, std::move(read));
}

runtime::Block Loader::load(const plan::Buffer& weight, bool in_host_memory) {
  runtime::Runtime& runtime = runtime::open_device(weight.device);
  const int64_t bytes = weight.type.bytes;
  runtime::Block block = in_host_memory ? runtime.allocate_in_host_memory(bytes) : runtime.allocate(bytes);
  if (weight.source.files.empty() && std::ssize(weight.source.contents) == bytes) {
    runtime.upload(*block, 0, contents_of(weight.source));
  } else {
    upload(runtime, *block, bytes, reader_for(weight), format_of(weight), contents_of(weight.source));
  }
  return block;
}

bool Loader::would_give(const plan::Buffer& weight, runtime::Memory& memory) {
  const Read read = reader_for(weight);
  const ir::BlockFormat* format = format_of(weight);
  const int64_t book = std::ssize(weight.source.contents);
  const int64_t chapter = book > 0 ? format->bytes_for(ir::BlockFormat::kChapterElements) : weight.type.bytes;
  const int64_t size = weight.type.bytes - ceil_div(weight.type.bytes, chapter) * book;
  const int64_t unit = format != nullptr ? format->group_bytes() : 4;
  const int64_t length = round_up(kSampleBytes, unit);

  std::vector<std::vector<std::byte>> expected;
  std::vector<std::vector<std::byte>> found;
  std::vector<runtime::Download> downloads;
  found.reserve(kSamples);
  for (int64_t sample = 0; sample < std::min(kSamples, ceil_div(size, length)); ++sample) {
    const double share = std::fmod(static_cast<double>(sample) * kGoldenRatio, 1);
    const auto spread = round_down(static_cast<int64_t>(share * static_cast<double>(size)), unit);
    const int64_t from = size <= kSamples * length ? sample * length : spread;
    const int64_t chapters = from / (chapter - book) + 1;
    read(from, expected.emplace_back(std::min({length, size - from, chapters * (chapter - book) - from})));
    downloads.push_back({&memory, from + chapters * book, found.emplace_back(expected.back().size())});
  }
  runtime::open_device(weight.device).download(downloads);
  return found == expected;
}

}  // namespace torchwick::weights
