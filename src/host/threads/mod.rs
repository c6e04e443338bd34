//! Who does a call's work: the calling thread, helped by workers of ours or by the host's parallel-for.
//!
//! So any task may run on one of the host's threads. There it must fit in 128 KiB of stack, and touch no thread-local
//! that has a destructor, which would keep the library loaded for as long as that thread lives. Work that cannot keep to
//! this runs [`apart`].

mod cores;
pub mod parallel;
mod pool;
mod spawn;

pub use cores::note_first_cores;
pub use spawn::apart;

use super::{Mode, Result, Runtime, try_collect, try_zeroed};
use pool::Pool;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Calls a task so many times, on any threads and in any order, and returns when all those calls have.
pub type RunTasks = Box<dyn Fn(usize, &(dyn Fn() + Sync)) + Send + Sync>;

/// The host's own threads.
pub struct ParallelFor {
    pub run: RunTasks,
    /// `None` for as many as there are cores.
    pub threads: Option<usize>,
}

enum Helpers {
    None,
    Ours(Pool),
    /// One with a parallel-for.
    Hosts(Arc<Runtime>),
}

#[derive(Clone, Default)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// What belongs to one of the threads of a loop. No two share a pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Lane {
    /// The first task of its share that nobody has taken.
    next: AtomicUsize,
    scratch: Mutex<Vec<Line>>,
}

pub struct Threads {
    helpers: Helpers,
    lanes: Vec<Lane>,
    mode: Mode,
    process: u32,
    is_installed: AtomicBool,
}

impl Threads {
    /// At most `limit`, counting the caller's, that compute in `mode`. If the runtime has a parallel-for, none is
    /// started.
    pub fn new(limit: usize, mode: Mode, runtime: &Arc<Runtime>) -> Result<Self> {
        let Some(parallel_for) = runtime.parallel_for.as_ref().filter(|_| limit > 1) else {
            return Self::of_our_own(limit, mode);
        };
        let count = parallel_for.threads.unwrap_or_else(|| cores::on_all(cores::count));
        Self::with(Helpers::Hosts(runtime.clone()), count.min(limit), mode)
    }

    /// One for each core, but at most `limit`, counting the caller's.
    pub fn of_our_own(limit: usize, mode: Mode) -> Result<Self> {
        if limit == 1 {
            Self::exactly(1, mode)
        } else {
            cores::on_all(|| Self::exactly(cores::count().min(limit), mode))
        }
    }

    pub fn exactly(count: usize, mode: Mode) -> Result<Self> {
        Self::with(if count > 1 { Helpers::Ours(Pool::start(count - 1)?) } else { Helpers::None }, count, mode)
    }

    fn with(helpers: Helpers, count: usize, mode: Mode) -> Result<Self> {
        let lanes = try_collect((0..count).map(|_| Lane::default()))?;
        Ok(Self { helpers, lanes, mode, process: std::process::id(), is_installed: AtomicBool::new(false) })
    }

    /// Gives each thread so many floats for [`parallel::each_with_scratch`].
    pub fn with_scratch(self, floats: usize) -> Result<Self> {
        for lane in &self.lanes {
            *lock(&lane.scratch) = try_zeroed(floats.div_ceil(16))?;
        }
        Ok(self)
    }

    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    /// Refuses a forked child, which has none of the threads.
    pub fn check_process(&self) -> Result {
        ensure!(
            self.process == std::process::id(),
            InvalidHandle,
            "the engine was created before this process was forked; create one in the child"
        );
        Ok(())
    }

    /// Runs `work` on the calling thread. Its loops of [`parallel`] are shared among these threads.
    pub fn install<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.check_process()?;
        assert!(!self.is_installed.swap(true, Ordering::Acquire), "threads serve one call at a time");
        let _free = scopeguard::guard(&self.is_installed, |is_installed| is_installed.store(false, Ordering::Release));
        let _mode = self.mode.enter();
        Ok(parallel::with_current(Some(&parallel::Current::of(self)), work))
    }

    /// Each lane does its own share of the tasks in order, which suits caches, and then what is left of the others'. So
    /// any one lane finishes the loop, and none waits for another. The calling thread does `first` before its share.
    fn share(
        &self,
        count: usize,
        task: &(dyn Fn(usize, &Lane) + Sync),
        is_stopped: &(dyn Fn() -> bool + Sync),
        first: &mut dyn FnMut(),
    ) {
        let lanes = &self.lanes[..self.lanes.len().min(count)];
        let start = |lane: usize| lane * count / lanes.len();
        lanes.iter().enumerate().for_each(|(index, lane)| lane.next.store(start(index), Ordering::Relaxed));
        let panic = Mutex::new(None);
        let work = |own: usize| {
            let Some(lane) = lanes.get(own) else { return };
            let _mode = self.mode.enter();
            let left = (own..lanes.len()).chain(0..own).flat_map(|other| lanes[other].take_until(start(other + 1)));
            let left = left.take_while(|_| !is_stopped());
            if let Err(cause) = catch_unwind(AssertUnwindSafe(|| left.for_each(|index| task(index, lane)))) {
                *lock(&panic) = Some(cause);
            }
        };
        match &self.helpers {
            Helpers::Ours(pool) if lanes.len() > 1 => pool.beside(&work, || (first(), work(0)).1),
            Helpers::Hosts(runtime) if lanes.len() > 1 => {
                first();
                if let Some(parallel_for) = runtime.parallel_for.as_ref().filter(|_| runtime.is_open()) {
                    let begun = AtomicUsize::new(0);
                    (parallel_for.run)(lanes.len(), &|| work(begun.fetch_add(1, Ordering::Relaxed)));
                }
                // Nothing is left, unless the host ran no task.
                work(0)
            }
            _ => (first(), work(0)).1,
        }
        lock(&panic).take().map_or((), |cause| resume_unwind(cause))
    }
}

impl Lane {
    fn take_until(&self, end: usize) -> impl Iterator<Item = usize> {
        let take = move |next| (next < end).then_some(next + 1);
        std::iter::from_fn(move || self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok())
    }
}

/// Tells live threads apart. `std::thread::current` would leave a destructor on the host's thread.
pub fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// A panic leaves none of these values half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
