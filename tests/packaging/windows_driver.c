// Stands in for nvcuda.dll, with one GPU of FAKE_CUDA_GPUS, as far as creating an engine goes. It prints each module's
// kind.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, BAD_VALUE };
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };

int cuInit(void) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuThreadExchangeStreamCaptureMode(void) { return OK; }
int cuDeviceGetCount(int* count) { return *count = 1, OK; }
int cuDeviceGet(int* device) { return *device = 0, OK; }
int cuCtxGetDevice(int* device) { return *device = 0, OK; }
int cuCtxGetCurrent(void** context) { return *context = stdout, OK; }
int cuCtxPushCurrent_v2(void) { return OK; }
int cuCtxPopCurrent_v2(void) { return OK; }
int cuCtxGetLimit(void) { return BAD_VALUE; }
int cuModuleGetFunction(void) { return OK; }
int cuFuncSetAttribute(void) { return OK; }
int cuModuleUnload(void) { return OK; }

int cuDeviceGetAttribute(int* value, int which) {
    const int capability = atoi(getenv("FAKE_CUDA_GPUS"));
    *value = which == MULTIPROCESSORS ? 128
             : which == MAJOR         ? capability / 10
             : which == MINOR         ? capability % 10
                                      : 99 << 10;
    return OK;
}

// Every address is the device's.
int cuPointerGetAttributes(unsigned count, int* attributes, uint64_t** values, uint64_t address) {
    (void)count, (void)attributes;
    return *values[0] = address, OK;
}

int cuModuleLoadData(void** module, const char* image) {
    *module = (void*)image;
    return puts(memcmp(image, "\177ELF", 4) == 0 ? "cubin" : strstr(image, ".target") ? "PTX" : "neither") < 0;
}
