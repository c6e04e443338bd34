// Inlay for C++11 and later: handles that destroy themselves, structs that start with their defaults, and callbacks.
//
//   auto config = inlay::defaults<ssd_config>();
//   inlay::Handle<ssd_engine> engine = inlay::own(inlay::check(ssd_create(&config, workspace, size)));
//   inlay::check(ssd_prefill(engine.get(), &args, stream));
//
// The calls themselves are those of inlay.h. All but `check`, `checked` and `Error` also works without exceptions.
// Nothing here has static data, which could keep a plugin from being unloaded.
#ifndef INLAY_HPP
#define INLAY_HPP

#include <atomic>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "inlay.h"

namespace inlay {

// One of the structs that have an init call, with its defaults.
template <class Struct>
Struct defaults() noexcept = delete;

#define INLAY_DEFAULTS(name)                \
    template <>                             \
    inline name defaults<name>() noexcept { \
        name value;                         \
        name##_init(&value, sizeof value);  \
        return value;                       \
    }
INLAY_DEFAULTS(inlay_device_config)
INLAY_DEFAULTS(inlay_runtime_config)
INLAY_DEFAULTS(mbert_config)
INLAY_DEFAULTS(mbert_forward_args)
INLAY_DEFAULTS(mbert_model_config)
INLAY_DEFAULTS(mbert_text_args)
INLAY_DEFAULTS(flux_blocks_config)
INLAY_DEFAULTS(flux_blocks_modulate_args)
INLAY_DEFAULTS(flux_config)
INLAY_DEFAULTS(flux_double_args)
INLAY_DEFAULTS(flux_generate_args)
INLAY_DEFAULTS(flux_model_config)
INLAY_DEFAULTS(flux_modulate_args)
INLAY_DEFAULTS(flux_pipeline_config)
INLAY_DEFAULTS(flux_single_args)
INLAY_DEFAULTS(flux_step_args)
INLAY_DEFAULTS(flux_text_args)
INLAY_DEFAULTS(flux_text_config)
INLAY_DEFAULTS(flux_text_model_config)
INLAY_DEFAULTS(flux_vae_args)
INLAY_DEFAULTS(flux_vae_config)
INLAY_DEFAULTS(flux_vae_model_config)
INLAY_DEFAULTS(ssb_config)
INLAY_DEFAULTS(ssb_forward_args)
INLAY_DEFAULTS(gdn_args)
INLAY_DEFAULTS(gdn_decode_norm_snap_args)
INLAY_DEFAULTS(gdn_delta_rule_args)
INLAY_DEFAULTS(gdn_verify_config)
INLAY_DEFAULTS(gdn_verify_fused_conv_kn_args)
INLAY_DEFAULTS(ssd_args)
INLAY_DEFAULTS(ssd_config)
INLAY_DEFAULTS(m3_args)
INLAY_DEFAULTS(m3_backward_args)
INLAY_DEFAULTS(m3_engine_config)
INLAY_DEFAULTS(m3_forward_args)
INLAY_DEFAULTS(m3_mixer_args)
INLAY_DEFAULTS(m3_mixer_config)
INLAY_DEFAULTS(m3_mixer_weights)
INLAY_DEFAULTS(m3_model_config)
INLAY_DEFAULTS(m3_sample_args)
INLAY_DEFAULTS(m3_shape)
INLAY_DEFAULTS(m3_state_args)
INLAY_DEFAULTS(m3_trainer_config)
INLAY_DEFAULTS(m3_update_args)
INLAY_DEFAULTS(lm_config)
INLAY_DEFAULTS(lm_draft_args)
INLAY_DEFAULTS(lm_forward_args)
INLAY_DEFAULTS(lm_model_config)
INLAY_DEFAULTS(lm_prompt)
INLAY_DEFAULTS(lm_sample_args)
INLAY_DEFAULTS(lm_slots_args)
INLAY_DEFAULTS(lm_turn)
INLAY_DEFAULTS(lm_verify_args)
#undef INLAY_DEFAULTS

// It first waits for a call that another thread is making on the handle, and that thread's later calls fail.
struct Destroy {
    template <class Type>
    void operator()(Type* handle) const noexcept {
        inlay_retire(handle);
        destroy(handle);
    }

