// Runs a model that Executable.save wrote, with the CUDA driver API and NVRTC, and without Python.
//
//   nvcc -std=c++17 -cudart none run_saved_model.cpp -lcuda -lnvrtc -o run_saved_model
//   ./run_saved_model FOLDER batch=1 x=picture.bin logits=result.bin
//
// Each NAME=VALUE gives a symbolic size or a scalar its number, or an input or an output its file of raw elements.
// To stay short, this takes the folder's first function, gives each buffer memory of its own, and checks no checksum.
#include <cuda.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using std::string, std::vector;
using Sizes = std::map<string, int64_t>;

void require(bool condition, const string& message) {
  if (!condition) throw std::runtime_error(message);
}
#define CHECK(call) \
  if (const int status = call) throw std::runtime_error(#call " returned " + std::to_string(status))

string read_file(const string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot read " + path);
  return (std::ostringstream() << file.rdbuf()).str();
}

// As much of JSON as these files use. A real program would take a library.
struct Json {
  string text;  // of a string, a number or null
  bool is_string = false;
  vector<Json> items;
  vector<string> keys;  // of an object, one for each item

  explicit Json(std::istream& in) {
    const char first = (in >> std::ws).get();
    if (first == '[' || first == '{') {
      while (in && !std::strchr("]}", (in >> std::ws).peek())) {
        if (first == '{') keys.push_back(Json(in).text), (in >> std::ws).ignore();
        items.emplace_back(in);
        if ((in >> std::ws).peek() == ',') in.ignore();
      }
      in.ignore();
    } else if ((is_string = first == '"')) {
      for (char c; in.get(c) && c != '"';) text += c == '\\' ? char(in.get()) : c;
    } else {
      for (text = first; in && !std::strchr(",]} \r\n", in.peek());) text += char(in.get());
    }
    require(bool(in), "the JSON is cut short");
  }
  const Json* find(const string& key) const {
    const auto found = std::find(keys.begin(), keys.end(), key);
    return found == keys.end() ? nullptr : &items[found - keys.begin()];
  }
  const Json& operator[](const string& key) const {
    require(find(key), "the JSON has no " + key);
    return *find(key);
  }
  vector<Json> optional(const string& key) const { return find(key) ? find(key)->items : vector<Json>(); }
};

Json parse(const string& text) {
  std::istringstream in(text);
  return Json(in);
}

// An integer, the name of a symbolic size, or [operation, operand, ...].
int64_t evaluate(const Json& size, const Sizes& dims = {}) {
  if (size.items.empty()) return size.is_string ? dims.at(size.text) : std::stoll(size.text);
  const auto operand = [&](size_t i) { return i < size.items.size() ? evaluate(size.items[i], dims) : 0; };
  const int64_t a = operand(1), b = operand(2), quotient = b ? a / b : 0, rest = b ? a % b : 0;
  const bool rounded_up = rest && (rest < 0) != (b < 0);
  const Sizes results = {
      {"neg", -a}, {"abs", std::abs(a)}, {"not", !a}, {"add", a + b}, {"sub", a - b}, {"mul", uint64_t(a) * b},
      {"min", std::min(a, b)}, {"max", std::max(a, b)}, {"lt", a < b}, {"le", a <= b}, {"eq", a == b}, {"ne", a != b},
      {"and", a & b}, {"or", a | b}, {"xor", a ^ b}, {"if", a ? b : operand(3)}, {"truncdiv", quotient},
      {"truncmod", rest}, {"floordiv", quotient - rounded_up}, {"floormod", rest + rounded_up * b}};
  return results.at(size.items[0].text);
}

template <class T>
vector<T> evaluate_all(const Json& sizes, const Sizes& dims = {}) {
  vector<T> values;
  for (const Json& size : sizes.items) values.push_back(evaluate(size, dims));
  return values;
}

int element_bytes(const string& dtype) {
  return dtype == "bool" ? 1 : std::stoi(dtype.substr(dtype.find_first_of("1368"))) / 8;
}

CUfunction compile(const string& path, const string& symbol, const string& arch) {
  nvrtcProgram program;
  CHECK(nvrtcCreateProgram(&program, read_file(path).c_str(), path.c_str(), 0, nullptr, nullptr));
  const string arch_option = "-arch=" + arch;
  const char* options[] = {arch_option.c_str(), "--std=c++17", "-default-device"};
  require(!nvrtcCompileProgram(program, 3, options), "NVRTC cannot compile " + path + " for " + arch);
  size_t bytes;
  CHECK(nvrtcGetCUBINSize(program, &bytes));
  vector<char> cubin(bytes);
  CHECK(nvrtcGetCUBIN(program, cubin.data()));
  CHECK(nvrtcDestroyProgram(&program));
  CUmodule module;
  CUfunction function;
  CHECK(cuModuleLoadData(&module, cubin.data()));
  CHECK(cuModuleGetFunction(&function, module, symbol.c_str()));
  return function;
}

// Only kernels for sm_90a, sm_100a and sm_103a take these.
void encode_map(CUtensorMap* map, const Json& argument, const string& dtype, CUdeviceptr buffer, const Sizes& dims) {
  auto sizes = evaluate_all<cuuint64_t>(argument["sizes"], dims);
  auto strides = evaluate_all<cuuint64_t>(argument["strides"], dims);
  const auto box = evaluate_all<cuuint32_t>(argument["box"]);
  const cuuint32_t rank = sizes.size(), bytes = element_bytes(dtype), swizzle_bytes = evaluate(argument["swizzle"]);
  if (std::count(sizes.begin(), sizes.end(), 0)) return;
  uint64_t span = sizes[0] * bytes;
  for (size_t d = 1; d < rank; ++d) span += (sizes[d] - 1) * strides[d - 1];
  strides.push_back(0);  // so that the pointer is never null
  // TMA only moves bits, so the unsigned type of the same size will do.
  const auto type = bytes == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CUtensorMapDataType(bytes / 2);
  const auto swizzle = swizzle_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CUtensorMapSwizzle(swizzle_bytes / 32);
  const auto interleave = CU_TENSOR_MAP_INTERLEAVE_NONE;
  const auto promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const auto zeros = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  void* address = reinterpret_cast<void*>(buffer + evaluate(argument["offset"], dims));
  vector<cuuint32_t> steps(rank, 1);
  if (argument["kind"].text == "tensor_map") {
    CHECK(cuTensorMapEncodeTiled(map, type, rank, address, sizes.data(), strides.data(), box.data(), steps.data(),
                                 interleave, swizzle, promotion, zeros));
  } else {
    const auto lower = evaluate_all<int>(argument["lower"]), upper = evaluate_all<int>(argument["upper"]);
    for (size_t d = 0; d < lower.size(); ++d) {
      if (int64_t(sizes[d + 1]) + upper[d] <= lower[d]) return;
      steps[d + 1] = evaluate(argument["steps"].items[d]);
    }
    CHECK(cuTensorMapEncodeIm2col(map, type, rank, address, sizes.data(), strides.data(), lower.data(), upper.data(),
                                  box[0], box[1], steps.data(), interleave, swizzle, promotion, zeros));
  }
  int version;
  CHECK(cuDriverGetVersion(&version));
  if (version <= 13010 && span < 128 * 1024) map->opaque[1] &= ~(1ull << 21);  // these drivers set it wrongly
}

// Room for any argument. The driver reads as many bytes as the kernel takes, so `integer` serves narrower ones too.
union Argument {
  CUtensorMap map;
  int64_t integer;
  float float32;
  double float64;
};

void run(const string& folder, const std::map<string, string>& given) {
  const auto value_of = [&](const string& name) {
    require(given.count(name), "give " + name + "=...");
    return given.at(name);
  };
  const Json index = parse(read_file(folder + "/lightsched.json"));
  const Json &description = index["description"], &function = description["functions"].items.at(0);
  require(evaluate(index["version"]) == 1 && evaluate(description["version"]) <= 2, "the format is a newer one");
  Sizes dims;
  for (const Json& dim : function["dims"].items) dims[dim.text] = std::stoll(value_of(dim.text));
  for (const Json& condition : function.optional("requires")) {
    require(evaluate(condition, dims), "the model was not exported for these sizes");
  }

  CUdevice device;
  CUcontext context;
  int major, minor;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  CHECK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  const string scheduled_for = description["arch"].text;  // with the suffix "a", it runs on that architecture alone
  const string arch = scheduled_for.back() == 'a' ? scheduled_for : "sm_" + std::to_string(10 * major + minor);

  // A safetensors file is the length of a JSON header, the header, and the data.
  const string weights = index["constants"].is_string ? read_file(folder + "/" + index["constants"].text) : "";
  uint64_t header_bytes = 0;
  weights.copy(reinterpret_cast<char*>(&header_bytes), 8);
  const Json header = parse(header_bytes ? weights.substr(8, header_bytes) : "{}");

  const vector<Json>& buffers = function["buffers"].items;
  vector<CUdeviceptr> addresses(buffers.size());
  vector<size_t> lengths;
  for (size_t b = 0; b < buffers.size(); ++b) {
    const string &name = buffers[b]["name"].text, &role = buffers[b]["role"].text;
    size_t bytes = element_bytes(buffers[b]["dtype"].text);
    for (int64_t extent : evaluate_all<int64_t>(buffers[b]["shape"], dims)) bytes *= std::max<int64_t>(extent, 0);
    lengths.push_back(bytes);
    if (bytes) CHECK(cuMemAlloc(&addresses[b], bytes));
    if (bytes && (role == "input" || role == "constant")) {
      const auto offset = [&](int end) { return evaluate(header[name]["data_offsets"].items.at(end)); };
      const string data = role == "input" ? read_file(value_of(name))
                                          : weights.substr(8 + header_bytes + offset(0), offset(1) - offset(0));
      require(data.size() == bytes, name + " must have " + std::to_string(bytes) + " bytes");
      CHECK(cuMemcpyHtoD(addresses[b], data.data(), bytes));
    }
  }

  // A server would run the setup once, and then the launches for each request.
  vector<Json> launches = function.optional("setup");
  launches.insert(launches.end(), function["launches"].items.begin(), function["launches"].items.end());
  std::map<string, CUfunction> kernels;
  for (const Json& launch : launches) {
    const int64_t blocks = evaluate(launch["when"], dims) ? evaluate(launch["blocks"], dims) : 0;
    if (!blocks) continue;
    vector<Argument> values(launch["arguments"].items.size());
    vector<void*> pointers;
    for (const Json& argument : launch["arguments"].items) {
      Argument& value = values[pointers.size()];
      pointers.push_back(&value);
      if (const string& kind = argument["kind"].text; kind == "pointer") {
        value.integer = addresses.at(evaluate(argument["buffer"]));
      } else if (kind == "size") {
        value.integer = evaluate(argument["value"], dims);
      } else if (kind == "scalar") {
        const string& name = argument["parameter"].text;
        const auto& all = function["parameters"].items;
        const auto is_named = [&](const Json& each) { return each["name"].text == name; };
        const string& dtype = (*std::find_if(all.begin(), all.end(), is_named))["dtype"].text;
        if (dtype == "float32") value.float32 = std::stof(value_of(name));
        else if (dtype == "float64") value.float64 = std::stod(value_of(name));
        else if (dtype.find("float") == string::npos) value.integer = std::stoll(value_of(name));
        else require(false, "this example takes no scalar of " + dtype);
      } else {
        const int64_t b = evaluate(argument["buffer"]);
        encode_map(&value.map, argument, buffers.at(b)["dtype"].text, addresses[b], dims);
      }
    }
    const string& symbol = launch["kernel"].text;
    if (!kernels.count(symbol)) kernels[symbol] = compile(folder + "/" + index["kernels"][symbol].text, symbol, arch);
    const int threads = evaluate(launch["threads"]), shared = evaluate(launch["shared_bytes"]);
    CHECK(cuFuncSetAttribute(kernels[symbol], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared));
    CHECK(cuLaunchKernel(kernels[symbol], blocks, 1, 1, threads, 1, 1, shared, nullptr, pointers.data(), nullptr));
  }

  for (size_t b = 0; b < buffers.size(); ++b) {
    if (buffers[b]["role"].text != "output") continue;
    string data(lengths[b], 0);
    if (lengths[b]) CHECK(cuMemcpyDtoH(data.data(), addresses[b], lengths[b]));  // this waits for the launches
    const string path = value_of(buffers[b]["name"].text);
    require(bool(std::ofstream(path, std::ios::binary) << data << std::flush), "cannot write " + path);
  }
}

int main(int count, char** words) {
  try {
    require(count > 1, "usage: run_saved_model FOLDER NAME=VALUE ...");
    std::map<string, string> given;
    for (const string& word : vector<string>(words + 2, words + count)) {
      given[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
    run(words[1], given);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "run_saved_model: " << error.what() << "\n";
    return 1;
  }
}
