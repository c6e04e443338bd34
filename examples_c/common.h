// What the examples share: stopping on an error, UTF-8 arguments, choosing a device, and random buffers on it.
#pragma once
#include <inlay.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#endif

static inline void check(int ok) {
    if (ok) return;
    fprintf(stderr, "error: %s\n", inlay_last_error() ? inlay_last_error() : "out of memory");
    exit(1);
}

// Inlay's strings are UTF-8. On Windows, main's arguments are in the ANSI code page, which lacks most characters.
static inline void use_utf8(int* argc, char*** argv) {
#ifdef _WIN32
    wchar_t** wide = CommandLineToArgvW(GetCommandLineW(), argc);
    check(wide != NULL && (*argv = calloc(*argc + 1, sizeof **argv)) != NULL);
    for (int i = 0; i < *argc; ++i) {
        const int size = WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, NULL, 0, NULL, NULL);
        check(((*argv)[i] = malloc(size)) != NULL);
        WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, (*argv)[i], size, NULL, NULL);
    }
    LocalFree(wide);
    SetConsoleOutputCP(CP_UTF8);
#else
    (void)argc, (void)argv;
#endif
}

static inline FILE* open_utf8(const char* utf8_path, const char* mode) {
#ifdef _WIN32
    static wchar_t wide[32768], wide_mode[8];
    MultiByteToWideChar(CP_UTF8, 0, utf8_path, -1, wide, sizeof wide / sizeof *wide);
    MultiByteToWideChar(CP_UTF8, 0, mode, -1, wide_mode, sizeof wide_mode / sizeof *wide_mode);
    return _wfopen(wide, wide_mode);
#else
    return fopen(utf8_path, mode);
#endif
}

static inline int32_t choose_device(int cpu_only) {
    inlay_gpu_info gpu;
    if (!cpu_only && inlay_gpu_get_info(0, &gpu, sizeof gpu) != 0) {
        printf("No GPU: %s\n", inlay_last_error());
    } else if (!cpu_only && gpu.compute_capability >= 80) {
        printf("Device: CUDA, %s\n", gpu.name);
        return INLAY_DEVICE_CUDA;
    }
    printf("Device: CPU\n");
    return INLAY_DEVICE_CPU;
}

// The host owns all memory. These have no CUDA toolkit, so they get it from the helpers.
static inline inlay_device* open_device(int32_t kind) {
    inlay_device_config config;
    inlay_device_config_init(&config, sizeof config);
    config.device = kind;
    inlay_device* device = inlay_device_create(&config);
    check(device != NULL);
    return device;
}

static inline void* allocate(inlay_device* device, size_t size) {
    void* memory = inlay_alloc(device, size);
    check(memory != NULL);
    return memory;
}

static inline void* upload(inlay_device* device, const void* values, size_t size) {
    void* memory = allocate(device, size);
    check(inlay_copy_to_device(device, memory, values, size, NULL) == 0);
    return memory;
}

static inline float from_bf16(uint16_t bits) {
    const uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

// 24 bits, the same on every platform. rand() has only 15 on Windows.
static inline uint32_t next_random(void) {
    static uint32_t state = 1;
    state = state * 1664525u + 1013904223u;
    return state >> 8;
}

// `count` values from `low` to `high`, of `width` bytes each: 4 for f32, and 2 for bf16, which is its upper half.
static inline void* upload_random(inlay_device* device, size_t count, size_t width, float low, float high) {
    char* values = malloc(count * width);
    check(values != NULL);
    for (size_t i = 0; i < count; ++i) {
        const float value = low + (high - low) * (float)next_random() / (1 << 24);
        memcpy(values + i * width, (const char*)&value + sizeof value - width, width);
    }
    void* memory = upload(device, values, count * width);
    free(values);
    return memory;
}
