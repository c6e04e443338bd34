// Runs the jobs of jobs.cpp in a host that watches its threads and its heap. Prints "done".
//
//   threads JOBS_LIBRARY CHECK FAMILY=CHECKPOINT...
#include <dlfcn.h>
#include <fenv.h>
#include <inlay.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "jobs.hpp"

// These count for the whole process, in place of the C library's.
static std::atomic<long> allocations, started_threads;

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* memory, size_t size) { return ++allocations, __libc_realloc(memory, size); }

int posix_memalign(void** memory, size_t alignment, size_t size) {
    return ++allocations, (*memory = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*), void* argument) {
    static const auto real = reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
    return ++started_threads, real(thread, attributes, run, argument);
}
}

#define CALL(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))

namespace {

struct Family {
    std::string name, checkpoint;
};

const char* library_path;
void* library;
std::vector<Family> families;

void require(bool holds, const std::string& fault) {
    if (!holds) throw std::runtime_error(fault);
}

void load() { require((library = dlopen(library_path, RTLD_NOW)), "the jobs cannot be loaded"); }

std::unique_ptr<Job> create(const Family& family, int max_threads, const inlay_runtime* runtime = nullptr) {
    const Place place = {nullptr, family.checkpoint.c_str(), runtime, max_threads};
    return std::unique_ptr<Job>(CALL(create_job)(family.name.c_str(), place));
}

// A game's job system: threads with small stacks and a floating-point mode of their own. They take turns with the
// tasks, and the caller only waits.
class JobSystem {
    // What the header promises a task, and a little for the thread itself.
    static constexpr size_t STACK = (128 + 16) << 10;
    static constexpr int TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<pthread_t> threads_;
    inlay_task task_ = nullptr;
    void* data_ = nullptr;
    int waiting_ = 0, unfinished_ = 0;
    bool is_ending_ = false;

    void serve() {
        fesetround(FE_UPWARD), feenableexcept(TRAPS);
        const int traps = fegetexcept();
        for (std::unique_lock lock(mutex_);;) {
            changed_.wait(lock, [&] { return waiting_ > 0 || is_ending_; });
            if (is_ending_) return;
            const int index = --waiting_;
            lock.unlock(), task_(data_, index), lock.lock();
            kept_mode &= fegetround() == FE_UPWARD && fegetexcept() == traps;
            --unfinished_, changed_.notify_all();
        }
    }

   public:
    static constexpr int THREADS = 3;
    long loops = 0;
    bool kept_mode = true;

    JobSystem() : threads_(THREADS) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, STACK);
        const auto run = [](void* self) -> void* { return static_cast<JobSystem*>(self)->serve(), nullptr; };
        for (auto& thread : threads_) pthread_create(&thread, &attributes, run, this);
    }

    ~JobSystem() {
        mutex_.lock(), is_ending_ = true, mutex_.unlock(), changed_.notify_all();
        for (const auto thread : threads_) pthread_join(thread, nullptr);
    }

    static void parallel_for(void* user, int32_t count, inlay_task task, void* data) {
        auto& self = *static_cast<JobSystem*>(user);
        std::unique_lock lock(self.mutex_);
        self.task_ = task, self.data_ = data, self.waiting_ = self.unfinished_ = count, ++self.loops;
        self.changed_.notify_all();
        self.changed_.wait(lock, [&] { return self.unfinished_ == 0; });
    }
};

void backwards(void*, int32_t count, inlay_task task, void* data) {
    while (count > 0) task(data, --count);
}

inlay_runtime* runtime_with(inlay_parallel_for parallel_for, void* user, int threads) {
    inlay_runtime_config config;
    CALL(inlay_runtime_config_init)(&config, sizeof config);
    config.parallel_for = parallel_for, config.parallel_for_user = user, config.parallel_for_threads = threads;
    return CALL(inlay_runtime_create)(&config);
}

void no_allocations() {
    JobSystem jobs;
    load();
    const inlay_runtime* hosts = runtime_with(JobSystem::parallel_for, &jobs, JobSystem::THREADS);
    for (const auto& family : families) {
        const long before_create = allocations;
        for (const auto& job : {create(family, 1), create(family, 16), create(family, 16, hosts)}) {
            require(allocations > before_create, "allocations are not counted");
            job->compute();
            const long before = allocations;
            job->compute(), job->compute();
            const long made = allocations - before;
            require(made == 0, family.name + " made " + std::to_string(made) + " allocations");
        }
    }
}

