#include "jobs.hpp"

#include <cfenv>
#include <cstring>
#include <filesystem>
#include <inlay.hpp>
#include <random>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace {

using inlay::check;
using inlay::defaults;
using inlay::Handle;
using inlay::own;

constexpr int TOKENS = 40;

class Base : public Job {
   protected:
    explicit Base(const Place& place) : place_(place) {
        const auto config = placed<inlay_device_config>();
        device_ = own(check(inlay_device_create(&config)));
        stream_ = check(inlay::create_stream(device_.get()));
        fresh_ = static_cast<uint8_t*>(upload(std::string(8, 0)));
    }

    template <class Config>
    Config placed() const {
        auto config = defaults<Config>();
        config.device = place_.context ? INLAY_DEVICE_CUDA : INLAY_DEVICE_CPU, config.context = place_.context;
        if constexpr (!std::is_same_v<Config, inlay_device_config>) config.runtime = place_.runtime;
        return config;
    }

    template <class Config, class Engine>
    Handle<Engine> start(Config config, size_t (*size_of)(const Config*),
                         Engine* (*create)(const Config*, void*, size_t)) {
        config.runtime = place_.runtime, config.max_threads = place_.max_threads;
        if constexpr (!std::is_same_v<Config, flux_config> && !std::is_same_v<Config, flux_vae_config> &&
                      !std::is_same_v<Config, flux_pipeline_config>)
            config.max_tokens = TOKENS;
        const size_t size = check(size_of(&config));
        return own(check(create(&config, allocate(size), size)));
    }

    template <class Model>
    void load(Model* model, size_t (*size_of)(const Model*), int32_t (*fill)(Model*, void*, size_t, void*)) {
        const size_t size = check(size_of(model));
        check(fill(model, allocate(size), size, stream()));
    }

    void* allocate(size_t size) { return check(inlay_alloc(device_.get(), size)); }

    void* upload(std::string_view bytes) {
        void* memory = allocate(bytes.size());
        check(inlay_copy_to_device(device_.get(), memory, bytes.data(), bytes.size(), stream()));
        return memory;
    }

    template <class T>
    T* upload(const std::vector<T>& values) {
        return static_cast<T*>(upload({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)}));
    }

    int32_t* token_ids(int vocabulary = 100) {
        std::vector<int32_t> ids(TOKENS);
        for (auto& id : ids) id = generator_() % vocabulary;
        return upload(ids);
    }

    // Of 4 bytes each for f32, and 2 for bf16.
    float* random(size_t count, size_t width, float low = -1, float high = 1) {
        std::string bytes(count * width, 0);
        // The same numbers in any floating-point mode.
        std::fenv_t hosts;
        std::fegetenv(&hosts), std::fesetenv(FE_DFL_ENV);
        for (size_t i = 0; i < count; ++i) {
            const float value = std::uniform_real_distribution(low, high)(generator_);
            std::memcpy(&bytes[i * width], reinterpret_cast<const char*>(&value + 1) - width, width);
        }
        std::fesetenv(&hosts);
        return static_cast<float*>(upload(bytes));
    }

    float* output(size_t size) { return static_cast<float*>(upload(std::string(size, 0))); }

    uint64_t hash(const void* results, size_t size) {
        std::string bytes(size, 0);
        check(inlay_copy_to_host(device_.get(), bytes.data(), results, size, stream()));
        return hash(bytes);
    }

    static uint64_t hash(std::string_view bytes) {
        return bytes.find_first_not_of('\0') == bytes.npos ? 0 : std::hash<std::string_view>()(bytes);
    }

    void* stream() const { return stream_.get(); }

    template <class Engine, class Args, class Call>
    void prefill_and_step(Engine* engine, Args args, Call prefill, Call step) {
        args.tokens = TOKENS, args.has_state = fresh_;
        check(prefill(engine, &args, stream()));
        args.tokens = 1, args.has_state = nullptr;
        check(step(engine, &args, stream()));
    }

   private:
    // As `has_state`, it starts sequences from zero.
    const uint8_t* fresh_;
    Place place_;
    std::minstd_rand generator_;
    Handle<inlay_device> device_;
    inlay::Stream stream_;
};

