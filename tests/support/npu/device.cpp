// An `npu` device over host memory, as a PrivateUse1 backend of the real torch.
// Every ordinary operator that strictness.py allows runs torch's CPU kernel on the same bytes.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>
#include <sstream>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// Python reads and writes these through ctypes.
extern "C" {
int64_t device_count = 1, total_bytes = 0;
int64_t launches_queued = 0, launches_run = 0;
// Each returns an error, or null.
const char* (*run_queue)() = nullptr;
const char* (*inspect)(const char* call) = nullptr;
}

namespace {

constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr int NAN_BYTE = 0xFF;  // NaN in every float type, and -1 in every integer
thread_local DeviceIndex current = 0;

std::mutex mutex;
std::unordered_map<void*, size_t> sizes;
int64_t allocated = 0, peak = 0;
std::set<const void*> awaited;  // what queued launches point at
std::vector<void*> freed_early;
std::set<const void*> pinned_memory;

void report(const std::string& name, const std::string& scalars = "",
            const std::string& operands = "") {
  auto call = "[\"" + name + "\",{" + scalars + "},[" + operands + "]]";
  const char* error = inspect(call.c_str());
  TORCH_CHECK(!error, error);
}

void append(std::string& list, const std::string& item) {
  list += (list.empty() ? "" : ",") + item;
}

void wait_for_queue() {
  if (launches_run == launches_queued) return;
  const char* error = run_queue();
  std::lock_guard lock(mutex);
  awaited.clear();
  for (void* data : freed_early) std::free(data);
  freed_early.clear();
  TORCH_CHECK(!error, "a queued launch failed: ", error);
}

void release(void* data) {
  std::lock_guard lock(mutex);
  size_t size = sizes.extract(data).mapped();
  allocated -= size;
  if (!awaited.count(data)) return std::free(data);
  std::memset(data, NAN_BYTE, size);  // as if another tensor had been given it
  freed_early.push_back(data);
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + int64_t(size) <= total_bytes,
                     "NPU out of memory: tried to allocate ", size, " bytes");
    void* data = std::aligned_alloc(64, (size / 64 + 1) * 64);
    std::memset(data, NAN_BYTE, size);
    sizes[data] = size;
    peak = std::max(peak, allocated += size);
    return {data, data, release, Device(NPU, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]})
      bytes->current = allocated, bytes->peak = peak;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    return {total_bytes - allocated, total_bytes};
  }
  void resetPeakStats(DeviceIndex) override { peak = allocated; }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
} allocator;

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = std::aligned_alloc(64, (size / 64 + 1) * 64);
    std::lock_guard lock(mutex);
    pinned_memory.insert(data);
    auto unpin = [](void* data) {
      std::lock_guard lock(mutex);
      pinned_memory.erase(data);
      std::free(data);
    };
    return {data, data, unpin, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
} pinned;

