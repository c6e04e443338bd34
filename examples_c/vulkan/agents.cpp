// Steps 1,000 Mamba-3 agents in the middle of each Vulkan frame. Their senses and thoughts are in a Vulkan buffer, and
// a timeline semaphore orders the renderer's queue and the engine's stream, so the host waits for neither between
// them. The CPU device checks the thoughts.
//
//   vulkan_agents [--ordinary]
//
// It uses a CUDA-in-graphics context where the driver offers one, unless it is asked for an ordinary one.
#include <chrono>
#include <cmath>
#include <inlay.hpp>
#include <random>

#include "bridge.hpp"

constexpr int AGENTS = 1000, SENSES = 24, WIDTH = 128, FRAMES = 20;
// The GPU computes in BF16, and the CPU in F32. Thoughts that are a frame late differ by more than 1.
constexpr double TOLERANCE = 0.02;

struct Shared {
    float senses[AGENTS][SENSES];
    float thoughts[AGENTS][WIDTH];
};

// A model with its engine and the agents' states. All that CUDA-in-graphics asks of it is to name the context.
class Minds {
   public:
    Minds(inlay_device_kind kind, CUcontext context) {
        auto device_config = inlay::defaults<inlay_device_config>();
        device_config.device = kind, device_config.context = context;
        device_ = inlay::own(inlay::check(inlay_device_create(&device_config)));

        // A game would name a trained checkpoint in `path` instead.
        auto shape = inlay::defaults<m3_shape>();
        shape.hidden_size = WIDTH, shape.layers = 4, shape.head_size = 16, shape.state_size = 16;
        shape.input_size = SENSES;
        auto model_config = inlay::defaults<m3_model_config>();
        model_config.device = kind, model_config.context = context, model_config.shape = &shape;
        model_ = inlay::own(inlay::check(m3_model_open(&model_config)));
        const size_t weights_size = inlay::check(m3_model_weights_size(model_.get()));
        inlay::check(m3_model_load(model_.get(), allocate(weights_size), weights_size, nullptr));

        auto config = inlay::defaults<m3_engine_config>();
        config.model = model_.get(), config.max_sequences = AGENTS, config.step_only = 1;
        const size_t workspace_size = inlay::check(m3_engine_workspace_size(&config));
        engine_ = inlay::own(inlay::check(m3_engine_create(&config, allocate(workspace_size), workspace_size)));

        m3_model_info info;
        inlay::check(m3_model_get_info(model_.get(), &info, sizeof info));
        const std::vector<char> zeros(AGENTS * info.slot_size);
        states_ = static_cast<float*>(allocate(zeros.size()));
        inlay::check(inlay_copy_to_device(device_.get(), states_, zeros.data(), zeros.size(), nullptr));
    }

    void think(Shared* shared, CUstream stream) const {
        auto args = inlay::defaults<m3_args>();
        args.sequences = args.tokens = AGENTS, args.states = states_;
        args.features = shared->senses[0], args.hidden = shared->thoughts[0];
        inlay::check(m3_step(engine_.get(), &args, stream));
    }

   private:
    // The device frees it.
    void* allocate(size_t size) const { return inlay::check(inlay_alloc(device_.get(), size)); }

    inlay::Handle<inlay_device> device_;
    inlay::Handle<m3_model> model_;
    inlay::Handle<m3_engine> engine_;
    float* states_;
};

// Submit each signal before the wait for it.
static void run_frame(int frame, const Renderer& renderer, const Bridge& bridge, const Minds& minds) {
    const uint64_t sensed = 3 * frame + 1, thought = sensed + 1, drawn = thought + 1;
    renderer.write_inputs(sensed);
    bridge.wait(sensed);
    minds.think(static_cast<Shared*>(bridge.buffer), bridge.stream);
    bridge.signal(thought);
    renderer.read_outputs(drawn);
    renderer.wait_on_host(drawn);
}

static double relative_error(const Shared& found, const Shared& expected) {
    double errors = 0, squares = 0;
    for (int agent = 0; agent < AGENTS; ++agent) {
        for (int channel = 0; channel < WIDTH; ++channel) {
            errors += std::pow(found.thoughts[agent][channel] - expected.thoughts[agent][channel], 2);
            squares += std::pow(expected.thoughts[agent][channel], 2);
        }
    }
    return std::sqrt(errors / squares);
}

static void play(bool wants_graphics_context) {
    Renderer renderer(sizeof Shared::senses, sizeof Shared::thoughts);
    const Bridge bridge(renderer, wants_graphics_context);
    bridge.print_facts();
    const Minds minds(INLAY_DEVICE_CUDA, bridge.context), reference(INLAY_DEVICE_CPU, nullptr);

    Shared& seen = *static_cast<Shared*>(renderer.staging);
    const auto expected = std::make_unique<Shared>();
    std::mt19937 random;
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::vector<double> microseconds;
    double worst = 0;
    for (int frame = 0; frame < FRAMES; ++frame) {
        for (auto& senses : expected->senses) std::ranges::generate(senses, [&] { return uniform(random); });
        reference.think(expected.get(), nullptr);
        std::memcpy(seen.senses, expected->senses, sizeof seen.senses);

        const auto start = std::chrono::steady_clock::now();
        run_frame(frame, renderer, bridge, minds);
        const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
        microseconds.push_back(time.count());

        const double error = relative_error(seen, *expected);
        if (!(error < TOLERANCE))
            throw std::runtime_error("frame " + std::to_string(frame) + " is off by " + std::to_string(error));
        worst = std::max(worst, error);
    }
    CU(cuStreamSynchronize, bridge.stream);
    std::ranges::sort(microseconds);
    std::printf("%d frames match the CPU's within %.4f. The median took %.0f us\n", FRAMES, worst,
                microseconds[FRAMES / 2]);
}

int main(int argc, char** argv) try {
    play(!(argc > 1 && std::strcmp(argv[1], "--ordinary") == 0));
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