   private:
    static void destroy(inlay_device* handle) noexcept { inlay_device_destroy(handle); }
    static void destroy(inlay_runtime* handle) noexcept { inlay_runtime_destroy(handle); }
    static void destroy(mbert_engine* handle) noexcept { mbert_destroy(handle); }
    static void destroy(mbert_model* handle) noexcept { mbert_model_destroy(handle); }
    static void destroy(flux_blocks* handle) noexcept { flux_blocks_destroy(handle); }
    static void destroy(flux_engine* handle) noexcept { flux_engine_destroy(handle); }
    static void destroy(flux_model* handle) noexcept { flux_model_destroy(handle); }
    static void destroy(flux_pipeline* handle) noexcept { flux_pipeline_destroy(handle); }
    static void destroy(flux_text_engine* handle) noexcept { flux_text_destroy(handle); }
    static void destroy(flux_text_model* handle) noexcept { flux_text_model_destroy(handle); }
    static void destroy(flux_vae_engine* handle) noexcept { flux_vae_destroy(handle); }
    static void destroy(flux_vae_model* handle) noexcept { flux_vae_model_destroy(handle); }
    static void destroy(ssb_engine* handle) noexcept { ssb_engine_destroy(handle); }
    static void destroy(gdn_verify_engine* handle) noexcept { gdn_verify_destroy(handle); }
    static void destroy(ssd_engine* handle) noexcept { ssd_destroy(handle); }
    static void destroy(m3_engine* handle) noexcept { m3_engine_destroy(handle); }
    static void destroy(m3_mixer* handle) noexcept { m3_mixer_destroy(handle); }
    static void destroy(m3_model* handle) noexcept { m3_model_destroy(handle); }
    static void destroy(m3_trainer* handle) noexcept { m3_trainer_destroy(handle); }
    static void destroy(lm_chat* handle) noexcept { lm_chat_destroy(handle); }
    static void destroy(lm_engine* handle) noexcept { lm_destroy(handle); }
    static void destroy(lm_model* handle) noexcept { lm_model_destroy(handle); }
};

// Declare a device before its memory, and memory before the engines that use it, so that they end in the opposite
// order, or else `share` them. Wait for an engine's queued work before it ends. Like any call, a destroy replaces the
// thread's last error.
template <class Type>
using Handle = std::unique_ptr<Type, Destroy>;

template <class Type>
Handle<Type> own(Type* handle) noexcept {
    return Handle<Type>(handle);
}

struct Free {
    inlay_device* device;
    void operator()(void* memory) const noexcept { inlay_free(device, memory); }
};
using Memory = std::unique_ptr<void, Free>;

// Empty on failure.
inline Memory allocate(inlay_device* device, size_t size) noexcept {
    return Memory(inlay_alloc(device, size), Free{device});
}

struct DestroyStream {
    inlay_device* device;
    void operator()(void* stream) const noexcept { inlay_stream_destroy(device, stream); }
};
using Stream = std::unique_ptr<void, DestroyStream>;

// Empty on the CPU, and on failure, which `inlay_last_status` tells apart.
inline Stream create_stream(inlay_device* device) noexcept {
    void* stream = nullptr;
    inlay_stream_create(device, &stream);
    return Stream(stream, DestroyStream{device});
}

// What a handle uses and does not own: its device, weights, workspace and slots, or the state of its callbacks.
using Needs = std::vector<std::shared_ptr<const void>>;

// Makes a `Handle`, `Memory` or `Stream` last as long as any copy of the result, and `needs` at least as long. So they
// can be dropped in any order and on any thread, and a thread that calls through its own copy makes no other wait.
template <class Type, class Deleter>
std::shared_ptr<Type> share(std::unique_ptr<Type, Deleter> owned, Needs needs = Needs()) {
    struct Whole {
        Needs needs;
        std::unique_ptr<Type, Deleter> owned;
    };
    // `make_shared` has static data.
    const std::shared_ptr<Whole> whole(new Whole{std::move(needs), std::move(owned)});
    return std::shared_ptr<Type>(whole, whole->owned.get());
}

namespace detail {
// No exception may cross the library's frames.
template <class Result, class Callback>
Result or_on_throw(Result failure, Callback callback) noexcept {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
    try {
        return callback();
    } catch (...) {
        return failure;
    }
#else
    return static_cast<void>(failure), callback();
#endif
}
}  // namespace detail

// The `cancel` of a model's config or of a text call, which any thread may set.
class Cancel {
   public:
    const int32_t* flag() const noexcept { return reinterpret_cast<const int32_t*>(&flag_); }
    void set() noexcept { flag_ = 1; }
    void clear() noexcept { flag_ = 0; }