// It ends by unloading the library, while the threads that did its work live on.
void hosts_threads() {
    JobSystem jobs;
    load();
    inlay_runtime* hosts = runtime_with(JobSystem::parallel_for, &jobs, JobSystem::THREADS);
    inlay_runtime* serial = runtime_with(backwards, nullptr, 7);
    for (const auto& family : families) {
        const long threads = started_threads, loops = jobs.loops;
        const uint64_t alone = create(family, 1, hosts)->run();
        require(alone != 0 && jobs.loops == loops, family.name + " shared the work of one thread");
        require(create(family, 16, hosts)->run() == alone, family.name + " has other bits on the host's threads");
        require(create(family, 16, serial)->run() == alone, family.name + " has other bits in another order");
        require(jobs.loops > loops && started_threads == threads, family.name + " did not keep to the host's threads");
        require(create(family, 16)->run() == alone, family.name + " has other bits on its own threads");
    }
    require(jobs.kept_mode, "a task changed its thread's floating-point mode");

    auto job = create(families[0], 16, hosts);
    const uint64_t usual = job->run();
    if (fork() == 0) try {
            alarm(60), job->run(), _exit(1);
        } catch (const std::runtime_error& error) {
            _exit(std::string(error.what()).find("forked") == std::string::npos);
        }
    int status;
    require(wait(&status) > 0 && status == 0, "the child was not told of the fork");

    CALL(inlay_runtime_destroy)(hosts), CALL(inlay_runtime_destroy)(serial);
    const long loops = jobs.loops;
    require(job->run() == usual && jobs.loops == loops, "a destroyed runtime's callback was needed");
    job.reset(), dlclose(library);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);)
        require(line.find("libinlay") == line.npos, "the library is still loaded");
}

cpu_set_t cores_of(pid_t thread) {
    cpu_set_t cores;
    return sched_getaffinity(thread, sizeof cores, &cores), cores;
}

void pin() {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
}

// Creates an engine on this thread, which it pins. Returns how many workers that starts.
long workers_from_a_pinned_thread(const cpu_set_t& wanted) {
    const long before = (pin(), started_threads.load());
    const auto job = create(families[0], 2);
    const cpu_set_t own = cores_of(0);
    require(CPU_COUNT(&own) == 1, "the host's thread is no longer pinned");
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        const pid_t thread = std::stoi(task.path().filename());
        const cpu_set_t cores = cores_of(thread);
        require(thread == gettid() || CPU_EQUAL(&cores, &wanted), "a worker has other cores than its process");
    }
    return started_threads - before;
}

long workers_from_this_thread() {
    const long before = started_threads;
    return create(families[0], 2), started_threads - before;
}

// The library's first call comes from the pinned thread.
void pinned_thread() {
    const cpu_set_t all = cores_of(0);
    long workers;
    std::thread([&] { pin(), load(), workers = workers_from_a_pinned_thread(all); }).join();
    require(workers == workers_from_this_thread(), "the engine has fewer threads");
}

void pinned_main_thread() {
    const cpu_set_t all = cores_of(0);
    const long usual = (load(), workers_from_this_thread());
    // A thread that was joined can stay listed for a moment.
    usleep(20000);
    require(workers_from_a_pinned_thread(all) == usual, "the engine has fewer threads");
}

// As under taskset.
void pinned_process() {
    pin(), load();
    require(workers_from_this_thread() == 0, "the engine left the cores of its process");
}

void idle_workers() {
    load();
    const auto job = create(families[0], 16);
    job->compute(), usleep(20000);
    const clock_t before = clock();
    usleep(100000);
    require(clock() - before < CLOCKS_PER_SEC / 100, "idle workers take processor time");
}

}  // namespace

int main(int argc, char** argv) try {
    library_path = argv[1];
    for (const std::string& both : std::vector<std::string>(argv + 3, argv + argc))
        families.push_back({both.substr(0, both.find('=')), both.substr(both.find('=') + 1)});
    const std::map<std::string, void (*)()> checks = {
        {"no-allocations", no_allocations}, {"hosts-threads", hosts_threads},
        {"pinned-thread", pinned_thread},   {"pinned-main-thread", pinned_main_thread},
        {"pinned-process", pinned_process}, {"idle-workers", idle_workers},
    };
    checks.at(argv[2])();
    return std::puts("done"), 0;
} catch (const std::exception& error) {
    return std::fprintf(stderr, "error: %s\n", error.what()), 1;
}
