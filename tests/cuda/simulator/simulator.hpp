// Runs PTX on the CPU, for tests/cuda/fake_cuda.cpp. docs/development.md says what it can and cannot show.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>

namespace simulator {

struct Kernel;

struct Grid {
    unsigned blocks[2], threads, cluster, shared_bytes;
};

// What the simulated TMA keeps in a CUtensorMap.
struct TensorMap {
    uint8_t* base;
    uint64_t strides[5];
    uint32_t sizes[5], box[5], rank, element_bytes, swizzle_bytes;
    bool rounds_to_tf32;
};

// Both name a fault on stderr. `load` then gives null, and a launch false.
std::shared_ptr<Kernel> load(const char* ptx);
// Copies the arguments. The result runs the kernel to its end.
std::function<bool()> prepare_launch(std::shared_ptr<Kernel>, Grid, void** arguments);

}  // namespace simulator