class ModernBert : public Base {
    std::vector<float> vectors_;

   protected:
    Handle<mbert_engine> engine_;
    mbert_model_info info_;

   public:
    explicit ModernBert(const Place& place) : Base(place) {
        auto model_config = placed<mbert_model_config>();
        model_config.folder = place.checkpoint;
        const auto model = own(check(mbert_model_open(&model_config)));
        check(mbert_model_get_info(model.get(), &info_, sizeof info_));
        load(model.get(), mbert_model_weights_size, mbert_model_load);
        auto config = defaults<mbert_config>();
        config.model = model.get();
        engine_ = start(config, mbert_workspace_size, mbert_create);
        vectors_.resize(2 * info_.dimension);
    }

    void compute() override {
        const char* texts[] = {"The tide follows the Moon.", "Größe: 12 km"};
        auto args = defaults<mbert_text_args>();
        args.texts = texts, args.count = 2;
        check(mbert_embed(engine_.get(), &args, vectors_.data(), vectors_.size(), stream()));
    }

    uint64_t digest() override {
        return hash({reinterpret_cast<const char*>(vectors_.data()), vectors_.size() * sizeof(float)});
    }
};

class ModernBertOfIds : public ModernBert {
    mbert_forward_args args_ = defaults<mbert_forward_args>();

   public:
    explicit ModernBertOfIds(const Place& place) : ModernBert(place) {
        args_.token_ids = token_ids(), args_.tokens = TOKENS;
        args_.offsets = upload(std::vector<int64_t>{0, 2, 5, TOKENS}), args_.sequences = 3;
        args_.pooled = output(3 * info_.dimension * 4);
    }

    void compute() override { check(mbert_forward(engine_.get(), &args_, stream())); }

    uint64_t digest() override { return hash(args_.pooled, 3 * info_.dimension * 4); }
};

// Two sequences are prefilled, and each draws a token, decodes it, and verifies drafts after the next.
class LanguageModel : public Base {
    static constexpr int SEQUENCES = 2, WINDOW = 3;
    Handle<lm_engine> engine_;
    size_t logits_size_;
    lm_slots_args reset_ = defaults<lm_slots_args>();
    lm_forward_args prefill_ = defaults<lm_forward_args>(), decode_ = prefill_;
    lm_sample_args sample_ = defaults<lm_sample_args>();
    lm_draft_args draft_ = defaults<lm_draft_args>();
    lm_verify_args verify_ = defaults<lm_verify_args>();

   public:
    explicit LanguageModel(const Place& place) : Base(place) {
        auto model_config = placed<lm_model_config>();
        model_config.folder = place.checkpoint;
        model_config.load_tokenizer = 0;
        const auto model = own(check(lm_model_open(&model_config)));
        lm_model_info info;
        check(lm_model_get_info(model.get(), &info, sizeof info));
        load(model.get(), lm_model_weights_size, lm_model_load);
        auto config = defaults<lm_config>();
        config.model = model.get(), config.max_sequences = SEQUENCES, config.max_context = 64;
        config.max_window = WINDOW;
        engine_ = start(config, lm_workspace_size, lm_create);

        void* slots = allocate(SEQUENCES * check(lm_slot_size(&config)));
        const int32_t* slot_ids = upload(std::vector<int32_t>{0, 1});
        const auto of_slots = [&](auto&... args) {
            ((args.slots = slots, args.slot_ids = slot_ids, args.slot_count = args.sequences = SEQUENCES), ...);
        };
        of_slots(reset_, prefill_, decode_, sample_, draft_, verify_);
        const auto ids = [&](int each) { return upload(std::vector<int32_t>(SEQUENCES * each)); };
        prefill_.token_ids = token_ids(), prefill_.tokens = TOKENS;
        prefill_.offsets = upload(std::vector<int32_t>{0, 9, TOKENS});
        logits_size_ = SEQUENCES * info.vocabulary_size * 4;
        sample_.logits = prefill_.logits = decode_.logits = output(logits_size_);
        verify_.sampling = sample_.sampling =
            upload(std::vector(SEQUENCES, lm_sampling{7, 1, 20, 0.9f, 0, 0, 1, 0, 0}));
        decode_.token_ids = draft_.token_ids = sample_.token_ids = verify_.token_ids = ids(1);
        draft_.window = verify_.window = WINDOW, verify_.drafts = draft_.drafts = ids(WINDOW - 1);
        verify_.emitted = ids(WINDOW), verify_.counts = ids(1);
    }

