// Work that is captured once and replayed. A host with a CUDA toolkit would call the runtime for this; these examples
// ask the driver. On the CPU, a replay just does the work.
#pragma once
#ifndef _WIN32
#include <dlfcn.h>
#endif

#include "common.h"

typedef struct {
    void (*work)(void* data, void* stream);
    void *data, *stream, *executable;
} Graph;

#define DRIVER(name, parameters) ((int(*) parameters)driver_function(#name))

static inline void* driver_function(const char* name) {
    static void* driver;
#ifdef _WIN32
    if (!driver) driver = LoadLibraryA("nvcuda.dll");
    return (void*)GetProcAddress(driver, name);
#else
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    return dlsym(driver, name);
#endif
}

static inline void check_driver(int code) {
    if (code == 0) return;
    fprintf(stderr, "error: the CUDA driver returned %d\n", code);
    exit(1);
}

// Makes the device's context current, as a CUDA host's would be.
static inline Graph capture(inlay_device* device, void (*work)(void*, void*), void* data) {
    Graph graph = {work, data, NULL, NULL};
    void *context = inlay_device_context(device), *nodes;
    check(inlay_stream_create(device, &graph.stream) == 0);
    if (!context) return graph;
    check_driver(DRIVER(cuCtxSetCurrent, (void*))(context));
    check_driver(DRIVER(cuStreamBeginCapture_v2, (void*, int))(graph.stream, 0));
    work(data, graph.stream);
    check_driver(DRIVER(cuStreamEndCapture, (void*, void**))(graph.stream, &nodes));
    check_driver(DRIVER(cuGraphInstantiateWithFlags, (void**, void*, uint64_t))(&graph.executable, nodes, 0));
    check_driver(DRIVER(cuGraphDestroy, (void*))(nodes));
    return graph;
}

static inline void replay(const Graph* graph) {
    if (graph->executable) {
        check_driver(DRIVER(cuGraphLaunch, (void*, void*))(graph->executable, graph->stream));
    } else {
        graph->work(graph->data, graph->stream);
    }
}

static inline void destroy_graph(const Graph* graph) {
    if (graph->executable) check_driver(DRIVER(cuGraphExecDestroy, (void*))(graph->executable));
}
