// Stands for a game's Vulkan renderer, without a window. To share with CUDA, a real one adds three things: an external
// compute queue, a buffer whose memory can be exported, and a timeline semaphore that can be.
//
// Handles are file descriptors here. On Windows they are the OPAQUE_WIN32 kinds.
#pragma once
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "cleanup.hpp"

#ifndef VK_NV_external_compute_queue
#error "These Vulkan headers lack VK_NV_external_compute_queue; use those of a Vulkan SDK from mid-2025 or later"
#endif

inline void check_vulkan(VkResult result, const char* call) {
    if (result != VK_SUCCESS) throw std::runtime_error(std::string(call) + " returned " + std::to_string(result));
}
#define VK(function, ...) check_vulkan(function(__VA_ARGS__), #function)
#define VK_EXTENSION(function) reinterpret_cast<PFN_##function>(vkGetDeviceProcAddr(device_, #function))

class Renderer {
   public:
    // CUDA's name for the same GPU.
    uint8_t uuid[VK_UUID_SIZE];
    // What CUDA needs to join the graphics queue. Empty if the driver does not offer that.
    std::vector<char> external_queue_data;
    // Of the shared buffer's memory, which may be more than the buffer's.
    VkDeviceSize allocation_size;
    // The host's copy of the shared buffer.
    void* staging;

    // The shared buffer holds the inputs, and then the outputs.
    Renderer(VkDeviceSize input_size, VkDeviceSize output_size) {
        choose_gpu();
        const bool has_external_queue = has_extension(VK_NV_EXTERNAL_COMPUTE_QUEUE_EXTENSION_NAME);
        create_device(has_external_queue);
        if (has_external_queue) create_external_queue();
        create_buffers(input_size + output_size);
        create_semaphore();
        record_passes({0, 0, input_size}, {input_size, input_size, output_size});
        cleanup_.add([this] { vkDeviceWaitIdle(device_); });
    }

    int export_memory() const {
        const VkMemoryGetFdInfoKHR info = {
            .sType = VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR, .memory = shared_.memory, .handleType = MEMORY_HANDLE};
        int descriptor;
        check_vulkan(VK_EXTENSION(vkGetMemoryFdKHR)(device_, &info, &descriptor), "vkGetMemoryFdKHR");
        return descriptor;
    }

