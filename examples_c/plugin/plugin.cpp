// A game's plugin with two families in one graph: ModernBERT turns what each character hears into a vector, and a
// Mamba-3 backbone, which remembers, turns that into moods. It has its own CUDA context and one block of memory.
#include "plugin.h"

#include <algorithm>
#include <atomic>
#include <inlay.hpp>
#include <optional>
#include <thread>

#include "driver.hpp"

namespace {

using inlay::check;
using inlay::own;

constexpr int LINE_TOKENS = 32, TOKENS = CHARACTERS * LINE_TOKENS, THREADS = 2;

// Cuts aligned pieces from a block. Without a block it only counts.
struct Arena {
    uintptr_t base = 0;
    size_t used = 0;

    template <class Value>
    Value* take(size_t count) {
        const size_t start = used;
        used += (count * sizeof(Value) + 255) / 256 * 256;
        return reinterpret_cast<Value*>(base + start);
    }
};

// What a frame sends to the device, in one copy.
struct Inputs {
    int64_t offsets[CHARACTERS + 1];
    int32_t token_ids[TOKENS];
    uint8_t has_state[CHARACTERS];
};

class Minds {
   public:
    // Slow: it reads weights, and compiles the kernels that are not in the cache.
    Minds(const char* checkpoint, bool on_gpu) {
        if (on_gpu) context_ = driver::create_context();
        auto place = inlay::defaults<inlay_device_config>();
        place.device = on_gpu ? INLAY_DEVICE_CUDA : INLAY_DEVICE_CPU, place.context = context_.get();
        device_ = own(check(inlay_device_create(&place)));
        stream_ = check(inlay::create_stream(device_.get()));

        auto reader = inlay::defaults<mbert_model_config>();
        reader.folder = checkpoint, reader.device = place.device, reader.context = place.context;
        reader.max_threads = THREADS;
        const auto encoder = own(check(mbert_model_open(&reader)));
        mbert_model_info encoder_info;
        check(mbert_model_get_info(encoder.get(), &encoder_info, sizeof encoder_info));

        // A game would name a trained checkpoint in `path` instead.
        auto shape = inlay::defaults<m3_shape>();
        shape.hidden_size = 64, shape.layers = 2, shape.head_size = shape.state_size = 16;
        shape.input_size = encoder_info.dimension, shape.logits_size = MOODS;
        auto thinker = inlay::defaults<m3_model_config>();
        thinker.shape = &shape, thinker.device = place.device, thinker.context = place.context;
        thinker.max_threads = THREADS;
        const auto backbone = own(check(m3_model_open(&thinker)));
        m3_model_info backbone_info;
        check(m3_model_get_info(backbone.get(), &backbone_info, sizeof backbone_info));

        // With `portable`, the kernels fit beside a graphics API on any card.
        auto hearing = inlay::defaults<mbert_config>();
        hearing.model = encoder.get(), hearing.max_tokens = TOKENS, hearing.max_sequences = CHARACTERS;
        auto thinking = inlay::defaults<m3_engine_config>();
        thinking.model = backbone.get(), thinking.max_sequences = CHARACTERS, thinking.step_only = 1;
        hearing.portable = thinking.portable = 1, hearing.max_threads = thinking.max_threads = THREADS;

        // The two engines take turns on one stream, so they share a workspace.
        const size_t encoder_size = check(mbert_model_weights_size(encoder.get()));
        const size_t backbone_size = check(m3_model_weights_size(backbone.get()));
        const size_t workspace_size =
            std::max(check(mbert_workspace_size(&hearing)), check(m3_engine_workspace_size(&thinking)));
        char *encoder_weights, *backbone_weights, *workspace;
        const auto lay_out = [&](Arena arena) {
            encoder_weights = arena.take<char>(encoder_size), backbone_weights = arena.take<char>(backbone_size);
            workspace = arena.take<char>(workspace_size), inputs_ = arena.take<Inputs>(1);
            think_.features = hear_.pooled = arena.take<float>(CHARACTERS * encoder_info.dimension);
            think_.states = arena.take<float>(CHARACTERS * backbone_info.slot_size / sizeof(float));
            think_.logits = arena.take<float>(CHARACTERS * MOODS);
            return arena.used;
        };
        memory_ = check(inlay::allocate(device_.get(), lay_out({})));
        lay_out({reinterpret_cast<uintptr_t>(memory_.get())});
        hear_.token_ids = inputs_->token_ids, hear_.offsets = inputs_->offsets, think_.has_state = inputs_->has_state;
        hear_.tokens = TOKENS, hear_.sequences = think_.sequences = think_.tokens = CHARACTERS;

        check(mbert_model_load(encoder.get(), encoder_weights, encoder_size, stream_.get()));
        check(m3_model_load(backbone.get(), backbone_weights, backbone_size, stream_.get()));
        ears_ = own(check(mbert_create(&hearing, workspace, workspace_size)));
        brain_ = own(check(m3_engine_create(&thinking, workspace, workspace_size)));
        if (!context_) return;
        const driver::Entered entered(context_.get());
        graph_ = driver::capture(stream_.get(), [this] { enqueue(); });
    }

