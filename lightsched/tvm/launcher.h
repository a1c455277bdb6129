// What the generated launchers share. It needs no CUDA header or library: the driver is opened at the first launch.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <atomic>
#include <initializer_list>

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

using Address = uint64_t;
constexpr int kMaxGpus = 32;  // as in TVM
constexpr int64_t kInt32Max = 2147483647;

// A size's operations. Dividing by zero gives zero, since a launch that does not run may have any sizes.
inline int64_t truncdiv(int64_t a, int64_t b) { return b ? a / b : 0; }
inline int64_t truncmod(int64_t a, int64_t b) { return b ? a % b : 0; }
inline int64_t floordiv(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
inline int64_t floormod(int64_t a, int64_t b) { return b ? a - b * floordiv(a, b) : 0; }
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }

struct Failure {
  char text[256];
};

template <class... Values>
[[noreturn]] void fail(const char* format, Values... values) {
  Failure failure;
  snprintf(failure.text, sizeof failure.text, format, values...);
  throw failure;
}

void* driver_symbol(const char* name) {
#ifdef _WIN32
  static HMODULE library = LoadLibraryA("nvcuda.dll");
  void* symbol = library ? (void*)GetProcAddress(library, name) : nullptr;
#else
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
#endif
  if (!symbol) fail(library ? "the CUDA driver has no %s" : "%s needs a CUDA driver, and none loads", name);
  return symbol;
}

// A function of the driver's, which is looked up when first called. Each returns a CUresult.
template <class... Parameters>
struct DriverFunction {
  const char* name;
  std::atomic<void*> symbol{nullptr};

  int status(Parameters... arguments) {
    if (!symbol) symbol = driver_symbol(name);
    return ((int (*)(Parameters...))symbol.load())(arguments...);
  }

  void operator()(Parameters... arguments) {
    if (int code = status(arguments...)) {
      const char* error = nullptr;
      ((int (*)(int, const char**))driver_symbol("cuGetErrorName"))(code, &error);
      fail("%s failed with %s%s", name, error ? error : "an unknown error",
           code == 209 ? "; the library was compiled for another GPU's architecture" : "");
    }
  }
};

struct alignas(128) TensorMap {
  uint64_t words[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  void* attributes;
  unsigned attribute_count;
};

DriverFunction<int*> driver_version{"cuDriverGetVersion"};
DriverFunction<void**, const void*> load_module{"cuModuleLoadData"};
DriverFunction<void*> unload_module{"cuModuleUnload"};
DriverFunction<void**, void*, const char*> get_function{"cuModuleGetFunction"};
DriverFunction<void*, int, int> set_attribute{"cuFuncSetAttribute"};
DriverFunction<const LaunchConfig*, void*, const void**, void**> launch_kernel{"cuLaunchKernelEx"};
DriverFunction<void*, int*> is_capturing{"cuStreamIsCapturing"};
DriverFunction<Address*, size_t, void*> allocate_on_stream{"cuMemAllocAsync"};
DriverFunction<Address, void*> free_on_stream{"cuMemFreeAsync"};
DriverFunction<Address, Address, size_t, void*> copy_on_stream{"cuMemcpyDtoDAsync_v2"};
DriverFunction<TensorMap*, int, unsigned, Address, const int64_t*, const int64_t*, const unsigned*, const unsigned*,
               int, int, int, int>
    encode_tiled{"cuTensorMapEncodeTiled"};
DriverFunction<TensorMap*, int, unsigned, Address, const int64_t*, const int64_t*, const int*, const int*, unsigned,
               unsigned, const unsigned*, int, int, int, int>
    encode_im2col{"cuTensorMapEncodeIm2col"};

// Dimensions run innermost first. `dtype` and `swizzle` are the driver's codes.
struct MapGeometry {
  int dtype, swizzle;
  unsigned rank;
  int64_t sizes[5], strides[4];
  unsigned box[5];
  int64_t span;  // bytes from the first element to the end of the last
  bool im2col;
  int lower[3], upper[3];
  unsigned steps[3];
};

// An empty tensor has no map, and a kernel has nothing to load from it.
inline TensorMap tensor_map(Address address, const MapGeometry& map) {
  constexpr int kNoInterleave = 0, kPromote128Bytes = 2, kFillWithZeros = 0;
  TensorMap encoded{};
  unsigned steps[5] = {1, 1, 1, 1, 1};
  for (unsigned i = 0; i < map.rank; ++i) {
    if (map.sizes[i] == 0) return encoded;
    if (map.im2col && i + 2 < map.rank) {
      if (map.sizes[i + 1] + map.upper[i] <= map.lower[i]) return encoded;
      steps[i + 1] = map.steps[i];
    }
  }
  if (map.im2col) {
    encode_im2col(&encoded, map.dtype, map.rank, address, map.sizes, map.strides, map.lower, map.upper, map.box[0],
                  map.box[1], steps, kNoInterleave, map.swizzle, kPromote128Bytes, kFillWithZeros);
  } else {
    encode_tiled(&encoded, map.dtype, map.rank, address, map.sizes, map.strides, map.box, steps, kNoInterleave,
                 map.swizzle, kPromote128Bytes, kFillWithZeros);
  }
  // Drivers up to CUDA 13.1 set a bit that they should not for small tensors.
  constexpr uint64_t kBit = 1 << 21;
  if (map.span < 128 * 1024 && encoded.words[1] & kBit) {
    int version = 0;
    driver_version(&version);
    if (version <= 13010) encoded.words[1] &= ~kBit;
  }
  return encoded;
}

// A cubin, which is loaded on each GPU at its first launch there.
struct Kernel {
  const char* name;
  int most_shared_bytes;
  const char* cubin;  // in base64, which compilers read far faster than escapes
  std::atomic<void*> modules[kMaxGpus] = {}, functions[kMaxGpus] = {};