    void compute() override {
        check(lm_reset(engine_.get(), &reset_, stream()));
        check(lm_prefill(engine_.get(), &prefill_, stream()));
        check(lm_sample(engine_.get(), &sample_, stream()));
        check(lm_draft(engine_.get(), &draft_, stream()));
        check(lm_verify(engine_.get(), &verify_, stream()));
        check(lm_decode(engine_.get(), &decode_, stream()));
    }

    uint64_t digest() override { return hash(decode_.logits, logits_size_); }
};

// The second turn finds the first one's tokens already read.
class Chat : public Base {
    Handle<lm_chat> chat_;
    std::string replies_;

   public:
    explicit Chat(const Place& place) : Base(place) {
        auto model_config = placed<lm_model_config>();
        model_config.folder = place.checkpoint;
        const auto model = own(check(lm_model_open(&model_config)));
        load(model.get(), lm_model_weights_size, lm_model_load);
        auto config = defaults<lm_config>();
        config.model = model.get(), config.max_sequences = 1, config.max_context = 256;
        chat_ = start(config, lm_chat_memory_size, lm_chat_create);
    }

    void compute() override {
        const lm_message messages[] = {{"user", "Why tides?"}, {"assistant", "The Moon."}, {"user", "And then?"}};
        auto prompt = defaults<lm_prompt>();
        auto turn = defaults<lm_turn>();
        prompt.messages = messages, turn.max_new_tokens = 4, turn.temperature = 0;
        replies_.clear();
        for (const int count : {1, 3}) {
            prompt.message_count = count;
            check(lm_chat_begin(chat_.get(), 0, &prompt, &turn));
            lm_reply reply;
            do check(lm_chat_wait(chat_.get(), 0, &reply, sizeof reply, stream()));
            while (reply.end == LM_END_NOT_YET);
            replies_.append(reinterpret_cast<const char*>(reply.token_ids), reply.token_count * sizeof(int32_t));
        }
    }

    uint64_t digest() override { return hash(replies_); }
};

class WholeFlux : public Base {
    static constexpr int SIDE = 8, IMAGE = SIDE * SIDE / 4, TEXT = 8;
    Handle<flux_engine> engine_;
    flux_model_info info_;
    const float sigmas_[3] = {1, 0.5f, 0};
    flux_modulate_args modulate_ = defaults<flux_modulate_args>();
    flux_step_args step_ = defaults<flux_step_args>();

   public:
    explicit WholeFlux(const Place& place) : Base(place) {
        auto model_config = placed<flux_model_config>();
        model_config.path = place.checkpoint;
        const auto model = own(check(flux_model_open(&model_config)));
        check(flux_model_get_info(model.get(), &info_, sizeof info_));
        load(model.get(), flux_model_weights_size, flux_model_load);
        auto config = defaults<flux_config>();
        config.model = model.get(), config.max_image_tokens = IMAGE, config.max_text_tokens = TEXT;
        engine_ = start(config, flux_engine_workspace_size, flux_engine_create);
        step_.steps = modulate_.steps = 2, step_.sigmas = modulate_.sigmas = sigmas_;
        modulate_.pooled = random(info_.pooled_size, 4);
        step_.modulations = modulate_.out = output(2 * check(flux_engine_modulations_size(&config)));
        step_.height = step_.width = SIDE, step_.text_length = TEXT, step_.text = random(TEXT * info_.text_size, 4);
        step_.latent = random(IMAGE * info_.output_size, 4), step_.out = output(IMAGE * info_.output_size * 4);
    }

    void compute() override {
        check(flux_engine_modulate(engine_.get(), &modulate_, stream()));
        check(flux_engine_step(engine_.get(), &step_, stream()));
        check(flux_engine_sample(engine_.get(), &step_, stream()));
    }

    uint64_t digest() override { return hash(step_.out, IMAGE * info_.output_size * 4); }
};

class FluxText : public Base {
    Handle<flux_text_engine> engine_;
    size_t size_;
    flux_text_args args_ = defaults<flux_text_args>();

