// CUDA's side of the renderer: a context on its GPU, and its buffer and semaphore within that context.
//
// This links the driver, to be plain. A plugin opens it at run time instead, as ../plugin/driver.hpp does.
#pragma once
#include <cuda.h>

#include <cstdio>

#include "renderer.hpp"

inline std::string name_of(CUresult result) {
    const char* name = nullptr;
    cuGetErrorName(result, &name);
    return name ? name : std::to_string(result);
}

inline void check_cuda(CUresult result, const char* call) {
    if (result != CUDA_SUCCESS) throw std::runtime_error(std::string(call) + " returned " + name_of(result));
}
#define CU(function, ...) check_cuda(function(__VA_ARGS__), #function)

class Bridge {
   public:
    // Current on the thread that makes the bridge.
    CUcontext context = nullptr;
    CUstream stream;
    // The renderer's shared buffer, as a device pointer.
    void* buffer;

    Bridge(Renderer& renderer, bool wants_graphics_context) {
        find_gpu(renderer);
        create_context(renderer, wants_graphics_context);
        import_buffer(renderer);
        import_semaphore(renderer);
        CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
        cleanup_.add([this] { cuStreamDestroy(stream); });
    }

    // Both only enqueue.
    void wait(uint64_t value) const {
        CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS params = {};
        params.params.fence.value = value;
        CU(cuWaitExternalSemaphoresAsync, &semaphore_, &params, 1, stream);
    }
    void signal(uint64_t value) const {
        CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS params = {};
        params.params.fence.value = value;
        CU(cuSignalExternalSemaphoresAsync, &semaphore_, &params, 1, stream);
    }

    void print_facts() const {
        char name[256];
        CU(cuDeviceGetName, name, sizeof name, gpu_);
        std::printf("GPU: %s, with %d bytes of shared memory for a block\n", name,
                    attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
        std::printf("CUDA-in-graphics for Vulkan: %s; for D3D12: %s\n",
                    attribute(CU_DEVICE_ATTRIBUTE_VULKAN_CIG_SUPPORTED) ? "yes" : "no",
                    attribute(CU_DEVICE_ATTRIBUTE_D3D12_CIG_SUPPORTED) ? "yes" : "no");
        std::printf("Context: %s\n", kind_.c_str());
        print_limit("CU_LIMIT_CIG_ENABLED", CU_LIMIT_CIG_ENABLED);
        print_limit("CU_LIMIT_SHMEM_SIZE", CU_LIMIT_SHMEM_SIZE);
        print_limit("CU_LIMIT_CIG_SHMEM_FALLBACK_ENABLED", CU_LIMIT_CIG_SHMEM_FALLBACK_ENABLED);
    }

   private:
    // Zero for one that the driver is too old to know.
    int attribute(CUdevice_attribute which) const {
        int value;
        return cuDeviceGetAttribute(&value, which, gpu_) == CUDA_SUCCESS ? value : 0;
    }

    static void print_limit(const char* name, CUlimit limit) {
        size_t value;
        const CUresult result = cuCtxGetLimit(&value, limit);
        std::printf("%s: %s\n", name, (result == CUDA_SUCCESS ? std::to_string(value) : name_of(result)).c_str());
    }

    // The two APIs number GPUs differently.
    void find_gpu(const Renderer& renderer) {
        int count;
        CU(cuInit, 0);
        CU(cuDeviceGetCount, &count);
        for (int index = 0; index < count; ++index) {
            CUuuid uuid;
            CU(cuDeviceGet, &gpu_, index);
            CU(cuDeviceGetUuid, &uuid, gpu_);
            if (std::memcmp(uuid.bytes, renderer.uuid, sizeof uuid.bytes) == 0) return;
        }
        throw std::runtime_error("CUDA does not show the renderer's GPU; check CUDA_VISIBLE_DEVICES");
    }

    // Kernels of a CUDA-in-graphics context run beside the renderer's work. An ordinary one takes turns with it.
    void create_context(Renderer& renderer, bool wants_graphics_context) {
        if (!wants_graphics_context) {
            kind_ = "ordinary, as asked";
        } else if (renderer.external_queue_data.empty()) {
            kind_ = "ordinary, since Vulkan lacks " VK_NV_EXTERNAL_COMPUTE_QUEUE_EXTENSION_NAME;
        } else if (!attribute(CU_DEVICE_ATTRIBUTE_VULKAN_CIG_SUPPORTED)) {
            kind_ = "ordinary, since CUDA cannot join a Vulkan queue on this GPU";
        } else {
            CUctxCigParam queue = {CIG_DATA_TYPE_NV_BLOB, renderer.external_queue_data.data()};
            CUctxCreateParams params = {.cigParams = &queue};
            const CUresult result = cuCtxCreate_v4(&context, &params, 0, gpu_);
            kind_ = result == CUDA_SUCCESS ? "CUDA-in-graphics" : "ordinary, since joining gave " + name_of(result);
            if (result != CUDA_SUCCESS) context = nullptr;
        }
        if (context) {
            cleanup_.add([this] { cuCtxDestroy(context); });
        } else {
            CU(cuDevicePrimaryCtxRetain, &context, gpu_);
            cleanup_.add([this] { cuDevicePrimaryCtxRelease(gpu_); });
            CU(cuCtxSetCurrent, context);
        }
    }

    // CUDA takes over the descriptors.
    void import_buffer(const Renderer& renderer) {
        const CUDA_EXTERNAL_MEMORY_HANDLE_DESC handle = {.type = CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
                                                         .handle = {.fd = renderer.export_memory()},
                                                         .size = renderer.allocation_size,
                                                         .flags = CUDA_EXTERNAL_MEMORY_DEDICATED};
        CUexternalMemory memory;
        CU(cuImportExternalMemory, &memory, &handle);
        cleanup_.add([memory] { cuDestroyExternalMemory(memory); });
        const CUDA_EXTERNAL_MEMORY_BUFFER_DESC whole = {.size = renderer.allocation_size};
        CUdeviceptr address;
        CU(cuExternalMemoryGetMappedBuffer, &address, memory, &whole);
        cleanup_.add([address] { cuMemFree(address); });
        buffer = reinterpret_cast<void*>(address);
    }

    void import_semaphore(const Renderer& renderer) {
        const CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC handle = {
            .type = CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD,
            .handle = {.fd = renderer.export_semaphore()}};
        CU(cuImportExternalSemaphore, &semaphore_, &handle);
        cleanup_.add([this] { cuDestroyExternalSemaphore(semaphore_); });
    }

    CUdevice gpu_;
    std::string kind_;
    CUexternalSemaphore semaphore_;
    Cleanup cleanup_;
};
