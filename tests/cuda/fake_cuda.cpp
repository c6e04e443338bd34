// Stands in for the CUDA driver, NVML and cuBLASLt, so that the host's side of CUDA can be tested without a GPU.
// It refuses what the driver would (a wrong context, too much shared memory, allocating or waiting in a capture),
// counts every live object as used memory, and names on stderr what is left at exit. It runs no cubin. Built with
// SIMULATOR and tests/cuda/simulator it runs PTX, and all of the host's memory is the device's.
//
// FAKE_CUDA_GPUS lists the compute capabilities, such as "90 75", and FAKE_CUDA_VERSION is such as 13000.
// FAKE_CUDA_MULTIPROCESSORS is 132 by default. FAKE_CUDA_LAUNCHES names a file that gets a line for each launch.
// FAKE_CUDA_GRAPHICS_SHARED_BYTES makes every context a CUDA-in-graphics one, with that limit.
#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "simulator/simulator.hpp"

#ifndef SIMULATOR
#define SIMULATOR false
#endif

namespace {

constexpr int OK = 0, BAD_VALUE = 1, NO_MEMORY = 2, NO_DEVICE = 100, BAD_IMAGE = 200, BAD_CONTEXT = 201,
              NO_BINARY_FOR_GPU = 209, BAD_HANDLE = 400;
constexpr int NOT_READY = 600, LAUNCH_FAILED = 719, IN_CAPTURE = 900, RELAXED = 2, BLAS_NO_MEMORY = 3;
constexpr size_t MAPPING_BYTES = 256;

struct Object {
    std::string kind;
    void* context;
    size_t size;
    // Of a module's kernel.
    unsigned shared_bytes = 48 << 10;
    bool capturing = false;
    // Of a buffer, as with virtual memory. The rest of it is only reserved.
    size_t mapped = SIZE_MAX;
    // Of a module: a hash of its image, the compute capability that it is for, and its kernel's name.
    size_t code = 0;
    int capability = 0;
    std::string name = {};
    std::shared_ptr<simulator::Kernel> kernel = nullptr;
    // What a stream has captured, or a graph holds.
    std::vector<std::function<bool()>> work = {};
};

struct Driver {
    std::recursive_mutex mutex;
    std::map<char*, Object> objects;
    std::vector<int> gpus;
    int calls_until_failure = 0, captures = 0, retains = 0;
    char primary = 0;
    bool holds_events = false;

    Driver() {
        std::istringstream list(std::getenv("FAKE_CUDA_GPUS"));
        for (int capability; list >> capability;) gpus.push_back(capability);
    }
    ~Driver() {
        if (SIMULATOR) return;
        for (const auto& [_, object] : objects) std::fprintf(stderr, "a %s is left\n", object.kind.c_str());
        if (retains != 0) std::fprintf(stderr, "the primary context is retained %d times\n", retains);
    }
} driver;

thread_local void* stack[16];
thread_local int depth, capture_mode;

void* current() { return depth ? stack[depth - 1] : nullptr; }
bool fails() { return driver.calls_until_failure > 0 && --driver.calls_until_failure == 0; }
unsigned most_shared_bytes(int capability) {
    return (capability == 80 || capability == 87 ? 163 : capability >= 90 && capability < 120 ? 227 : 99) << 10;
}

// Zero in an ordinary context.
unsigned graphics_shared_bytes() {
    const char* bytes = std::getenv("FAKE_CUDA_GRAPHICS_SHARED_BYTES");
    return bytes ? std::atoi(bytes) : 0;
}

int make(void** handle, const char* kind, size_t size = 1) {
    char* memory = static_cast<char*>(std::aligned_alloc(256, (size + 255) / 256 * 256));
    if (!memory) return NO_MEMORY;
    driver.objects[memory] = {kind, current(), size};
    return *handle = std::memset(memory, 0, size), OK;
}

Object* find(void* handle, const char* kind) {
    const auto found = driver.objects.find(static_cast<char*>(handle));
    return found != driver.objects.end() && found->second.kind == kind ? &found->second : nullptr;
}

int destroy(void* handle, const char* kind) {
    const std::lock_guard lock(driver.mutex);
    if (!find(handle, kind)) return std::fprintf(stderr, "no such %s\n", kind), BAD_HANDLE;
    return driver.objects.erase(static_cast<char*>(handle)), std::free(handle), OK;
}

// The allocation of the current context in which an address lies.
const std::pair<char* const, Object>* allocation(void* address, size_t size) {
    auto found = driver.objects.upper_bound(static_cast<char*>(address));
    if (found == driver.objects.begin() || (--found)->second.kind != "buffer") return nullptr;
    const bool within = static_cast<char*>(address) + size <= found->first + found->second.size;
    return within && found->second.context == current() ? &*found : nullptr;
}

bool is_device_memory(void* address, size_t size) { return SIMULATOR || size == 0 || allocation(address, size); }

bool is_usable(void* stream) {
    const Object* object = find(stream, "stream");
    return object ? object->context == current() : reinterpret_cast<uintptr_t>(stream) <= 2;
}

bool is_capturing(void* stream) { return find(stream, "stream") && find(stream, "stream")->capturing; }

int enqueue(void* stream, std::function<bool()> work) {
    if (is_capturing(stream)) return find(stream, "stream")->work.push_back(work), OK;
    return work() ? OK : LAUNCH_FAILED;
}

int copy(void* target, const void* source, size_t size, void* stream) {
    return enqueue(stream, [=] { return std::memcpy(target, source, size), true; });
}

struct Image {
    std::string_view bytes;
    int capability;
    bool is_ptx;

