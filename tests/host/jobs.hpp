// One small piece of real work for each family, behind an interface that a host can load and unload.
#pragma once
#include <cstdint>

struct inlay_runtime;

struct Place {
    // A CUcontext, or null for the CPU.
    void* context;
    // A ModernBERT folder. The families "lm", "chat" and "flux-*" need one of their own.
    const char* checkpoint;
    const inlay_runtime* runtime = nullptr;
    int max_threads = 2;
};

// It owns its engine, memory and stream. Failures are exceptions.
struct Job {
    virtual ~Job() = default;
    // Does the same work each time, and nothing but call the library.
    virtual void compute() = 0;
    // Of the results, or 0 if they were not written.
    virtual uint64_t digest() = 0;

    uint64_t run() { return compute(), digest(); }
};

extern "C" __attribute__((visibility("default"))) Job* create_job(const char* family, const Place& place);
