// The little of the CUDA driver that a host needs for a context and a graph of its own. It is opened at run time,
// because a plugin that links it does not even load on a machine without it.
#pragma once
#include <dlfcn.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace driver {

// Not inline, whose static would be a unique symbol that keeps a plugin loaded. The driver is never closed.
static void* find(const char* name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    return library ? dlsym(library, name) : nullptr;
}

template <class... Arguments>
int try_call(const char* name, Arguments... arguments) {
    void* function = find(name);
    return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
    const int code = try_call(name, arguments...);
    if (code == -1) throw std::runtime_error("there is no NVIDIA driver");
    if (code != 0) throw std::runtime_error(std::string(name) + " returned " + std::to_string(code));
}

struct Release {
    const char* function;
    void operator()(void* object) const { try_call(function, object); }
};
using Object = std::unique_ptr<void, Release>;

// On GPU 0, and not current. A game would make it from its D3D12 or Vulkan queue instead.
inline Object create_context() {
    void *context, *popped;
    call("cuInit", 0u);
    call("cuCtxCreate_v2", &context, 0u, 0);
    call("cuCtxPopCurrent_v2", &popped);
    return Object(context, {"cuCtxDestroy_v2"});
}

// Makes a context current for as long as it lives.
struct Entered {
    explicit Entered(void* context) { call("cuCtxPushCurrent_v2", context); }
    Entered(const Entered&) = delete;
    ~Entered() {
        void* popped;
        try_call("cuCtxPopCurrent_v2", &popped);
    }
};

// What `work` enqueues on `stream`. The capture binds only this thread, so the others may go on allocating.
template <class Work>
Object capture(void* stream, Work work) {
    constexpr int THREAD_LOCAL = 1;
    void *nodes = nullptr, *executable;
    call("cuStreamBeginCapture_v2", stream, THREAD_LOCAL);
    try {
        work();
    } catch (...) {
        if (try_call("cuStreamEndCapture", stream, &nodes) == 0) try_call("cuGraphDestroy", nodes);
        throw;
    }
    call("cuStreamEndCapture", stream, &nodes);
    const Object graph(nodes, {"cuGraphDestroy"});
    call("cuGraphInstantiateWithFlags", &executable, nodes, uint64_t{0});
    return Object(executable, {"cuGraphExecDestroy"});
}

}  // namespace driver
