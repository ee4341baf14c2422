#include "torch/device/transfer.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/parallel.h"
#include "runtime/devices.h"
#include "torch/device/quantized.h"
#include "torch/device/storage.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

// transformers loads on four threads, which would each hold a whole converted tensor.
constexpr int64_t kLargestConversion = 4 * kMiB;

int64_t first_byte(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); }

bool same_representation(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg() && (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

at::Tensor with_flags_of(at::Tensor tensor, const at::Tensor& model) {
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

at::Tensor host_twin(const at::Tensor& dense) {
  return with_flags_of(at::detail::empty_strided_cpu(dense.sizes(), dense.strides(), dense.scalar_type()), dense);
}

at::Tensor dense_twin(const at::Tensor& tensor) {
  return with_flags_of(new_tensor(tensor.sizes(), {}, tensor.scalar_type(), tensor.device()), tensor);
}

// Writes are made of whole words.
bool takes_direct_write(const at::Tensor& tensor) {
  const bool ends_storage = first_byte(tensor) + tensor.nbytes() == tensor.storage().nbytes();
  return tensor.is_non_overlapping_and_dense() && first_byte(tensor) % 4 == 0 &&
         (tensor.nbytes() % 4 == 0 || ends_storage);
}

// Every piece goes through `room`: glibc does not reuse aligned blocks of this size well.
void convert_in_pieces(const at::Tensor& to, const at::Tensor& from, const at::Tensor& room) {
  if (to.numel() <= room.numel()) return upload(to, room.as_strided(to.sizes(), to.strides()).copy_(from));
  // Halves of the dimension that is outermost in memory are dense too.
  const auto step = [&](int64_t dim) { return to.size(dim) > 1 ? to.stride(dim) : 0; };
  int64_t outer = 0;
  for (int64_t dim = 1; dim < to.dim(); ++dim) outer = step(dim) > step(outer) ? dim : outer;
  const int64_t size = to.size(outer);
  const int64_t half = std::max<int64_t>(round_down(size / 2, 4), 1);
  for (const auto& [start, length] : {std::pair<int64_t, int64_t>(0, half), {half, size - half}}) {
    convert_in_pieces(to.narrow(outer, start, length), from.narrow(outer, start, length), room);
  }
}

}  // namespace

void upload(const at::Tensor& to, const at::Tensor& from) {
  if (to.numel() == 0) return;
  if (!takes_direct_write(to)) {
    const at::Tensor dense = dense_twin(to);
    upload(dense, from);
    to.copy_(dense);
    return;
  }
  runtime::Memory& memory = memory_of(to);
  if (!same_representation(to, from) && std::cmp_greater(to.nbytes(), kLargestConversion)) {
    const at::Tensor room = at::detail::empty_cpu({kLargestConversion / to.element_size()}, to.scalar_type());
    return convert_in_pieces(to, from.expand(to.sizes()), with_flags_of(room, to));
  }
  const at::Tensor host = same_representation(to, from) ? from : host_twin(to).copy_(from);
  runtime::open_device(to.device().index())
      .upload(memory, first_byte(to), {static_cast<const std::byte*>(host.const_data_ptr()), host.nbytes()});
}

void download(const at::Tensor& to, const at::Tensor& from) {
  const bool direct = from.is_non_overlapping_and_dense() && format_of(from) == nullptr;
  const at::Tensor dense = direct ? from : dense_twin(from).copy_(from);
  const at::Tensor host = same_representation(to, dense) ? to : host_twin(dense);
  const runtime::Download request{
      &memory_of(dense), first_byte(dense), {static_cast<std::byte*>(host.mutable_data_ptr()), host.nbytes()}};
  with_torch_errors([&] { runtime::open_device(from.device().index()).download({&request, 1}); });
  if (!host.is_same(to)) to.copy_(host);
}

std::vector<at::Tensor> download_all(const std::vector<at::Tensor>& tensors) {
  std::unordered_map<const c10::StorageImpl*, c10::Storage> copies;
  std::vector<runtime::Download> requests;
  std::vector<at::Tensor> results;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(on_webgpu(tensor) && tensor.device() == tensors[0].device(), "expected tensors on one webgpu device");
    const size_t bytes = tensor.storage().nbytes();
    const auto [copy, added] = copies.try_emplace(tensor.storage().unsafeGetStorageImpl());
    if (added) {
      copy->second = at::detail::empty_cpu({static_cast<int64_t>(bytes)}, at::kByte).storage();
      if (bytes > 0)
        requests.push_back({&memory_of(tensor), 0, {static_cast<std::byte*>(copy->second.mutable_data()), bytes}});
    }
    const at::Tensor result = at::detail::empty_cpu({0}, tensor.scalar_type());
    results.push_back(
        with_flags_of(result.set_(copy->second, tensor.storage_offset(), tensor.sizes(), tensor.strides()), tensor));
  }
  if (!requests.empty())
    with_torch_errors([&] { runtime::open_device(tensors[0].device().index()).download(requests); });
  return results;
}

std::vector<uint64_t> content_hashes(const std::vector<at::Tensor>& tensors) {
  constexpr size_t kPiece = kMiB;

  std::vector<std::string_view> pieces;
  std::vector<size_t> ends;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.is_cpu(), "expected tensors on the CPU");
    const std::string_view bytes(static_cast<const char*>(tensor.const_data_ptr()),
                                 at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()));
    for (size_t start = 0; start < bytes.size(); start += kPiece) pieces.push_back(bytes.substr(start, kPiece));
    ends.push_back(pieces.size());
  }
  constexpr std::hash<std::string_view> kHash;
  std::vector<size_t> of_pieces(pieces.size());
  in_parallel(pieces.size(), [&](size_t i) { of_pieces[i] = kHash(pieces[i]); });

  std::vector<uint64_t> hashes;
  hashes.reserve(tensors.size());
  for (size_t start = 0; const size_t end : ends) {
    hashes.push_back(kHash({reinterpret_cast<const char*>(of_pieces.data() + start), (end - start) * sizeof(size_t)}));
    start = end;
  }
  return hashes;
}

}  // namespace torchwick::backend