    void frame(const char* const heard[CHARACTERS], float moods[CHARACTERS][MOODS]) {
        Inputs inputs{};
        auto lines = inlay::defaults<mbert_text_args>();
        lines.texts = heard, lines.count = CHARACTERS, lines.max_length = LINE_TOKENS;
        check(mbert_tokenize(ears_.get(), &lines, inputs.token_ids, TOKENS, inputs.offsets));
        std::fill_n(inputs.has_state, CHARACTERS, remembers_);
        check(inlay_copy_to_device(device_.get(), inputs_, &inputs, sizeof inputs, stream_.get()));
        if (graph_) {
            const driver::Entered entered(context_.get());
            driver::call("cuGraphLaunch", graph_.get(), stream_.get());
        } else {
            enqueue();
        }
        remembers_ = true;
        // This waits. A renderer would read the moods on the GPU instead.
        check(inlay_copy_to_host(device_.get(), moods, think_.logits, CHARACTERS * sizeof *moods, stream_.get()));
    }

   private:
    void enqueue() {
        check(mbert_forward(ears_.get(), &hear_, stream_.get()));
        check(m3_step(brain_.get(), &think_, stream_.get()));
    }

    // They end from the last to the first: the graph, the engines, their memory, the context.
    driver::Object context_;
    inlay::Handle<inlay_device> device_;
    inlay::Stream stream_;
    inlay::Memory memory_;
    inlay::Handle<mbert_engine> ears_;
    inlay::Handle<m3_engine> brain_;
    driver::Object graph_;
    mbert_forward_args hear_ = inlay::defaults<mbert_forward_args>();
    m3_args think_ = inlay::defaults<m3_args>();
    Inputs* inputs_ = nullptr;
    bool remembers_ = false;
};

// No exception may reach the game.
class Instance {
   public:
    Instance(std::string checkpoint, bool on_gpu)
        : loader_([this, checkpoint, on_gpu] {
              attempt([&] { minds_.emplace(checkpoint.c_str(), on_gpu); });
              loaded_ = true;
          }) {}
    ~Instance() { loader_.join(); }

    Frame frame(const char* const heard[CHARACTERS], float moods[CHARACTERS][MOODS]) {
        if (!loaded_) return Frame::Loading;
        return minds_ && attempt([&] { minds_->frame(heard, moods); }) ? Frame::Done : Frame::Failed;
    }

    const char* error() const { return error_.c_str(); }

   private:
    template <class Work>
    bool attempt(Work work) {
        try {
            return work(), true;
        } catch (const std::exception& failure) {
            return error_ = failure.what(), false;
        }
    }

    std::optional<Minds> minds_;
    std::string error_;
    std::atomic<bool> loaded_{false};
    std::thread loader_;
};

constexpr Plugin PLUGIN = {
    [](const char* checkpoint, bool on_gpu) -> void* { return new Instance(checkpoint, on_gpu); },
    [](void* self, const char* const heard[], float moods[][MOODS]) {
        return static_cast<Instance*>(self)->frame(heard, moods);
    },
    [](void* self) { return static_cast<Instance*>(self)->error(); },
    [](void* self) { delete static_cast<Instance*>(self); },
};

}  // namespace

const Plugin* get_plugin() { return &PLUGIN; }