    // The capability is 0 for what is neither a cubin nor PTX.
    static Image of(const char* start) {
        if (std::memcmp(start, ELFMAG, SELFMAG) != 0) {
            const std::string_view text = start, target = ".target sm_";
            const size_t at = text.find(target);
            return {text, at == text.npos ? 0 : std::atoi(start + at + target.size()), true};
        }
        Elf64_Ehdr elf;
        std::memcpy(&elf, start, sizeof elf);
        // It ends with one of its two tables. The architecture moved by a byte in version 8.
        const size_t size =
            std::max(elf.e_shoff + elf.e_shnum * elf.e_shentsize, elf.e_phoff + elf.e_phnum * elf.e_phentsize);
        return {{start, size}, int(elf.e_flags >> (elf.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff), false};
    }

    // The library's code for Hopper is all for sm_90a.
    bool runs_on(int gpu) const {
        return capability == gpu || (capability < gpu && capability != 90 && (is_ptx || capability / 10 == gpu / 10));
    }
};

// A line starts with the test that is running, so that the lines of several processes can be told apart.
void record(const std::string& work) {
    const char *path = std::getenv("FAKE_CUDA_LAUNCHES"), *test = std::getenv("PYTEST_CURRENT_TEST");
    if (path) std::ofstream(path, std::ios::app) << std::string(test ? test : "") + "\t" + work + "\n";
}

}  // namespace

#define REQUIRE(condition, code) \
    if (!(condition)) return code
#define LOCKED const std::lock_guard lock(driver.mutex)
#define IN_CONTEXT                   \
    LOCKED;                          \
    REQUIRE(current(), BAD_CONTEXT); \
    REQUIRE(!fails(), NO_MEMORY)
#define SLOW    \
    IN_CONTEXT; \
    REQUIRE(driver.captures == 0 || capture_mode == RELAXED, IN_CAPTURE)
#define ON_STREAM \
    IN_CONTEXT;   \
    REQUIRE(is_usable(stream), BAD_HANDLE)
#define BLAS_MAKE(handle) \
    LOCKED;               \
    return fails() ? BLAS_NO_MEMORY : make(handle, "cuBLASLt object")

extern "C" {

// Makes that call from now fail; 0 for none. Returns how far off the failure that was asked for before still was.
int fake_cuda_fail_at(int call) {
    LOCKED;
    return std::swap(call, driver.calls_until_failure), call;
}

// Leaves only the first `bytes` of a buffer mapped, in pieces of MAPPING_BYTES.
void fake_cuda_map_only(void* buffer, size_t bytes) {
    LOCKED;
    find(buffer, "buffer")->mapped = bytes;
}

// While this is set, no event is reached unless it is waited for, as if the GPU were far behind.
void fake_cuda_hold_events(int holds) {
    LOCKED;
    driver.holds_events = holds;
}

int cuInit(unsigned) { return driver.gpus.empty() ? NO_DEVICE : OK; }
int cuDriverGetVersion(int* version) { return *version = std::atoi(std::getenv("FAKE_CUDA_VERSION")), OK; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the stand-in", OK; }
// NVRTC asks for the driver's own cache.
int cuGetExportTable() { return BAD_VALUE; }
int cuDeviceGetCount(int* count) { return *count = driver.gpus.size(), OK; }
int cuDeviceGet(int* device, int index) { return *device = index, OK; }
int cuDeviceGetName(char* name, int size, int device) { return std::snprintf(name, size, "Stand-in %d", device), OK; }
int cuDeviceTotalMem_v2(size_t* size, int) { return *size = size_t{8} << 30, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    const int capability = driver.gpus[device];
    const char* multiprocessors = std::getenv("FAKE_CUDA_MULTIPROCESSORS");
    const std::map<int, int> values = {{16, multiprocessors ? std::atoi(multiprocessors) : 132},
                                       {75, capability / 10},
                                       {76, capability % 10},
                                       {97, most_shared_bytes(capability)}};
    return *value = values.at(attribute), OK;
}

int cuDevicePrimaryCtxRetain(void** context, int) {
    LOCKED;
    return ++driver.retains, *context = &driver.primary, OK;
}
int cuDevicePrimaryCtxRelease_v2(int) {
    LOCKED;
    return --driver.retains, OK;
}
int cuCtxPushCurrent_v2(void* context) {
    LOCKED;
    REQUIRE(depth < 16 && (context == &driver.primary ? driver.retains > 0 : !!find(context, "context")), BAD_CONTEXT);
    return stack[depth++] = context, OK;
}
int cuCtxPopCurrent_v2(void** context) { return depth ? (*context = stack[--depth], OK) : BAD_CONTEXT; }
int cuCtxSetCurrent(void* context) { return depth -= depth > 0, cuCtxPushCurrent_v2(context); }
int cuCtxCreate_v2(void** context, unsigned, int) {
    LOCKED;
    return make(context, "context"), cuCtxPushCurrent_v2(*context);
}
int cuCtxDestroy_v2(void* context) { return destroy(context, "context"); }
int cuCtxGetCurrent(void** context) { return *context = current(), OK; }
int cuCtxGetId(void* context, uint64_t* id) { return *id = reinterpret_cast<uintptr_t>(context), OK; }
int cuCtxGetDevice(int* device) { return *device = 0, current() ? OK : BAD_CONTEXT; }
int cuCtxGetLimit(size_t* value, int limit) {
    constexpr int SHARED_BYTES = 7, IS_IN_GRAPHICS = 8;
    REQUIRE(graphics_shared_bytes() && (limit == SHARED_BYTES || limit == IS_IN_GRAPHICS), BAD_VALUE);
    return *value = limit == SHARED_BYTES ? graphics_shared_bytes() : 1, OK;
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), OK; }

int nvmlInit_v2() { return OK; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** gpu) { return *gpu = &driver, OK; }
// An entry starts with the process's id and its bytes.
int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, uint64_t* entry) {
    LOCKED;
    *count = 1, entry[0] = getpid(), entry[1] = 0;
    for (const auto& [_, object] : driver.objects) entry[1] += object.size;
    return OK;
}
int cuMemAlloc_v2(void** memory, size_t size) {
    SLOW;
    return make(memory, "buffer", size);
}
int cuMemFree_v2(void* memory) { return destroy(memory, "buffer"); }
int cuMemHostAlloc(void** memory, size_t size, unsigned) {
    SLOW;
    return make(memory, "pinned buffer", size);
}
int cuMemFreeHost(void* memory) { return destroy(memory, "pinned buffer"); }
int cuPointerGetAttributes(unsigned count, int* attributes, uint64_t** values, uintptr_t address) {
    IN_CONTEXT;
    constexpr int DEVICE_POINTER = 3, RANGE_START = 11, RANGE_SIZE = 12, MAPPING_SIZE = 18, MAPPING_START = 19;
    std::map<int, uint64_t> known = {{DEVICE_POINTER, SIMULATOR ? address : 0}};
    if (const auto* found = allocation(reinterpret_cast<void*>(address), 1)) {
        const uintptr_t start = reinterpret_cast<uintptr_t>(found->first);
        const size_t size = found->second.size, piece = found->second.mapped < size ? MAPPING_BYTES : size;
        if (address - start < found->second.mapped)
            known = {{DEVICE_POINTER, address},
                     {RANGE_START, start},
                     {RANGE_SIZE, size},
                     {MAPPING_START, address - (address - start) % piece},
                     {MAPPING_SIZE, piece}};
    }
    for (unsigned index = 0; index < count; ++index) *values[index] = known[attributes[index]];
    return OK;
}
int cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t size, void* stream) {
    ON_STREAM;
    return is_device_memory(target, size) ? copy(target, source, size, stream) : BAD_VALUE;
}
int cuMemcpyDtoHAsync_v2(void* target, void* source, size_t size, void* stream) {
    ON_STREAM;
    return is_device_memory(source, size) ? copy(target, source, size, stream) : BAD_VALUE;
}
int cuMemcpyDtoDAsync_v2(void* target, void* source, size_t size, void* stream) {
    ON_STREAM;
    const bool are_known = is_device_memory(target, size) && is_device_memory(source, size);
    return are_known ? copy(target, source, size, stream) : BAD_VALUE;
}
int cuMemsetD32Async(unsigned* target, unsigned value, size_t count, void* stream) {
    ON_STREAM;
    REQUIRE(is_device_memory(target, 4 * count), BAD_VALUE);
    record("memset words=" + std::to_string(count));
    return enqueue(stream, [=] { return std::fill_n(target, count, value), true; });
}

