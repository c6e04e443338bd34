// inlay.hpp's handles while another thread uses them, and its callbacks.
//
//   owners SCENE MODERNBERT_FOLDER
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <inlay.hpp>
#include <map>
#include <string>
#include <thread>

#define EXPECT(condition) \
    ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)))

namespace {

using inlay::check;
using inlay::defaults;
using inlay::own;
using inlay::share;
using Vectors = std::vector<float>;

const char* folder;
constexpr int TEXTS = 12;

void wait_for(const std::atomic<bool>& flag) {
    while (!flag) std::this_thread::yield();
}

inlay::Handle<inlay_device> open_cpu() {
    auto config = defaults<inlay_device_config>();
    config.device = INLAY_DEVICE_CPU;
    return own(check(inlay_device_create(&config)));
}

mbert_model_config source(const inlay_runtime* runtime = nullptr) {
    auto config = defaults<mbert_model_config>();
    config.folder = folder, config.device = INLAY_DEVICE_CPU, config.runtime = runtime;
    return config;
}

// In the order that the header asks for. Each text is a batch.
struct Encoder {
    inlay::Handle<inlay_device> device = open_cpu();
    inlay::Memory weights, workspace;
    inlay::Handle<mbert_engine> engine;
    size_t values;

    explicit Encoder(const mbert_model_config& from = source()) {
        const auto model = own(check(mbert_model_open(&from)));
        mbert_model_info info;
        check(mbert_model_get_info(model.get(), &info, sizeof info));
        values = TEXTS * info.dimension;
        auto config = defaults<mbert_config>();
        config.model = model.get(), config.runtime = from.runtime, config.max_tokens = 64, config.max_sequences = 1;
        const size_t weights_size = mbert_model_weights_size(model.get()), size = mbert_workspace_size(&config);
        weights = inlay::allocate(device.get(), weights_size), workspace = inlay::allocate(device.get(), size);
        check(mbert_model_load(model.get(), weights.get(), weights_size, nullptr));
        engine = own(check(mbert_create(&config, workspace.get(), size)));
    }
};

// Empty if the call fails.
template <class Report>
Vectors embed(mbert_engine* engine, size_t values, Report report, const int32_t* cancel = nullptr) {
    const std::vector<const char*> texts(TEXTS, "The tide follows the Moon, and the Moon follows the Earth.");
    auto args = defaults<mbert_text_args>();
    args.texts = texts.data(), args.count = TEXTS, args.cancel = cancel;
    inlay::use_progress(args, report);
    Vectors vectors(values);
    return mbert_embed(engine, &args, vectors.data(), values, nullptr) == 0 ? vectors : Vectors();
}

Vectors embed(const Encoder& encoder) {
    const Vectors vectors = embed(encoder.engine.get(), encoder.values, [](int64_t, int64_t) {});
    EXPECT(!vectors.empty());
    return vectors;
}

// Files in memory, and behind them the disk.
struct Archive {
    std::map<std::string, std::string> saved;
    int open_files = 0;
    bool is_damaged = false;

    struct Entry : inlay::File {
        Archive& archive;
        std::string path, data;

        Entry(Archive& archive, std::string path, std::string data) : archive(archive), path(path), data(data) {
            ++archive.open_files;
        }
        ~Entry() override { --archive.open_files; }
        uint64_t size() override { return data.size(); }
        bool read_at(uint64_t offset, void* bytes, size_t count) override {
            if (archive.is_damaged) throw std::runtime_error("a bad sector");
            return data.copy(static_cast<char*>(bytes), count, offset) == count;
        }
        bool write_at(uint64_t offset, const void* bytes, size_t count) override {
            data.replace(offset, count, static_cast<const char*>(bytes), count);
            return !archive.is_damaged;
        }
        bool commit() override { return archive.saved[path] = data, true; }
    };