    int export_semaphore() const {
        const VkSemaphoreGetFdInfoKHR info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_GET_FD_INFO_KHR,
                                              .semaphore = semaphore_,
                                              .handleType = SEMAPHORE_HANDLE};
        int descriptor;
        check_vulkan(VK_EXTENSION(vkGetSemaphoreFdKHR)(device_, &info, &descriptor), "vkGetSemaphoreFdKHR");
        return descriptor;
    }

    // Each pass waits for the semaphore to reach `value - 1`, and then sets it to `value`. Where these copy from and
    // to `staging`, a game's shaders would write and read.
    void write_inputs(uint64_t value) const { submit(passes_[0], value); }
    void read_outputs(uint64_t value) const { submit(passes_[1], value); }

    void wait_on_host(uint64_t value) const {
        constexpr uint64_t PATIENCE_NS = 60'000'000'000;
        const VkSemaphoreWaitInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                          .semaphoreCount = 1,
                                          .pSemaphores = &semaphore_,
                                          .pValues = &value};
        VK(vkWaitSemaphores, device_, &info, PATIENCE_NS);
    }

   private:
    static constexpr auto MEMORY_HANDLE = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
    static constexpr auto SEMAPHORE_HANDLE = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT;

    struct Buffer {
        VkBuffer buffer;
        VkDeviceMemory memory;
        VkDeviceSize allocation_size;
    };

    void choose_gpu() {
        constexpr uint32_t NVIDIA = 0x10de;
        const std::runtime_error missing("Vulkan shows no NVIDIA GPU");
        const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                               .apiVersion = VK_API_VERSION_1_2};
        const VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                           .pApplicationInfo = &application};
        VkInstance instance;
        if (vkCreateInstance(&info, nullptr, &instance) != VK_SUCCESS) throw missing;
        cleanup_.add([instance] { vkDestroyInstance(instance, nullptr); });
        uint32_t count = 0;
        if (vkEnumeratePhysicalDevices(instance, &count, nullptr) != VK_SUCCESS) throw missing;
        std::vector<VkPhysicalDevice> gpus(count);
        VK(vkEnumeratePhysicalDevices, instance, &count, gpus.data());
        for (VkPhysicalDevice gpu : gpus) {
            VkPhysicalDeviceIDProperties ids = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
            VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &ids};
            vkGetPhysicalDeviceProperties2(gpu, &all);
            if (all.properties.vendorID != NVIDIA) continue;
            gpu_ = gpu;
            std::memcpy(uuid, ids.deviceUUID, sizeof uuid);
            return;
        }
        throw missing;
    }

    bool has_extension(const std::string& name) const {
        uint32_t count;
        VK(vkEnumerateDeviceExtensionProperties, gpu_, nullptr, &count, nullptr);
        std::vector<VkExtensionProperties> extensions(count);
        VK(vkEnumerateDeviceExtensionProperties, gpu_, nullptr, &count, extensions.data());
        return std::ranges::any_of(extensions, [&](const auto& one) { return name == one.extensionName; });
    }

    uint32_t graphics_family() const {
        uint32_t count;
        vkGetPhysicalDeviceQueueFamilyProperties(gpu_, &count, nullptr);
        std::vector<VkQueueFamilyProperties> families(count);
        vkGetPhysicalDeviceQueueFamilyProperties(gpu_, &count, families.data());
        for (uint32_t index = 0; index < count; ++index) {
            if (families[index].queueFlags & VK_QUEUE_GRAPHICS_BIT) return index;
        }
        throw std::runtime_error("the GPU has no graphics queue");
    }

    // The external queue must be reserved here. It cannot be added to a device that exists.
    void create_device(bool with_external_queue) {
        std::vector<const char*> extensions = {VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME,
                                               VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME};
        VkPhysicalDeviceVulkan12Features features = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                                     .timelineSemaphore = VK_TRUE};
        VkExternalComputeQueueDeviceCreateInfoNV reservation = {
            .sType = VK_STRUCTURE_TYPE_EXTERNAL_COMPUTE_QUEUE_DEVICE_CREATE_INFO_NV, .reservedExternalQueues = 1};
        if (with_external_queue) {
            extensions.push_back(VK_NV_EXTERNAL_COMPUTE_QUEUE_EXTENSION_NAME);
            features.pNext = &reservation;
        }
        family_ = graphics_family();
        const float priority = 1;
        const VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                               .queueFamilyIndex = family_,
                                               .queueCount = 1,
                                               .pQueuePriorities = &priority};
        const VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                         .pNext = &features,
                                         .queueCreateInfoCount = 1,
                                         .pQueueCreateInfos = &queue,
                                         .enabledExtensionCount = uint32_t(extensions.size()),
                                         .ppEnabledExtensionNames = extensions.data()};
        VK(vkCreateDevice, gpu_, &info, nullptr, &device_);
        cleanup_.add([this] { vkDestroyDevice(device_, nullptr); });
        vkGetDeviceQueue(device_, family_, 0, &queue_);
    }

    void create_external_queue() {
        const VkExternalComputeQueueCreateInfoNV info = {
            .sType = VK_STRUCTURE_TYPE_EXTERNAL_COMPUTE_QUEUE_CREATE_INFO_NV, .preferredQueue = queue_};
        VkExternalComputeQueueNV external;
        check_vulkan(VK_EXTENSION(vkCreateExternalComputeQueueNV)(device_, &info, nullptr, &external),
                     "vkCreateExternalComputeQueueNV");
        cleanup_.add([this, external] { VK_EXTENSION(vkDestroyExternalComputeQueueNV)(device_, external, nullptr); });

        VkPhysicalDeviceExternalComputeQueuePropertiesNV sizes = {
            .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_COMPUTE_QUEUE_PROPERTIES_NV};
        VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &sizes};
        vkGetPhysicalDeviceProperties2(gpu_, &all);
        external_queue_data.resize(sizes.externalDataSize);
        VkExternalComputeQueueDataParamsNV params = {.sType = VK_STRUCTURE_TYPE_EXTERNAL_COMPUTE_QUEUE_DATA_PARAMS_NV};
        VK_EXTENSION(vkGetExternalComputeQueueDataNV)(external, &params, external_queue_data.data());
    }

    uint32_t memory_type(uint32_t allowed, VkMemoryPropertyFlags wanted) const {
        VkPhysicalDeviceMemoryProperties memory;
        vkGetPhysicalDeviceMemoryProperties(gpu_, &memory);
        for (uint32_t index = 0; index < memory.memoryTypeCount; ++index) {
            if ((allowed >> index & 1) && (memory.memoryTypes[index].propertyFlags & wanted) == wanted) return index;
        }
        throw std::runtime_error("the GPU has no memory with the properties " + std::to_string(wanted));
    }

    // In a dedicated allocation, as CUDA is told too.
    Buffer create_buffer(VkDeviceSize size, VkMemoryPropertyFlags properties, bool exported) {
        const VkExternalMemoryBufferCreateInfo external = {
            .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = MEMORY_HANDLE};
        const VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                         .pNext = exported ? &external : nullptr,
                                         .size = size,
                                         .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                                  VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
        VkBuffer buffer;
        VK(vkCreateBuffer, device_, &info, nullptr, &buffer);
        cleanup_.add([this, buffer] { vkDestroyBuffer(device_, buffer, nullptr); });

        VkMemoryRequirements needs;
        vkGetBufferMemoryRequirements(device_, buffer, &needs);
        const VkExportMemoryAllocateInfo handles = {.sType = VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO,
                                                    .handleTypes = MEMORY_HANDLE};
        const VkMemoryDedicatedAllocateInfo dedicated = {.sType = VK_STRUCTURE_TYPE_MEMORY_DEDICATED_ALLOCATE_INFO,
                                                         .pNext = exported ? &handles : nullptr,
                                                         .buffer = buffer};
        const VkMemoryAllocateInfo allocation = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                                 .pNext = &dedicated,
                                                 .allocationSize = needs.size,
                                                 .memoryTypeIndex = memory_type(needs.memoryTypeBits, properties)};
        VkDeviceMemory memory;
        VK(vkAllocateMemory, device_, &allocation, nullptr, &memory);
        cleanup_.add([this, memory] { vkFreeMemory(device_, memory, nullptr); });
        VK(vkBindBufferMemory, device_, buffer, memory, 0);
        return {buffer, memory, needs.size};
    }

    void create_buffers(VkDeviceSize size) {
        shared_ = create_buffer(size, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, true);
        allocation_size = shared_.allocation_size;
        staging_ =
            create_buffer(size, VK_MEMORY_PROPERTY_HOST_COHERENT_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, false);
        VK(vkMapMemory, device_, staging_.memory, 0, size, 0, &staging);
    }

    void create_semaphore() {
        const VkExportSemaphoreCreateInfo handles = {.sType = VK_STRUCTURE_TYPE_EXPORT_SEMAPHORE_CREATE_INFO,
                                                     .handleTypes = SEMAPHORE_HANDLE};
        const VkSemaphoreTypeCreateInfo timeline = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                                    .pNext = &handles,
                                                    .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
        const VkSemaphoreCreateInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &timeline};
        VK(vkCreateSemaphore, device_, &info, nullptr, &semaphore_);
        cleanup_.add([this] { vkDestroySemaphore(device_, semaphore_, nullptr); });
    }

    // Gives the shared buffer to CUDA, or takes it back.
    void hand_over(VkCommandBuffer pass, uint32_t from, uint32_t to) const {
        const VkBufferMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER,
                                               .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                               .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT,
                                               .srcQueueFamilyIndex = from,
                                               .dstQueueFamilyIndex = to,
                                               .buffer = shared_.buffer,
                                               .size = VK_WHOLE_SIZE};
        constexpr auto ALL = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
        vkCmdPipelineBarrier(pass, ALL, ALL, 0, 0, nullptr, 1, &barrier, 0, nullptr);
    }

    void record_passes(VkBufferCopy inputs, VkBufferCopy outputs) {
        const VkCommandPoolCreateInfo pool_info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                                   .queueFamilyIndex = family_};
        VkCommandPool pool;
        VK(vkCreateCommandPool, device_, &pool_info, nullptr, &pool);
        cleanup_.add([this, pool] { vkDestroyCommandPool(device_, pool, nullptr); });
        const VkCommandBufferAllocateInfo info = {
            .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool, .commandBufferCount = 2};
        VK(vkAllocateCommandBuffers, device_, &info, passes_);
        const VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
        const auto [write, read] = passes_;

        VK(vkBeginCommandBuffer, write, &begin);
        vkCmdCopyBuffer(write, staging_.buffer, shared_.buffer, 1, &inputs);
        hand_over(write, family_, VK_QUEUE_FAMILY_EXTERNAL);
        VK(vkEndCommandBuffer, write);

        VK(vkBeginCommandBuffer, read, &begin);
        hand_over(read, VK_QUEUE_FAMILY_EXTERNAL, family_);
        vkCmdCopyBuffer(read, shared_.buffer, staging_.buffer, 1, &outputs);
        const VkMemoryBarrier to_host = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                         .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                         .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
        vkCmdPipelineBarrier(read, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &to_host, 0,
                             nullptr, 0, nullptr);
        VK(vkEndCommandBuffer, read);
    }

    void submit(VkCommandBuffer pass, uint64_t value) const {
        const uint64_t previous = value - 1;
        const VkTimelineSemaphoreSubmitInfo values = {.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                                      .waitSemaphoreValueCount = 1,
                                                      .pWaitSemaphoreValues = &previous,
                                                      .signalSemaphoreValueCount = 1,
                                                      .pSignalSemaphoreValues = &value};
        const VkPipelineStageFlags stage = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
        const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                                   .pNext = &values,
                                   .waitSemaphoreCount = 1,
                                   .pWaitSemaphores = &semaphore_,
                                   .pWaitDstStageMask = &stage,
                                   .commandBufferCount = 1,
                                   .pCommandBuffers = &pass,
                                   .signalSemaphoreCount = 1,
                                   .pSignalSemaphores = &semaphore_};
        VK(vkQueueSubmit, queue_, 1, &info, VK_NULL_HANDLE);
    }

    VkPhysicalDevice gpu_;
    VkDevice device_;
    uint32_t family_;
    VkQueue queue_;
    Buffer shared_, staging_;
    VkSemaphore semaphore_;
    VkCommandBuffer passes_[2];
    Cleanup cleanup_;
};