int cuEventCreate(void** event, unsigned) {
    IN_CONTEXT;
    return make(event, "event");
}
int cuEventDestroy_v2(void* event) { return destroy(event, "event"); }
int cuEventRecord(void* event, void* stream) {
    ON_STREAM;
    return find(event, "event") ? OK : BAD_HANDLE;
}
int cuEventQuery(void* event) {
    SLOW;
    return !find(event, "event") ? BAD_HANDLE : driver.holds_events ? NOT_READY : OK;
}
int cuEventSynchronize(void* event) {
    SLOW;
    return find(event, "event") ? OK : BAD_HANDLE;
}

int cuStreamCreate(void** stream, unsigned) {
    IN_CONTEXT;
    return make(stream, "stream");
}
int cuStreamDestroy_v2(void* stream) { return destroy(stream, "stream"); }
int cuStreamSynchronize(void* stream) {
    SLOW;
    return !is_usable(stream) ? BAD_HANDLE : is_capturing(stream) ? IN_CAPTURE : OK;
}
int cuStreamIsCapturing(void* stream, int* status) {
    ON_STREAM;
    return *status = is_capturing(stream), OK;
}
int cuStreamBeginCapture_v2(void* stream, int) {
    ON_STREAM;
    return find(stream, "stream")->capturing = true, ++driver.captures, OK;
}
int cuStreamEndCapture(void* stream, void** graph) {
    std::vector<std::function<bool()>> work;
    {
        LOCKED;
        // Even a capture that fails has ended.
        find(stream, "stream")->capturing = false, --driver.captures;
        work.swap(find(stream, "stream")->work);
    }
    ON_STREAM;
    REQUIRE(make(graph, "graph") == OK, NO_MEMORY);
    return find(*graph, "graph")->work = work, OK;
}
int cuGraphGetNodes(void* graph, void**, size_t* count) {
    LOCKED;
    REQUIRE(find(graph, "graph"), BAD_HANDLE);
    return *count = find(graph, "graph")->work.size(), OK;
}
int cuGraphInstantiateWithFlags(void** executable, void* graph, uint64_t) {
    IN_CONTEXT;
    REQUIRE(make(executable, "executable graph") == OK, NO_MEMORY);
    return find(*executable, "executable graph")->work = find(graph, "graph")->work, OK;
}
int cuGraphLaunch(void* executable, void* stream) {
    ON_STREAM;
    REQUIRE(find(executable, "executable graph"), BAD_HANDLE);
    for (const auto& work : find(executable, "executable graph")->work) REQUIRE(work(), LAUNCH_FAILED);
    return OK;
}
int cuGraphDestroy(void* graph) { return destroy(graph, "graph"); }
int cuGraphExecDestroy(void* executable) { return destroy(executable, "executable graph"); }

