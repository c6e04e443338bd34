// Wears the jobs of jobs.cpp out, and prints a line of JSON for each measurement. Every result must have the bits of
// its family's first.
//
//   lifecycle JOBS_LIBRARY cpu|cuda CHECKPOINT cycles|reloads|threads|soak|faults COUNT FAMILY...
#include <dlfcn.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "../../examples_c/plugin/driver.hpp"
#include "jobs.hpp"

namespace {

using Clock = std::chrono::steady_clock;

const char* library_path;
void* library;
Place place;
std::vector<std::string> families;
std::map<std::string, uint64_t> digests;

void load() {
    if (!(library = dlopen(library_path, RTLD_NOW))) throw std::runtime_error(dlerror());
}

void unload() {
    dlclose(library);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);)
        if (line.find("libinlay") != line.npos) throw std::runtime_error("the library is still loaded");
}

std::unique_ptr<Job> create(const std::string& family) {
    const auto function = reinterpret_cast<decltype(&create_job)>(dlsym(library, "create_job"));
    return std::unique_ptr<Job>(function(family.c_str(), place));
}

void run(const std::string& family, Job& job) {
    if (job.run() != digests.at(family)) throw std::runtime_error(family + " gave other bits");
}

void on_threads(size_t count, const std::function<void(size_t)>& work) {
    std::vector<std::future<void>> threads;
    for (size_t index = 0; index < count; ++index) threads.push_back(std::async(std::launch::async, work, index));
    for (auto& thread : threads) thread.get();
}

long entries(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

// A process has only 1,024, and one that outlives its library leaves threads with a destructor that is gone.
unsigned thread_keys() {
    std::vector<pthread_key_t> taken;
    for (pthread_key_t key; pthread_key_create(&key, nullptr) == 0;) taken.push_back(key);
    for (const auto key : taken) pthread_key_delete(key);
    return PTHREAD_KEYS_MAX - taken.size();
}

template <class... Arguments>
void call_nvml(const std::string& name, Arguments... arguments) {
    static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!nvml) throw std::runtime_error("the driver's libnvidia-ml.so.1 is missing");
    const int code = reinterpret_cast<int (*)(Arguments...)>(dlsym(nvml, name.c_str()))(arguments...);
    if (code != 0) throw std::runtime_error(name + " returned " + std::to_string(code));
}

// This process's own, with its context and kernels. What is free would also depend on the others.
size_t gpu_bytes() {
    struct {
        pid_t id;
        uint64_t bytes, instances;
    } processes[256];
    unsigned gpus = 0;
    call_nvml("nvmlDeviceGetCount_v2", &gpus);
    for (unsigned index = 0; index < gpus; ++index) {
        void* gpu;
        unsigned count = std::size(processes);
        call_nvml("nvmlDeviceGetHandleByIndex_v2", index, &gpu);
        call_nvml("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count, processes);
        for (unsigned i = 0; i < count; ++i)
            if (processes[i].id == getpid() && processes[i].bytes != UINT64_MAX) return processes[i].bytes;
    }
    throw std::runtime_error("NVML does not know this process's memory; a container may need --pid=host");
}

void measure(const std::string& label) {
    // A joined thread can stay listed for a moment.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const size_t device = place.context ? gpu_bytes() : 0;
    size_t pages = 0, resident = 0;
    malloc_trim(0);
    std::ifstream("/proc/self/statm") >> pages >> resident;
    const struct mallinfo2 heap = mallinfo2();
    std::printf(R"({"at": "%s", "heap": %zu, "resident": %zu, "device": %zu, )", label.c_str(),
                heap.uordblks + heap.hblkhd, resident * sysconf(_SC_PAGESIZE), device);
    std::printf("\"threads\": %ld, \"files\": %ld, \"keys\": %u}\n", entries("/proc/self/task"),
                entries("/proc/self/fd"), thread_keys());
}

// The first measurement follows a fifth as much work as the second, in which caches fill.
void measure_growth(int count, const std::function<void(int)>& work) {
    work(count / 5), measure("warm");
    work(count), measure("end");
}

void cycles(int count) {
    on_threads(families.size(), [count](size_t index) {
        for (int cycle = 0; cycle < count; ++cycle) run(families[index], *create(families[index]));
    });
}

// On the main thread, whose thread-locals could pin the library. It starts and ends unloaded, so that a measurement
// sees only what the library left behind.
void reloads(int count) {
    for (int cycle = 0; cycle < count; ++cycle) {
        load();
        for (const auto& family : families) run(family, *create(family));
        unload();
    }
}

void threads(int count) {
    for (const auto& family : families) {
        on_threads(count, [&](size_t) {
            const auto job = create(family);
            for (int round = 0; round < 20; ++round) run(family, *job);
        });
    }
}

void soak(int seconds) {
    std::vector<std::unique_ptr<Job>> jobs;
    for (const auto& family : families) jobs.push_back(create(family));
    // A tokenizer's regular expressions keep scratch for eight threads, and make it when each first needs it.
    for (size_t index = 0; index < jobs.size(); ++index) {
        for (int thread = 0; thread < 16; ++thread) on_threads(1, [&](size_t) { run(families[index], *jobs[index]); });
    }
    // Each job keeps its thread, and the last to end a tenth measures while the others wait.
    std::mutex mutex;
    std::condition_variable measured;
    size_t arrivals = 0;
    on_threads(jobs.size(), [&](size_t index) {
        for (size_t tenth = 1; tenth <= 10; ++tenth) {
            const auto end = Clock::now() + std::chrono::milliseconds(100 * seconds);
            while (Clock::now() < end) run(families[index], *jobs[index]);
            std::unique_lock lock(mutex);
            if (++arrivals == tenth * jobs.size()) measure(std::to_string(tenth) + "/10"), measured.notify_all();
            const auto is_measured = [&] { return arrivals >= tenth * jobs.size(); };
            // A job that has failed never arrives.
            if (!measured.wait_for(lock, std::chrono::minutes(1), is_measured)) return;
        }
    });
}

// Has fake_cuda.cpp fail its first call, then its second, and so on, until the job needs no more calls than that.
void faults() {
    cycles(16), measure("warm");
    for (const auto& family : families) {
        int refused = 0;
        for (int call = 1, left = 0; left == 0; ++call) {
            driver::try_call("fake_cuda_fail_at", call);
            try {
                run(family, *create(family));
            } catch (const std::runtime_error& error) {
                if (std::string(error.what()).find("internal error") != std::string::npos) throw;
                ++refused;
            }
            left = driver::try_call("fake_cuda_fail_at", 0);
        }
        std::printf("{\"refused\": %d}\n", refused);
    }
    measure("end");
}

}  // namespace

int main(int argc, char** argv) try {
    const driver::Object context = std::string(argv[2]) == "cuda" ? driver::create_context() : nullptr;
    library_path = argv[1], place = {context.get(), argv[3]}, families.assign(argv + 6, argv + argc);
    if (context) call_nvml("nvmlInit_v2");
    load();
    for (const auto& family : families) {
        digests[family] = create(family)->run();
        std::printf("{\"family\": \"%s\", \"wrote\": %d}\n", family.c_str(), digests[family] != 0);
    }
    const std::string mode = argv[4];
    const int count = std::stoi(argv[5]);
    if (mode == "cycles") measure_growth(count, cycles);
    if (mode == "reloads") unload(), measure_growth(count, reloads), load();
    if (mode == "threads") threads(count);
    if (mode == "soak") soak(count);
    if (mode == "faults") faults();
    unload();
    return 0;
} catch (const std::exception& error) {
    return std::fprintf(stderr, "error: %s\n", error.what()), 1;
}
