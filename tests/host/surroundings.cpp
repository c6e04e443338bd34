// Runs the jobs of jobs.cpp in a host with habits of its own. Prints "done".
//
//   surroundings cpu|cuda CHECKPOINT HABIT FAMILY...
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "../../examples_c/plugin/driver.hpp"
#include "jobs.hpp"

namespace {

Place place;
std::vector<std::string> families;

void require(bool holds, const std::string& fault) {
    if (!holds) throw std::runtime_error(fault);
}

std::unique_ptr<Job> create(const std::string& family) {
    return std::unique_ptr<Job>(create_job(family.c_str(), place));
}

std::vector<uint64_t> run_all() {
    std::vector<uint64_t> digests;
    for (const auto& family : families) digests.push_back(create(family)->run());
    return digests;
}

void float_modes() {
    constexpr int TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW;
    const auto usual = run_all();
    for (const int rounding : {FE_UPWARD, FE_TOWARDZERO}) {
        fesetround(rounding), feclearexcept(FE_ALL_EXCEPT), feenableexcept(TRAPS);
        const int traps = fegetexcept();
        require(run_all() == usual, "the bits depend on the host's mode");
        require(fegetround() == rounding && fegetexcept() == traps, "the host's mode has changed");
    }
}

// It blocks a signal only once the workers exist, and waits for it.
void signals() {
    std::vector<std::unique_ptr<Job>> jobs;
    for (const auto& family : families) jobs.push_back(create(family));
    sigset_t wanted, before;
    sigemptyset(&wanted), sigaddset(&wanted, SIGTERM), pthread_sigmask(SIG_BLOCK, &wanted, &before);
    require(sigisemptyset(&before), "the host's mask has changed");
    int received;
    kill(getpid(), SIGTERM), usleep(100000);
    require(sigwait(&wanted, &received) == 0, "the signal is lost");
}

// As docs/contract.md states it.
void small_stack() {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 256 << 10);
    pthread_create(&thread, &attributes, [](void*) -> void* { return run_all(), nullptr; }, nullptr);
    pthread_join(thread, nullptr);
}

// Its handlers wait for a thread that is in the library, and make calls of their own.
void fork_handlers() {
    static std::mutex mutex;
    static std::atomic<bool> stop;
    const auto resume = [] { alarm(20), create("ssd"), mutex.unlock(); };
    pthread_atfork([] { mutex.lock(), create("ssd"); }, resume, resume);
    const auto usual = run_all();
    std::thread other([] {
        for (; !stop; usleep(100)) {
            const std::lock_guard lock(mutex);
            create("gdn")->run();
        }
    });
    int failures = 0;
    for (int child = 0, status; child < 20; ++child) {
        if (fork() == 0) _exit(run_all() != usual);
        wait(&status), failures += status != 0;
    }
    stop = true, other.join();
    require(failures == 0, "a child failed");
}

// Children are forked all through another thread's first calls, in which statics are being set up.
void forks_during_first_calls() {
    std::atomic<bool> finished{};
    std::thread other([&] { run_all(), finished = true; });
    int children = 0, failures = 0;
    for (; !finished && children < 40; ++children, usleep(500 * children)) {
        if (fork() != 0) continue;
        try {
            alarm(120), run_all(), _exit(0);
        } catch (const std::runtime_error& error) {
            _exit(std::string(error.what()).find("forked") == std::string::npos);
        }
    }
    for (int status; wait(&status) > 0;) failures += status != 0;
    other.join();
    require(children > 0 && failures == 0, "a child hung or failed");
}

void cuda_in_a_child() {
    auto inherited = create(families[0]);
    if (fork() == 0) {
        int refusals = 0;
        for (const auto& call : std::vector<std::function<void()>>{[&] { inherited->run(); }, run_all}) try {
                call();
            } catch (const std::runtime_error& error) {
                refusals += std::string(error.what()).find("forked") != std::string::npos;
            }
        inherited.reset(), _exit(refusals != 2);
    }
    int status;
    require(wait(&status) > 0 && status == 0, "the child was not told of the fork");
}

// No first call may wait for what the host has queued elsewhere.
void busy_stream() {
    static std::atomic<bool> open;
    const driver::Entered entered(place.context);
    void* stream;
    driver::call("cuStreamCreate", &stream, 1u);
    void (*gate)(void*) = [](void*) {
        for (int waited = 0; !open && waited < 3000; ++waited) usleep(1000);
    };
    for (const auto& family : families) {
        const auto job = create(family);
        open = false, driver::call("cuLaunchHostFunc", stream, gate, nullptr);
        job->run();
        const bool is_still_busy = driver::try_call("cuStreamQuery", stream) != 0;
        open = true, driver::call("cuStreamSynchronize", stream);
        require(is_still_busy, family + " waited for another stream");
    }
}

}  // namespace

int main(int argc, char** argv) try {
    const driver::Object context = std::string(argv[1]) == "cuda" ? driver::create_context() : nullptr;
    place = {context.get(), argv[2]}, families.assign(argv + 4, argv + argc);
    const std::map<std::string, void (*)()> habits = {
        {"float-modes", float_modes},
        {"signals", signals},
        {"small-stack", small_stack},
        {"fork-handlers", fork_handlers},
        {"forks-during-first-calls", forks_during_first_calls},
        {"cuda-in-a-child", cuda_in_a_child},
        {"busy-stream", busy_stream},
    };
    habits.at(argv[3])();
    return std::puts("done"), 0;
} catch (const std::exception& error) {
    return std::fprintf(stderr, "error: %s\n", error.what()), 1;
}
