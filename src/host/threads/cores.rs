//! The cores of the process, which are more than those of a thread that the host has pinned.

pub use os::{note_first_cores, on_all};

/// Those of the calling thread, within the quota of its cgroup.
pub fn count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(os::most())
}

/// Only threads have an affinity here. So the process has the cores that any of its threads has, and those with which it
/// first called the library.
#[cfg(target_os = "linux")]
mod os {
    use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

    const WORDS: usize = size_of::<libc::cpu_set_t>() / size_of::<u64>();
    type Cores = [u64; WORDS];

    static FIRST: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];
    /// A forked child may have been given other cores.
    static FIRST_PROCESS: AtomicU32 = AtomicU32::new(0);

    /// Thread 0 is the calling one.
    fn cores_of(thread: libc::pid_t) -> Option<Cores> {
        let mut cores = [0; WORDS];
        // SAFETY: the set has that size.
        (unsafe { libc::sched_getaffinity(thread, size_of::<Cores>(), cores.as_mut_ptr().cast()) } == 0)
            .then_some(cores)
    }

    /// The kernel leaves out those that the cgroup forbids.
    fn move_to(cores: Cores) {
        // SAFETY: the set has that size.
        unsafe { libc::sched_setaffinity(0, size_of::<Cores>(), cores.as_ptr().cast()) };
    }

    pub fn note_first_cores() {
        FIRST.iter().zip(cores_of(0).unwrap_or_default()).for_each(|(word, bits)| word.store(bits, Ordering::Relaxed));
        FIRST_PROCESS.store(std::process::id(), Ordering::Release);
    }

    /// Lets the calling thread have all the process's cores during `work`. Threads that it starts then keep them.
    pub fn on_all<T>(work: impl FnOnce() -> T) -> T {
        let Some(own) = cores_of(0) else { return work() };
        let is_first = FIRST_PROCESS.load(Ordering::Acquire) == std::process::id();
        let first = is_first.then(|| FIRST.each_ref().map(|word| word.load(Ordering::Relaxed)));
        let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let others = threads.filter_map(|thread| cores_of(thread.file_name().to_str()?.parse().ok()?));
        let all = others.chain(first).fold(own, |all, cores| std::array::from_fn(|word| all[word] | cores[word]));
        let _restore = (all != own).then(|| {
            move_to(all);
            scopeguard::guard(own, move_to)
        });
        work()
    }

    pub fn most() -> usize {
        usize::MAX
    }
}

/// A new thread gets the affinity of its process here.
#[cfg(not(target_os = "linux"))]
mod os {
    pub fn note_first_cores() {}

    pub fn on_all<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    /// The standard library counts the machine's cores. A process that spans processor groups has no mask.
    #[cfg(windows)]
    pub fn most() -> usize {
        #[link(name = "kernel32")]
        unsafe extern "system" {
            fn GetCurrentProcess() -> isize;
            fn GetProcessAffinityMask(process: isize, own: *mut usize, system: *mut usize) -> i32;
        }
        let (mut own, mut system) = (0usize, 0usize);
        // SAFETY: these are the declarations of windows.h, and both masks are there to be written.
        unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut system) };
        if own == 0 { usize::MAX } else { own.count_ones() as usize }
    }

    #[cfg(not(windows))]
    pub fn most() -> usize {
        usize::MAX
    }
}
