#include "torch/device/storage.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "engine/engine.h"
#include "runtime/devices.h"
#include "torch/capture/trace.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

// Outside any address space, so that a stray dereference faults and harms nothing.
std::atomic<uint64_t> next_address = uint64_t{1} << 60;

// Pickling wraps a storage's bare address in a new tensor, so the address alone must lead to the memory.
struct AddressBook {
  std::mutex mutex;
  std::unordered_map<const void*, Allocation*> allocations;
};

AddressBook& address_book() {
  static auto* book = new AddressBook;
  return *book;
}

void delete_allocation(void* context) {
  const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  if (!allocation || runtime::Runtime::is_forked()) return;
  const std::lock_guard lock(address_book().mutex);
  address_book().allocations.erase(allocation->address);
}

c10::DataPtr give_address(Allocation memory, c10::Device device) {
  auto allocation = std::make_unique<Allocation>(std::move(memory));
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* address = reinterpret_cast<void*>(next_address.fetch_add(round_up(allocation->bytes + 1, kBindingAlignment)));
  allocation->address = address;
  if (Trace* trace = Trace::active()) trace->stand_in_for(*allocation, device);
  const std::lock_guard lock(address_book().mutex);
  address_book().allocations.emplace(address, allocation.get());
  return {address, allocation.release(), &delete_allocation, device};
}

c10::DataPtr allocate_on(c10::DeviceIndex index, int64_t bytes) {
  const c10::Device device(kWebGpu, index < 0 ? current_device() : index);
  return with_torch_errors([&]() -> c10::DataPtr {
    runtime::Runtime& runtime = engine::Engine::of_device(device.index()).runtime();
    if (bytes == 0) return {nullptr, nullptr, &delete_allocation, device};
    return give_address({bytes, Trace::active() != nullptr ? runtime::Block() : runtime.allocate(bytes)}, device);
  });
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(-1, static_cast<int64_t>(bytes)); }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "webgpu memory cannot be copied through pointers");
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& /*memory*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (runtime::Runtime* runtime : runtime::open_devices()) runtime->release_idle_memory();
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    if (runtime::Runtime* runtime = runtime::device_if_open(index)) runtime->reset_memory_peaks();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const auto [free, total] = runtime::memory_size(index);
    return {free, total};
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    if (runtime::Runtime* runtime = runtime::device_if_open(index)) {
      const runtime::MemoryUse use = runtime->memory_use();
      stats.allocated_bytes[0].current = use.allocated;
      stats.allocated_bytes[0].peak = use.peak_allocated;
      stats.reserved_bytes[0].current = use.reserved;
      stats.reserved_bytes[0].peak = use.peak_reserved;
    }
    return stats;
  }
};

at::Tensor as_bytes(const c10::Storage& storage, int64_t bytes) {
  return tensor_over(storage, at::kByte, {bytes}, {1}, 0);
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

Allocation* allocation_of(const c10::Storage& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  if (data.get() == nullptr) return nullptr;
  if (data.get_deleter() == &delete_allocation) return static_cast<Allocation*>(data.get_context());
  const std::lock_guard lock(address_book().mutex);
  const auto found = address_book().allocations.find(data.get());
  TORCH_CHECK(found != address_book().allocations.end(), "this tensor's memory was not allocated by the webgpu device");
  return found->second;
}

void check_has_memory(const Allocation& allocation) {
  TORCH_CHECK(allocation.block, "this tensor was made while a function was being recorded, and has no contents");
}

runtime::Memory& memory_of(const at::Tensor& tensor) {
  if (Trace::active() != nullptr) throw NotRecordable("an op needs the contents of a tensor");
  const Allocation* allocation = allocation_of(tensor.storage());
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(allocation != nullptr && std::cmp_less_equal(needed, allocation->bytes),
              "the tensor reaches past the end of its storage");
  check_has_memory(*allocation);
  TORCH_CHECK(allocation->format == nullptr, kReadOnly);
  return *allocation->block;
}

c10::Storage new_storage(int64_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), allocate_on(device.index(), bytes),
          device_allocator(), true};
}

c10::Storage storage_over(Allocation allocation, c10::Device device) {
  const auto bytes = static_cast<size_t>(allocation.bytes);
  return {c10::Storage::use_byte_size_t(), bytes, give_address(std::move(allocation), device), device_allocator(),
          true};
}

at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                       int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  if (strides.size() == sizes.size()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return tensor;
}

at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype, c10::Device device) {
  at::detail::check_size_nonnegative(sizes);
  const size_t item = c10::elementSize(dtype);
  const size_t bytes = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, item)
                                       : at::detail::computeStorageNbytes(sizes, strides, item);
  return tensor_over(new_storage(static_cast<int64_t>(bytes), device), dtype, sizes, strides, 0);
}

at::Tensor bytes_in_host_memory(int64_t bytes) {
  TORCH_CHECK(bytes > 0, "expected a positive number of bytes, not ", bytes);
  const c10::Device device(kWebGpu, current_device());
  runtime::Block block = with_torch_errors(
      [&] { return engine::Engine::of_device(device.index()).runtime().allocate_in_host_memory(bytes); });
  return as_bytes(storage_over({bytes, std::move(block)}, device), bytes);
}

bool is_in_host_memory(const at::Tensor& tensor) {
  const Allocation* allocation = on_webgpu(tensor) ? allocation_of(tensor.storage()) : nullptr;
  return allocation != nullptr && allocation->block && allocation->block->is_in_host_memory;
}

void resize_storage(const c10::Storage& storage, int64_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::Storage resized = new_storage(bytes, storage.device());
  const int64_t kept = std::min(bytes, static_cast<int64_t>(storage.nbytes()));
  if (kept > 0) as_bytes(resized, kept).copy_(as_bytes(storage, kept));
  storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(bytes);
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

}  // namespace torchwick::backend