   public:
    FluxText(const Place& place, flux_text_encoder encoder) : Base(place) {
        auto model_config = placed<flux_text_model_config>();
        model_config.path = place.checkpoint, model_config.encoder = encoder, model_config.load_tokenizer = 0;
        const auto model = own(check(flux_text_model_open(&model_config)));
        flux_text_model_info info;
        check(flux_text_model_get_info(model.get(), &info, sizeof info));
        load(model.get(), flux_text_model_weights_size, flux_text_model_load);
        auto config = defaults<flux_text_config>();
        config.model = model.get();
        engine_ = start(config, flux_text_workspace_size, flux_text_create);
        args_.tokens = TOKENS, args_.token_ids = token_ids(info.vocabulary_size);
        args_.hidden_states = output(size_ = TOKENS * info.hidden_size * 4);
        if (encoder == FLUX_TEXT_ENCODER_CLIP) args_.pooled = output(info.hidden_size * 4);
    }

    void compute() override { check(flux_text_forward(engine_.get(), &args_, stream())); }

    uint64_t digest() override { return hash(args_.hidden_states, size_); }
};

class FluxVae : public Base {
    static constexpr int SIDE = 2;
    Handle<flux_vae_engine> engine_;
    size_t size_;
    flux_vae_args args_ = defaults<flux_vae_args>();

   public:
    explicit FluxVae(const Place& place) : Base(place) {
        auto model_config = placed<flux_vae_model_config>();
        model_config.path = place.checkpoint;
        const auto model = own(check(flux_vae_model_open(&model_config)));
        flux_vae_model_info info;
        check(flux_vae_model_get_info(model.get(), &info, sizeof info));
        load(model.get(), flux_vae_model_weights_size, flux_vae_model_load);
        auto config = defaults<flux_vae_config>();
        config.model = model.get(), config.max_latent_pixels = SIDE * SIDE;
        engine_ = start(config, flux_vae_workspace_size, flux_vae_create);
        args_.height = args_.width = SIDE, args_.latent = random(SIDE * SIDE * info.latent_channels, 4);
        args_.values = output(size_ = SIDE * SIDE * info.scale * info.scale * 3 * 4);
    }

    void compute() override { check(flux_vae_forward(engine_.get(), &args_, stream())); }

    uint64_t digest() override { return hash(args_.values, size_); }
};

// Each image loads the four parts in turn.
class FluxPipeline : public Base {
    static constexpr int SIDE = 16, STEPS = 2;
    Handle<flux_pipeline> pipeline_;
    std::string pixels_ = std::string(SIDE * SIDE * 3, 0);

    template <class Config>
    Config part(const Place& place) const {
        auto config = placed<Config>();
        config.path = place.checkpoint;
        return config;
    }

   public:
    explicit FluxPipeline(const Place& place) : Base(place) {
        auto clip_config = part<flux_text_model_config>(place), t5_config = clip_config;
        clip_config.encoder = FLUX_TEXT_ENCODER_CLIP, t5_config.encoder = FLUX_TEXT_ENCODER_T5;
        const auto transformer_config = part<flux_model_config>(place);
        const auto vae_config = part<flux_vae_model_config>(place);
        const auto clip = own(check(flux_text_model_open(&clip_config)));
        const auto t5 = own(check(flux_text_model_open(&t5_config)));
        const auto transformer = own(check(flux_model_open(&transformer_config)));
        const auto vae = own(check(flux_vae_model_open(&vae_config)));
        auto config = defaults<flux_pipeline_config>();
        config.clip = clip.get(), config.t5 = t5.get(), config.transformer = transformer.get(), config.vae = vae.get();
        config.max_pixels = SIDE * SIDE, config.max_text_tokens = TOKENS, config.max_steps = STEPS;
        config.load_in_turn = 1;
        pipeline_ = start(config, flux_pipeline_workspace_size, flux_pipeline_create);
    }

    void compute() override {
        auto args = defaults<flux_generate_args>();
        args.prompt = "The tide", args.width = args.height = SIDE, args.steps = STEPS, args.text_length = TOKENS;
        args.pixels = reinterpret_cast<uint8_t*>(pixels_.data());
        check(flux_pipeline_generate(pipeline_.get(), &args, stream()));
    }

