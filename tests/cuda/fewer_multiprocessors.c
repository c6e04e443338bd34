/* Goes before the driver, which it is linked with, and reports FAKE_CUDA_MULTIPROCESSORS where that is set. */
#include <dlfcn.h>
#include <stdlib.h>

enum { MULTIPROCESSOR_COUNT = 16 };

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int (*real)(int*, int, int);
    const char* count = getenv("FAKE_CUDA_MULTIPROCESSORS");
    if (attribute == MULTIPROCESSOR_COUNT && count) return *value = atoi(count), 0;
    *(void**)&real = dlsym(dlopen("libcuda.so.1", RTLD_NOW), __func__);
    return real(value, attribute, device);
}
