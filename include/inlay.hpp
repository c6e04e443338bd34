// Inlay for C++11 and later: handles that destroy themselves, and structs that start with their defaults.
//
//   auto config = inlay::defaults<ssd_config>();
//   inlay::Handle<ssd_engine> engine = inlay::own(inlay::check(ssd_create(&config, workspace, size)));
//   inlay::check(ssd_prefill(engine.get(), &args, stream));
//
// The calls themselves are those of inlay.h. All but `check`, `checked` and `Error` also works without exceptions.
// Nothing here has static data, which could keep a plugin from being unloaded.
#ifndef INLAY_HPP
#define INLAY_HPP

#include <memory>
#include <stdexcept>
#include <utility>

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

struct Destroy {
    void operator()(inlay_device* handle) const noexcept { inlay_device_destroy(handle); }
    void operator()(inlay_runtime* handle) const noexcept { inlay_runtime_destroy(handle); }
    void operator()(mbert_engine* handle) const noexcept { mbert_destroy(handle); }
    void operator()(mbert_model* handle) const noexcept { mbert_model_destroy(handle); }
    void operator()(flux_blocks* handle) const noexcept { flux_blocks_destroy(handle); }
    void operator()(flux_engine* handle) const noexcept { flux_engine_destroy(handle); }
    void operator()(flux_model* handle) const noexcept { flux_model_destroy(handle); }
    void operator()(flux_pipeline* handle) const noexcept { flux_pipeline_destroy(handle); }
    void operator()(flux_text_engine* handle) const noexcept { flux_text_destroy(handle); }
    void operator()(flux_text_model* handle) const noexcept { flux_text_model_destroy(handle); }
    void operator()(flux_vae_engine* handle) const noexcept { flux_vae_destroy(handle); }
    void operator()(flux_vae_model* handle) const noexcept { flux_vae_model_destroy(handle); }
    void operator()(ssb_engine* handle) const noexcept { ssb_engine_destroy(handle); }
    void operator()(gdn_verify_engine* handle) const noexcept { gdn_verify_destroy(handle); }
    void operator()(ssd_engine* handle) const noexcept { ssd_destroy(handle); }
    void operator()(m3_engine* handle) const noexcept { m3_engine_destroy(handle); }
    void operator()(m3_mixer* handle) const noexcept { m3_mixer_destroy(handle); }
    void operator()(m3_model* handle) const noexcept { m3_model_destroy(handle); }
    void operator()(m3_trainer* handle) const noexcept { m3_trainer_destroy(handle); }
    void operator()(lm_chat* handle) const noexcept { lm_chat_destroy(handle); }
    void operator()(lm_engine* handle) const noexcept { lm_destroy(handle); }
    void operator()(lm_model* handle) const noexcept { lm_model_destroy(handle); }
};

// Declare a device before its memory, and memory before the engines that use it, so that they end in the opposite
// order. Wait for an engine's queued work before it ends. Like any call, a destroy replaces the thread's last error.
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