    std::unique_ptr<inlay::File> operator()(const char* path, bool for_writing) {
        std::string data;
        if (saved.count(path) && !for_writing) {
            data = saved[path];
        } else if (!for_writing) {
            // Reading a folder fails.
            std::ifstream file(path, std::ios::binary);
            for (char piece[4096]; file.read(piece, sizeof piece).gcount();) data.append(piece, file.gcount());
            if (data.empty()) return nullptr;
        }
        return std::make_unique<Entry>(*this, path, data);
    }
};

inlay::Handle<inlay_runtime> runtime_on(Archive& archive) {
    auto config = defaults<inlay_runtime_config>();
    inlay::use_files(config, archive);
    return own(check(inlay_runtime_create(&config)));
}

void drop_during_call() {
    auto encoder = std::make_unique<Encoder>();
    const Vectors expected = embed(*encoder);
    std::atomic<bool> has_begun{false}, is_dropped{false};
    std::thread caller([&, engine = encoder->engine.get(), values = encoder->values] {
        const auto dawdle = [&](int64_t, int64_t) {
            has_begun = true;
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
            EXPECT(!is_dropped);
        };
        EXPECT(embed(engine, values, dawdle) == expected);
        wait_for(is_dropped);
        EXPECT(embed(engine, values, dawdle).empty() && inlay_last_status() == INLAY_STATUS_INVALID_HANDLE);
    });
    wait_for(has_begun);
    encoder.reset();
    is_dropped = true;
    caller.join();
}

// The engine is hardly ever free, and the drop must still get its turn.
void drop_during_loop() {
    for (int round = 0; round < 5; ++round) {
        auto encoder = std::make_unique<Encoder>();
        const Vectors expected = embed(*encoder);
        std::atomic<bool> has_begun{false};
        std::thread caller([&, engine = encoder->engine.get(), values = encoder->values] {
            const auto announce = [&](int64_t, int64_t) { has_begun = true; };
            for (Vectors vectors; !(vectors = embed(engine, values, announce)).empty();) EXPECT(vectors == expected);
            EXPECT(inlay_last_status() == INLAY_STATUS_INVALID_HANDLE);
        });
        wait_for(has_begun);
        encoder.reset();
        caller.join();
    }
}

void drop_shared() {
    auto archive = std::make_shared<Archive>();
    auto runtime = share(runtime_on(*archive), {archive});
    Encoder encoder(source(runtime.get()));
    const Vectors expected = embed(encoder);
    auto device = share(std::move(encoder.device));
    auto weights = share(std::move(encoder.weights), {device});
    auto workspace = share(std::move(encoder.workspace), {device});
    auto engine = share(std::move(encoder.engine), {runtime, weights, workspace});
    const std::weak_ptr<void> needs[] = {archive, runtime, device, weights, workspace};
    const auto count_ended = [&] {
        return std::count_if(needs, needs + 5, [](const auto& need) { return need.expired(); });
    };

    std::atomic<bool> has_begun{false}, is_dropped{false};
    std::thread caller([&, engine] {
        const auto stay = [&](int64_t, int64_t) { has_begun = true, wait_for(is_dropped); };
        EXPECT(embed(engine.get(), encoder.values, stay) == expected);
    });
    wait_for(has_begun);
    archive.reset(), runtime.reset(), device.reset(), weights.reset(), workspace.reset(), engine.reset();
    EXPECT(count_ended() == 0);
    is_dropped = true;
    caller.join();
    EXPECT(count_ended() == 5);
}

void retire_in_callback() {
    const Encoder encoder;
    const auto retire = [&](int64_t, int64_t) {
        EXPECT(inlay_retire(encoder.engine.get()) == -1 && inlay_last_status() == INLAY_STATUS_BUSY);
    };
    const Vectors first = embed(encoder.engine.get(), encoder.values, retire);
    EXPECT(first == embed(encoder));
}

template <class Work>
void expect_error(inlay_status status, const char* word, Work work) {
    try {
        work();
    } catch (const inlay::Error& error) {
        EXPECT(error.status() == status && std::string(error.what()).find(word) != std::string::npos);
        return;
    }
    EXPECT(!"it has succeeded");
}

void callbacks() {
    const Vectors expected = embed(Encoder());
    Archive archive;
    int loops = 0;
    const auto backwards = [&](int32_t count, auto body) {
        for (++loops; count > 0;) body(--count);
    };
    auto settings = defaults<inlay_runtime_config>();
    inlay::use_files(settings, archive), inlay::use_parallel_for(settings, backwards);
    settings.parallel_for_threads = 2;
    const auto runtime = own(check(inlay_runtime_create(&settings)));
    auto config = source(runtime.get());
    inlay::Cancel cancel;
    bool is_loaded = false;
    const auto note = [&](int64_t done, int64_t total) { is_loaded = done == total; };
    inlay::use_progress(config, note), config.cancel = cancel.flag();
    {
        const Encoder encoder(config);
        EXPECT(is_loaded && embed(encoder) == expected && loops > 0);
        const auto stop = [&](int64_t, int64_t) { cancel.set(); };
        EXPECT(embed(encoder.engine.get(), encoder.values, stop, cancel.flag()).empty());
        EXPECT(inlay_last_status() == INLAY_STATUS_CANCELLED);
        EXPECT(embed(encoder.engine.get(), encoder.values, [](int64_t, int64_t) { throw 1; }).empty());
        EXPECT(inlay_last_status() == INLAY_STATUS_CANCELLED);
    }
    expect_error(INLAY_STATUS_CANCELLED, "cancel", [&] { Encoder{config}; });
    cancel.clear(), archive.is_damaged = true;
    expect_error(INLAY_STATUS_BAD_FILE, ".json", [&] { Encoder{config}; });
    EXPECT(archive.open_files == 0);
}

void save() {
    Archive archive;
    const auto runtime = runtime_on(archive);
    const auto device = open_cpu();
    const auto allocate = [&](size_t size) { return check(inlay_alloc(device.get(), size)); };
    auto shape = defaults<m3_shape>();
    shape.hidden_size = 32, shape.head_size = shape.state_size = 16;
    auto from = defaults<m3_model_config>();
    from.shape = &shape, from.device = INLAY_DEVICE_CPU, from.runtime = runtime.get();
    const auto model = own(check(m3_model_open(&from)));
    auto config = defaults<m3_trainer_config>();
    config.model = model.get(), config.runtime = runtime.get(), config.max_tokens = 8, config.max_sequences = 1;
    config.parameters = allocate(config.parameters_size = m3_trainer_parameters_size(&config));
    config.activations = allocate(config.activations_size = m3_trainer_activations_size(&config));
    config.gradients = static_cast<float*>(allocate(config.gradients_size = m3_trainer_gradients_size(&config)));
    const size_t size = m3_trainer_workspace_size(&config);
    const auto trainer = own(check(m3_trainer_create(&config, allocate(size), size)));
    check(m3_trainer_initialize(trainer.get(), nullptr));
    check(m3_trainer_save(trainer.get(), "pack/good", 0, nullptr));
    check(m3_trainer_resume(trainer.get(), "pack/good", nullptr));
    archive.is_damaged = true;
    EXPECT(m3_trainer_save(trainer.get(), "pack/bad", 0, nullptr) == -1);
    EXPECT(archive.saved.size() == 1 && archive.saved.count("pack/good") && archive.open_files == 0);
}

}  // namespace

int main(int, char** argv) {
    const std::map<std::string, void (*)()> scenes = {
        {"drop-during-call", drop_during_call},
        {"drop-during-loop", drop_during_loop},
        {"drop-shared", drop_shared},
        {"retire-in-callback", retire_in_callback},
        {"callbacks", callbacks},
        {"save", save},
    };
    folder = argv[2];
    scenes.at(argv[1])();
    std::puts("done");
}