   private:
    std::atomic<int32_t> flag_{0};
};

// Makes `report(done, total)` the `progress` of a model's config or of a text call. Throwing stops that call. This and
// the next two keep only the address of what they are given.
template <class Config, class Report>
void use_progress(Config& config, Report& report) noexcept {
    config.progress_user = const_cast<void*>(static_cast<const void*>(&report));
    config.progress = [](void* user, int64_t done, int64_t total) {
        return detail::or_on_throw<int32_t>(1, [&] { return (*static_cast<Report*>(user))(done, total), 0; });
    };
}

// One of the host's files, while it is open. Returning false or throwing fails the call, whose error names the file.
class File {
   public:
    virtual ~File() = default;
    virtual uint64_t size() = 0;
    // Each moves all the bytes.
    virtual bool read_at(uint64_t offset, void* bytes, size_t count) = 0;
    virtual bool write_at(uint64_t /*offset*/, const void* /*bytes*/, size_t /*count*/) { return false; }
    // Puts what was written in the place of any old file. Without this call, that is to be discarded.
    virtual bool commit() { return false; }
};

// Makes `open(path, for_writing)` the source of a runtime's files. It returns a `std::unique_ptr<File>`, which is empty
// for a folder or an absent file.
template <class Open>
void use_files(inlay_runtime_config& config, Open& open) noexcept {
    config.file_user = const_cast<void*>(static_cast<const void*>(&open));
    config.open_file = [](void* user, const char* path, int32_t for_writing, void** file, uint64_t* size) {
        return detail::or_on_throw<int32_t>(-1, [&]() -> int32_t {
            std::unique_ptr<File> opened = (*static_cast<Open*>(user))(path, for_writing != 0);
            if (!opened) return INLAY_FILE_NOT_FOUND;
            if (!for_writing) *size = opened->size();
            *file = opened.release();
            return 0;
        });
    };
    config.read_file = [](void*, void* file, uint64_t offset, void* bytes, uint64_t size) {
        const auto read = [&] { return static_cast<File*>(file)->read_at(offset, bytes, size); };
        return detail::or_on_throw(false, read) ? static_cast<int64_t>(size) : -1;
    };
    config.write_file = [](void*, void* file, uint64_t offset, const void* bytes, uint64_t size) {
        const auto write = [&] { return static_cast<File*>(file)->write_at(offset, bytes, size); };
        return detail::or_on_throw(false, write) ? static_cast<int64_t>(size) : -1;
    };
    config.close_file = [](void*, void* file, int32_t commit) -> int32_t {
        const std::unique_ptr<File> closing(static_cast<File*>(file));
        return detail::or_on_throw(false, [&] { return !commit || closing->commit(); }) ? 0 : -1;
    };
}

// Makes `parallel_for(count, body)` run a runtime's loops. It calls `body(index)` for each index below `count`, on any
// threads, and returns when all those calls have. It must not throw.
template <class ParallelFor>
void use_parallel_for(inlay_runtime_config& config, ParallelFor& parallel_for) noexcept {
    config.parallel_for_user = const_cast<void*>(static_cast<const void*>(&parallel_for));
    config.parallel_for = [](void* user, int32_t count, inlay_task task, void* data) noexcept {
        (*static_cast<ParallelFor*>(user))(count, [task, data](int32_t index) { task(data, index); });
    };
}

#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
class Error : public std::runtime_error {
   public:
    Error(inlay_status status, const char* message) : std::runtime_error(message), status_(status) {}
    inlay_status status() const noexcept { return status_; }

   private:
    inlay_status status_;
};

// Passes on the result of the call that this thread has just made, or throws its error. It is not for
// `ssb_workspace_size`, which keeps an earlier error.
template <class Result>
Result checked(Result result) {
    if (const int32_t status = inlay_last_status()) throw Error(static_cast<inlay_status>(status), inlay_last_error());
    return result;
}

// The same, for code in which `check` is not a macro, as it is in Unreal.
#pragma push_macro("check")
#undef check
template <class Result>
Result check(Result result) {
    return checked(std::move(result));
}
#pragma pop_macro("check")
#endif

}  // namespace inlay

#endif