    uint64_t digest() override { return hash(pixels_); }
};

class Flux : public Base {
    static constexpr int HIDDEN = 128, MLP = 128;
    Handle<ssb_engine> engine_;
    ssb_forward_args args_ = defaults<ssb_forward_args>();

   public:
    explicit Flux(const Place& place) : Base(place) {
        auto config = placed<ssb_config>();
        config.heads = 1, config.mlp_size = MLP;
        engine_ = start(config, ssb_engine_workspace_size, ssb_engine_create);
        args_.modulation_weight = args_.linear1_weight = args_.linear2_weight =
            random((3 * HIDDEN + MLP) * HIDDEN, 2, -0.1f, 0.1f);
        args_.modulation_bias = args_.linear1_bias = args_.linear2_bias = random(3 * HIDDEN + MLP, 2);
        args_.query_norm = args_.key_norm = args_.vec = random(HIDDEN, 2);
        args_.length = TOKENS, args_.positions = random(TOKENS * 128, 4), args_.x = random(TOKENS * HIDDEN, 2);
        args_.out = output(TOKENS * HIDDEN * 2);
    }

    void compute() override { check(ssb_engine_forward(engine_.get(), &args_, stream())); }

    uint64_t digest() override { return hash(args_.out, TOKENS * HIDDEN * 2); }
};

class DeltaNet : public Base {
    static constexpr int HEADS = 2, SIZE = 64, VALUES = HEADS * SIZE, CHANNELS = 2 * SIZE + VALUES;
    Handle<gdn_verify_engine> engine_;
    gdn_args args_ = defaults<gdn_args>();

   public:
    explicit DeltaNet(const Place& place) : Base(place) {
        auto config = placed<gdn_verify_config>();
        config.key_heads = 1, config.value_heads = HEADS, config.key_size = config.value_size = SIZE;
        engine_ = start(config, gdn_verify_workspace_size, gdn_verify_create);
        args_.qkv = args_.z = args_.a = args_.b = args_.conv_weight = args_.norm_weight = random(TOKENS * CHANNELS, 2);
        args_.qkv_stride = args_.z_stride = args_.a_stride = args_.b_stride = CHANNELS;
        args_.sequences = 1, args_.a_log = args_.dt_bias = random(HEADS, 4, -2, -1);
        args_.states = allocate(VALUES * SIZE * 4), args_.conv_states = allocate(CHANNELS * 3 * 2);
        args_.out = output(TOKENS * VALUES * 2);
    }

    void compute() override { prefill_and_step(engine_.get(), args_, gdn_prefill, gdn_decode); }

    uint64_t digest() override { return hash(args_.out, TOKENS * VALUES * 2); }
};

class Mamba2 : public Base {
    static constexpr int HEADS = 2, WIDTH = HEADS * 64, STATE = 128;
    Handle<ssd_engine> engine_;
    ssd_args args_ = defaults<ssd_args>();

   public:
    explicit Mamba2(const Place& place) : Base(place) {
        auto config = placed<ssd_config>();
        config.heads = HEADS;
        engine_ = start(config, ssd_workspace_size, ssd_create);
        args_.x = random(TOKENS * WIDTH, 2), args_.b = args_.c = random(TOKENS * STATE, 2);
        args_.sequences = 1, args_.dt = random(TOKENS * HEADS, 2), args_.a = random(HEADS, 4);
        args_.states = allocate(WIDTH * STATE * 4), args_.out = output(TOKENS * WIDTH * 2);
    }

    void compute() override { prefill_and_step(engine_.get(), args_, ssd_prefill, ssd_decode); }

    uint64_t digest() override { return hash(args_.out, TOKENS * WIDTH * 2); }
};

class Mamba3Base : public Base {
   protected:
    static constexpr int HIDDEN = 32;
    Handle<m3_model> model_;
    m3_model_info info_;

    explicit Mamba3Base(const Place& place) : Base(place) {
        auto shape = defaults<m3_shape>();
        shape.hidden_size = HIDDEN, shape.head_size = shape.state_size = 16;
        auto config = placed<m3_model_config>();
        config.shape = &shape;
        model_ = own(check(m3_model_open(&config)));
        check(m3_model_get_info(model_.get(), &info_, sizeof info_));
    }
};

