// Ways in which a host's threads, the library and the process can end. Prints "survived".
//
//   endings LIBRARY ENDING
#include <dlfcn.h>
#include <inlay.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

#define CALL(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))

static void* library;
static inlay_runtime* kept;

static inlay_runtime* create_runtime() {
    inlay_runtime_config config;
    CALL(inlay_runtime_config_init)(&config, sizeof config);
    return CALL(inlay_runtime_create)(&config);
}

// Until the process ends, each starts and ends worker threads, and allocates.
static void start_busy_threads() {
    static std::atomic<int> engines;
    const auto [init, create, destroy] = std::tuple(CALL(ssd_config_init), CALL(ssd_create), CALL(ssd_destroy));
    for (int thread = 0; thread < 2; ++thread) {
        std::thread([init = init, create = create, destroy = destroy] {
            for (void* workspace = std::aligned_alloc(256, 1 << 20);; ++engines) {
                ssd_config config;
                init(&config, sizeof config);
                config.device = INLAY_DEVICE_CPU, config.heads = config.max_tokens = config.max_sequences = 1;
                destroy(create(&config, workspace, 1 << 20));
            }
        }).detach();
    }
    while (engines < 5) std::this_thread::yield();
}

// exit flushes streams after it has run every library's destructors.
static void after_the_library_has_ended(void (*work)()) {
    const auto write = [](void* work, const char*, size_t size) -> ssize_t {
        return reinterpret_cast<void (*)()>(work)(), size;
    };
    std::fputc(0, fopencookie(reinterpret_cast<void*>(work), "w", {nullptr, write, nullptr, nullptr}));
}

static void report(bool survived) { dprintf(STDOUT_FILENO, survived ? "survived\n" : "failed\n"); }

int main(int, char** argv) {
    library = dlopen(argv[1], RTLD_NOW);
    const std::string ending = argv[2];
    if (ending == "thread-after-unload") {
        std::promise<void> called, unloaded;
        std::thread loader([&] {
            char text[100];
            CALL(inlay_diagnose)(nullptr, text, sizeof text);
            called.set_value(), unloaded.get_future().wait();
        });
        called.get_future().wait(), dlclose(library), unloaded.set_value(), loader.join();
        report(!dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));
    } else if (ending == "exit-during-calls") {
        start_busy_threads();
        after_the_library_has_ended([] { usleep(100000), report(true); });
    } else if (ending == "handle-after-exit") {
        kept = create_runtime();
        after_the_library_has_ended([] { report(CALL(inlay_runtime_destroy)(kept) == 0); });
    } else if (ending == "call-after-exit") {
        CALL(inlay_runtime_destroy)(create_runtime());
        after_the_library_has_ended([] { report(create_runtime() != nullptr); });
    } else if (ending == "handle-after-reload") {
        inlay_runtime* stale = create_runtime();
        CALL(inlay_runtime_destroy)(stale), dlclose(library), library = dlopen(argv[1], RTLD_NOW);
        inlay_runtime* live = create_runtime();
        report(CALL(inlay_runtime_destroy)(stale) == -1 && CALL(inlay_runtime_destroy)(live) == 0);
    } else if (ending == "fork") {
        start_busy_threads();
        int failures = 0;
        for (int child = 0, status; child < 300; ++child) {
            if (fork() == 0) alarm(10), _exit(CALL(inlay_runtime_destroy)(create_runtime()));
            wait(&status), failures += status != 0;
        }
        report(failures == 0);
    }
    return 0;
}