// A module stands for its one kernel.
int cuModuleLoadData(void** module, const char* start) {
    SLOW;
    const Image image = Image::of(start);
    REQUIRE(image.capability != 0, BAD_IMAGE);
    REQUIRE(image.runs_on(driver.gpus[0]), NO_BINARY_FOR_GPU);
    std::shared_ptr<simulator::Kernel> kernel;
    if constexpr (SIMULATOR) REQUIRE(!image.is_ptx || (kernel = simulator::load(start)), BAD_IMAGE);
    REQUIRE(make(module, "module") == OK, NO_MEMORY);
    Object& loaded = *find(*module, "module");
    loaded.code = std::hash<std::string_view>()(image.bytes), loaded.capability = image.capability;
    return loaded.kernel = kernel, OK;
}
int cuModuleUnload(void* module) { return destroy(module, "module"); }
int cuModuleGetFunction(void** function, void* module, const char* name) {
    IN_CONTEXT;
    return find(module, "module")->name = name, *function = module, OK;
}
int cuFuncSetAttribute(void* function, int, unsigned bytes) {
    IN_CONTEXT;
    return find(function, "module")->shared_bytes = bytes, bytes <= most_shared_bytes(driver.gpus[0]) ? OK : BAD_VALUE;
}

struct Launch {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    struct Attribute {
        unsigned id, padding, value[16];
    }* attributes;
    unsigned attribute_count;