class Mamba3 : public Mamba3Base {
    Handle<m3_engine> engine_;
    m3_args args_ = defaults<m3_args>();

   public:
    explicit Mamba3(const Place& place) : Mamba3Base(place) {
        load(model_.get(), m3_model_weights_size, m3_model_load);
        auto config = defaults<m3_engine_config>();
        config.model = model_.get(), config.max_sequences = 1;
        engine_ = start(config, m3_engine_workspace_size, m3_engine_create);
        args_.sequences = 1, args_.features = random(TOKENS * HIDDEN, 4), args_.hidden = output(TOKENS * HIDDEN * 4);
        args_.states = static_cast<float*>(allocate(info_.slot_size));
    }

    void compute() override { prefill_and_step(engine_.get(), args_, m3_prefill, m3_step); }

    uint64_t digest() override { return hash(args_.hidden, TOKENS * HIDDEN * 4); }
};

class Mamba3Training : public Mamba3Base {
    Handle<m3_trainer> trainer_;
    m3_forward_args forward_ = defaults<m3_forward_args>();
    m3_backward_args backward_ = defaults<m3_backward_args>();
    // Unless it is empty, each step is saved there and resumed.
    std::string path_;

   public:
    Mamba3Training(const Place& place, std::string path) : Mamba3Base(place), path_(path) {
        auto config = defaults<m3_trainer_config>();
        config.model = model_.get(), config.max_tokens = TOKENS, config.max_sequences = 1;
        config.parameters = allocate(config.parameters_size = check(m3_trainer_parameters_size(&config)));
        config.activations = allocate(config.activations_size = check(m3_trainer_activations_size(&config)));
        config.gradients = output(config.gradients_size = check(m3_trainer_gradients_size(&config)));
        trainer_ = start(config, m3_trainer_workspace_size, m3_trainer_create);
        forward_.sequences = 1, forward_.tokens = TOKENS, forward_.features = random(TOKENS * HIDDEN, 4);
        backward_.target_values = random(TOKENS * HIDDEN, 4), backward_.feature_gradient = output(TOKENS * HIDDEN * 4);
    }

    // The second step's gradient depends on the first one's update.
    void compute() override {
        const auto update = defaults<m3_update_args>();
        check(m3_trainer_initialize(trainer_.get(), stream()));
        for (int step = 0; step < 2; ++step) {
            check(m3_trainer_forward(trainer_.get(), &forward_, stream()));
            check(m3_trainer_backward(trainer_.get(), &backward_, stream()));
            check(m3_trainer_update(trainer_.get(), &update, stream()));
            if (path_.empty()) continue;
            check(m3_trainer_save(trainer_.get(), path_.c_str(), 0, stream()));
            check(m3_trainer_resume(trainer_.get(), path_.c_str(), stream()));
        }
    }

    uint64_t digest() override { return hash(backward_.feature_gradient, TOKENS * HIDDEN * 4); }
};

}  // namespace

Job* create_job(const char* family, const Place& place) {
    const std::string_view name = family;
    if (name == "mbert") return new ModernBert(place);
    if (name == "mbert-ids") return new ModernBertOfIds(place);
    if (name == "lm") return new LanguageModel(place);
    if (name == "chat") return new Chat(place);
    if (name == "flux-pipeline") return new FluxPipeline(place);
    if (name == "flux-model") return new WholeFlux(place);
    if (name == "flux-clip") return new FluxText(place, FLUX_TEXT_ENCODER_CLIP);
    if (name == "flux-t5") return new FluxText(place, FLUX_TEXT_ENCODER_T5);
    if (name == "flux-vae") return new FluxVae(place);
    if (name == "flux") return new Flux(place);
    if (name == "gdn") return new DeltaNet(place);
    if (name == "ssd") return new Mamba2(place);
    if (name == "m3") return new Mamba3(place);
    if (name == "m3-trainer") return new Mamba3Training(place, "");
    if (name == "m3-saves") return new Mamba3Training(place, std::filesystem::temp_directory_path() / "saved");
    throw std::invalid_argument("there is no such family");
}