// All streams are one queue. An event is the number of launches queued before it, plus 1.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return NPU; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {NPU, current}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "there is no ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Stream getStream(Device d) const override {
    return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice());
  }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(launches_queued + 1);
  }
  bool queryEvent(void* event) const override {
    return reinterpret_cast<int64_t>(event) <= launches_run + 1;
  }
  void synchronizeEvent(void* event) const override {
    report("wait");
    if (!queryEvent(event)) wait_for_queue();
  }
  void block(void*, const Stream&) const override {}
  bool queryStream(const Stream&) const override { return launches_run == launches_queued; }
  void synchronizeStream(const Stream&) const override { synchronizeDevice(0); }
  void synchronizeDevice(DeviceIndex) const override { report("wait"), wait_for_queue(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(mutex);
    return pinned_memory.count(data);
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

bool on_npu(const Tensor& t) { return t.defined() && t.device().type() == NPU; }

// As strictness.py's `Operand`.
std::string describe(const std::string& argument, const Tensor& t, bool written) {
  if (!t.defined()) return "[\"" + argument + "\",\"none\",[],1,\"npu\",0,0,[]]";
  const char* place = on_npu(t) ? "npu" : Hooks().isPinnedPtr(t.storage().data()) ? "pinned" : "host";
  std::ostringstream text;
  text << "[\"" << argument << "\",\"" << t.scalar_type() << "\"," << t.sizes() << ","
       << t.is_contiguous() << ",\"" << place << "\"," << written << ","
       << reinterpret_cast<uintptr_t>(t.const_data_ptr()) << "," << t.strides() << "]";
  return text.str();
}

// A CPU tensor over the same bytes. Resizing it moves it, and `settle` follows.
Tensor on_host(const Tensor& t) {
  if (!on_npu(t)) return t;
  void* data = t.storage().mutable_data();
  if (std::unique_lock lock(mutex); awaited.count(data)) lock.unlock(), wait_for_queue();
  c10::Storage storage(c10::Storage::use_byte_size_t(), t.storage().nbytes(),
                       c10::DataPtr(data, c10::kCPU), c10::GetCPUAllocator(), true);
  Tensor host = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return host;
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK(type != at::kDouble, "the NPU has no float64");
  c10::DeviceGuard guard(device.value_or(Device(NPU)));
  return at::detail::empty_strided_generic(
      size, stride, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), type);
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
             std::optional<at::Layout> layout, std::optional<Device> device,
             std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  auto like = at::detail::empty_meta(size, at::kByte, format);
  return empty_strided(size, like.strides(), dtype, layout, device, pin);
}

const Tensor& resize_(const Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (self.numel() + self.storage_offset()) * self.itemsize();
  if (const auto& storage = self.storage(); needed > storage.nbytes()) {
    c10::DeviceGuard guard(self.device());
    auto larger = allocator.allocate(needed);
    std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return self;
}

Tensor& set_(Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef size,
             at::IntArrayRef stride) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  auto dense = at::detail::empty_meta(size, at::kByte);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(
      size, stride.empty() ? dense.strides() : stride, offset);
  return self;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  report("copy", "\"non_blocking\":" + std::to_string(non_blocking),
         describe("", to, true) + "," + describe("", from, false));
  on_host(to).copy_(on_host(from));
  return to;
}

// For a result that was computed on the host, which a card would not have to copy.
Tensor to_device(const Tensor& host, Device device) {
  Tensor result = empty(host.sizes(), host.scalar_type(), {}, device, {}, {});
  on_host(result).copy_(host);
  return result;
}

Tensor convolution(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                   at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                   bool transposed, at::IntArrayRef output_padding, int64_t groups) {
  report("convolution", "", describe("self", x, false));
  Tensor result = at::convolution(on_host(x), on_host(weight), on_host(bias.value_or(Tensor())), stride,
                         padding, dilation, transposed, output_padding, groups);
  return to_device(result, x.device());
}

void settle(const Tensor& device, const Tensor& host) {
  if (host.storage().data() == device.storage().data() && host.sizes() == device.sizes()) return;
  Tensor result = host.clone();
  on_host(resize_(device, host.sizes(), std::nullopt)).copy_(result);
}

// The vendor does not say whether these show NaN, and skips its 16-bit tests of that.
const std::set<std::string> MAY_DROP_NAN = {"aten::amax", "aten::amin", "aten::aminmax",
                                            "aten::max", "aten::min"};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  std::string scalars, operands;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> written;

  size_t first = stack->size() - schema.arguments().size();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    auto& value = (*stack)[first + i];
    const auto& argument = schema.arguments()[i].name();
    const auto* alias = schema.arguments()[i].alias_info();
    auto lower = [&](const Tensor& t) {
      if (t.defined() || (indexes && i == 1))
        append(operands, describe(argument, t, alias && alias->isWrite()));
      if (!t.defined()) return t;
      if (!on_npu(t)) {
        TORCH_CHECK(t.dim() == 0 || (indexes && i == 1), name,
                    " expected all tensors on the same device, but found npu and cpu");
        return t;
      }
      TORCH_CHECK(device.value_or(t.device()) == t.device(), name,
                  " expected all tensors on the same device, but found two NPUs");
      device = t.device();
      Tensor host = on_host(t);
      if (alias && alias->isWrite()) written.emplace_back(t, host);
      else if (MAY_DROP_NAN.count(name) && at::isReducedFloatingType(t.scalar_type()))
        return host.nan_to_num(0, INFINITY, -INFINITY);
      return host;
    };
    if (value.isTensor()) {
      value = lower(value.toTensor());
    } else if (value.isInt() || value.isBool()) {
      auto number = value.isInt() ? value.toInt() : value.toBool();
      append(scalars, "\"" + argument + "\":" + std::to_string(number));
    } else if (value.isDevice()) {
      device = value.toDevice();
      value = Device(c10::kCPU);
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t j = 0; j < list.size(); ++j)
        if (list.get(j).isTensor()) list.set(j, lower(list.get(j).toTensor()));
        else if (list.get(j).isNone()) lower(Tensor());
      value = list;
    }
  }
  report(name.substr(name.find("::") + 2), scalars, operands);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [tensor, host] : written) settle(tensor, host);
  auto lift = [&](const Tensor& t) {
    for (auto& [tensor, host] : written)
      if (t.is_same(host)) return tensor;
    return t.defined() ? to_device(t, *device) : t;
  };
  for (size_t i = first; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    if (value.isTensor()) {
      value = lift(value.toTensor());
    } else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) list.push_back(lift(t));
      value = list;
    }
  }
}

void record_stream(Tensor&, Stream) {}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  c10::SetAllocator(NPU, &allocator);
  at::setHostAllocator(NPU, &pinned);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_);
  m.impl("_copy_from", copy_from);
  m.impl("convolution_overrideable", convolution);
  // torch would otherwise take these apart, and torch-npu has its own.
  for (auto name : {"isfinite", "native_layer_norm", "repeat_interleave.self_Tensor",
                    "scaled_dot_product_attention"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  m.impl("record_stream", record_stream);
  m.impl("set_.source_Storage_storage_offset", set_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace

extern "C" void await_memory(const void* data) {
  std::lock_guard lock(mutex);
  awaited.insert(data);
}

extern "C" void drain_queue() { wait_for_queue(); }