  ~Kernel() {
    for (auto& module : modules) {
      if (module) unload_module.status(module);  // which fails harmlessly if the driver has shut down
    }
  }

  // TVM has made the GPU's context current. Threads may race here, and then all take the first one's module.
  void* on(int gpu) {
    if (void* function = functions[gpu]) return function;
    void *module = load(), *first = nullptr, *function = nullptr;
    if (!modules[gpu].compare_exchange_strong(first, module)) unload_module(module);
    get_function(&function, modules[gpu], name);
    constexpr int kMaxDynamicSharedBytes = 8;
    if (most_shared_bytes) set_attribute(function, kMaxDynamicSharedBytes, most_shared_bytes);
    return functions[gpu] = function;
  }

  void* load() const {
    struct Image {
      unsigned char* bytes;
      ~Image() { free(bytes); }
    } image{(unsigned char*)malloc(strlen(cubin))};
    if (!image.bytes) fail("no memory is left to load %s", name);
    unsigned char* next = image.bytes;
    unsigned bits = 0, count = 0;
    for (const char* at = cubin; *at && *at != '='; ++at) {
      char c = *at;
      bits = bits << 6 | (c >= 'a' ? c - 'a' + 26 : c >= 'A' ? c - 'A' : c >= '0' ? c - '0' + 52 : c == '+' ? 62 : 63);
      if ((count += 6) >= 8) *next++ = (unsigned char)(bits >> (count -= 8));
    }
    void* module = nullptr;
    load_module(&module, image.bytes);
    return module;
  }
};

// One call of a function: its arguments as TVM passes them, and the stream of its GPU.
struct Call {
  const TVMFFIAny* arguments;
  int gpu;
  void* stream;

  explicit Call(const TVMFFIAny* given) : arguments(given), gpu(tensor(0).device.device_id) {
    if (gpu < 0 || gpu >= kMaxGpus) fail("there is no GPU %d", gpu);
    stream = TVMFFIEnvGetStream(kDLCUDA, gpu);
  }

  const DLTensor& tensor(int position) const { return *(const DLTensor*)arguments[position].v_ptr; }
  int64_t integer(int position) const { return arguments[position].v_int64; }
  double real(int position) const { return arguments[position].v_float64; }

  Address address(int position) const { return (Address)tensor(position).data + tensor(position).byte_offset; }

  int64_t bytes(int position) const {
    const DLTensor& given = tensor(position);
    int64_t bits = given.dtype.bits * given.dtype.lanes;
    for (int i = 0; i < given.ndim; ++i) bits *= given.shape[i];
    return (bits + 7) / 8;
  }

  bool overlaps(int position, std::initializer_list<int> others) const {
    int64_t start = address(position), end = start + bytes(position);
    for (int other : others) {
      if (max(start, address(other)) < min(end, address(other) + bytes(other))) return true;
    }
    return false;
  }

  int64_t dim(int position, const char* name) const {
    long long value = integer(position);
    if (value < 0 || value > kInt32Max) fail("the size %s must be from 0 to 2^31 - 1, not %lld", name, value);
    return value;
  }

  bool capturing() const {
    int status = 0;
    if (stream) is_capturing(stream, &status);  // the default stream cannot be captured
    return status;
  }

  void copy(Address to, Address from, int64_t bytes) const {
    if (bytes) copy_on_stream(to, from, bytes, stream);
  }

  template <class... Arguments>
  void launch(Kernel& kernel, int64_t blocks, unsigned threads, unsigned shared_bytes, const Arguments&... values) {
    if (blocks < 0 || blocks > kInt32Max) fail("%s cannot have %lld blocks", kernel.name, (long long)blocks);
    const void* pointers[] = {&values..., nullptr};
    LaunchConfig config{{(unsigned)blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream, nullptr, 0};
    launch_kernel(&config, kernel.on(gpu), pointers, nullptr);
  }
};

enum Use { kRead, kWritten, kUpdated, kScratch };

// An argument's memory as kernels need it, aligned to 16 bytes. A view that is not, or that the caller
// would `replace`, has a copy for the call. That is allocated in the stream's order, so a CUDA graph that captures
// the call owns it.
struct Tensor {
  const Call& call;
  Use use;
  Address given, address;
  int64_t bytes;

  Tensor(const Call& call, int position, Use use, bool replace = false) : call(call), use(use) {
    bytes = call.bytes(position);
    address = given = call.address(position);
    if (bytes && (given % 16 || replace)) allocate_on_stream(&address, bytes, call.stream);
    if (address != given && (use == kRead || use == kUpdated)) call.copy(address, given, bytes);
  }
  Tensor(const Tensor&) = delete;

  void write_back() const {
    if (address != given) call.copy(given, address, bytes);
  }

  ~Tensor() {
    try {
      if (address != given) free_on_stream.status(address, call.stream);
    } catch (const Failure&) {
    }
  }
};

template <class Integer>
Integer narrowed(int64_t size) {
  if ((int64_t)(Integer)size != size) fail("the size %lld is too large for a kernel", (long long)size);
  return (Integer)size;
}

// Gives a failure to TVM as its own kind of error.
inline int run(const char* function, void (*launches)(Call&), const TVMFFIAny* arguments, TVMFFIAny* result) {
  *result = {};
  result->type_index = kTVMFFIInt;
  try {
    Call call(arguments);
    launches(call);
    return 0;
  } catch (const Failure& failure) {
    char message[512];
    snprintf(message, sizeof message, "%s: %s", function, failure.text);
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
    return -1;
  }
}

}  // namespace
