// One small piece of real work for each family, behind an interface that a host can load and unload.
#pragma once
#include <cstdint>

struct Place {
    // A CUcontext, or null for the CPU.
    void* context;
    // A ModernBERT folder.
    const char* checkpoint;
};

// It owns its engine, memory and stream. Failures are exceptions.
struct Job {
    virtual ~Job() = default;
    // Does the same work each time. Returns a digest of the results, or 0 if they were not written.
    virtual uint64_t run() = 0;
};

extern "C" __attribute__((visibility("default"))) Job* create_job(const char* family, const Place& place);