    static constexpr unsigned CLUSTER_SIZE = 4, STARTS_EARLY = 6;

    unsigned attribute(unsigned id, unsigned otherwise) const {
        for (unsigned index = 0; index < attribute_count; ++index) {
            if (attributes[index].id == id) return attributes[index].value[0];
        }
        return otherwise;
    }

    std::string describe(const Object& module) const {
        std::ostringstream text;
        text << module.name << " grid=" << grid[0] << 'x' << grid[1] << " threads=" << block[0]
             << " shared=" << shared_bytes << " cluster=" << attribute(CLUSTER_SIZE, 1)
             << " early=" << attribute(STARTS_EARLY, 0) << " code=" << std::hex << module.code;
        return text.str();
    }
};
int cuLaunchKernelEx(const Launch* launch, void* function, void** arguments, void**) {
    void* stream = launch->stream;
    ON_STREAM;
    const Object* module = find(function, "module");
    REQUIRE(module && module->context == current(), BAD_HANDLE);
    const bool fits = launch->grid[0] > 0 && launch->grid[1] - 1 < 65535 && launch->block[0] - 1 < 1024;
    REQUIRE(fits && launch->shared_bytes <= module->shared_bytes, BAD_VALUE);
    REQUIRE(!graphics_shared_bytes() || launch->shared_bytes <= graphics_shared_bytes(), BAD_VALUE);
    // The driver would take this, and the kernel would race with the one before, for which older code cannot wait.
    REQUIRE(module->capability >= 90 || !launch->attribute(Launch::STARTS_EARLY, 0), BAD_VALUE);
    record(launch->describe(*module));
    if constexpr (SIMULATOR) {
        if (!module->kernel) return OK;
        const unsigned cluster = launch->attribute(Launch::CLUSTER_SIZE, 1);
        simulator::Grid grid = {{launch->grid[0], launch->grid[1]}, launch->block[0], cluster, launch->shared_bytes};
        return enqueue(stream, simulator::prepare_launch(module->kernel, grid, arguments));
    }
    return OK;
}
int cuTensorMapEncodeTiled(simulator::TensorMap* map, int type, unsigned rank, uint8_t* base, uint64_t* sizes,
                           uint64_t* strides, unsigned* box, unsigned*, int, int swizzle) {
    constexpr unsigned TYPE_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4}, TFLOAT32 = 11;
    *map = {base, {}, {}, {}, rank, TYPE_BYTES[type], 16u << swizzle, type == TFLOAT32};
    const unsigned row_bytes = box[0] * map->element_bytes;
    REQUIRE(row_bytes % 16 == 0 && (swizzle == 0 || row_bytes == map->swizzle_bytes), BAD_VALUE);
    for (unsigned axis = 0; axis < rank; ++axis) {
        REQUIRE(box[axis] <= 256 && (axis ? strides[axis - 1] : uintptr_t(base)) % 16 == 0, BAD_VALUE);
        map->strides[axis] = axis ? strides[axis - 1] : map->element_bytes;
        map->sizes[axis] = sizes[axis], map->box[axis] = box[axis];
    }
    return OK;
}

// The library keeps its handles for good.
int cublasLtCreate(void** handle) {
    LOCKED;
    return *handle = &driver, fails() ? BLAS_NO_MEMORY : OK;
}
int cublasLtMatmulDescCreate(void** operation) { BLAS_MAKE(operation); }
int cublasLtMatrixLayoutCreate(void** layout) { BLAS_MAKE(layout); }
int cublasLtMatmulPreferenceCreate(void** preference) { BLAS_MAKE(preference); }
int cublasLtMatmulDescDestroy(void* operation) { return destroy(operation, "cuBLASLt object"); }
int cublasLtMatrixLayoutDestroy(void* layout) { return destroy(layout, "cuBLASLt object"); }
int cublasLtMatmulPreferenceDestroy(void* preference) { return destroy(preference, "cuBLASLt object"); }
int cublasLtMatmulDescSetAttribute() { return OK; }
int cublasLtMatmulPreferenceSetAttribute() { return OK; }
int cublasLtMatmulAlgoConfigGetAttribute() { return OK; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* count) {
    return *count = 1, OK;
}
int cublasLtMatmul(void*, void*, void*, void* a, void*, void* b, void*, void*, void*, void*, void* out, void*, void*,
                   void*, size_t, void* stream) {
    ON_STREAM;
    record("cublasLtMatmul");
    return is_device_memory(a, 1) && is_device_memory(b, 1) && is_device_memory(out, 1) ? OK : BAD_VALUE;
}
}
