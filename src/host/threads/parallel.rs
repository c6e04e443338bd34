//! Loops that the [installed](Threads::install) threads share. Within a task, or with none installed, they are plain
//! loops. No result may depend on which thread does a task, or when. Only those that return a vector allocate.

use super::{Lane, Threads, lock};
use crate::host::{Buffer, Cancel, Result, try_collect};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

thread_local! {
    /// A thread's first look at it allocates, so the tasks of a compute call have no loops of their own.
    static CURRENT: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
}

/// What the loops on a thread go by.
pub(super) struct Current<'a> {
    threads: &'a Threads,
    cancel: Cancel,
    /// It stays set if the host clears its flag.
    has_stopped: AtomicBool,
}

impl<'a> Current<'a> {
    pub(super) fn of(threads: &'a Threads) -> Self {
        Self { threads, cancel: Cancel::default(), has_stopped: AtomicBool::new(false) }
    }

    fn is_stopped(&self) -> bool {
        if self.cancel.is_set() {
            self.has_stopped.store(true, Ordering::Relaxed);
        }
        self.has_stopped.load(Ordering::Relaxed)
    }
}

pub(super) fn with_current<T>(current: Option<&Current>, work: impl FnOnce() -> T) -> T {
    let outer = CURRENT.replace(current.map_or(std::ptr::null(), std::ptr::from_ref).cast());
    let _restore = scopeguard::guard(outer, |outer| CURRENT.set(outer));
    work()
}

fn ask<T>(question: impl FnOnce(Option<&Current>) -> T) -> T {
    // SAFETY: it is null, or borrowed by a `with_current` further up this thread's stack.
    question(unsafe { CURRENT.get().cast::<Current>().as_ref() })
}

fn share(count: usize, task: &(dyn Fn(usize, &Lane) + Sync), first: &mut dyn FnMut()) {
    ask(|current| match current {
        Some(current) => with_current(None, || current.threads.share(count, task, &|| current.is_stopped(), first)),
        None => {
            first();
            (0..count).for_each(|index| task(index, &Lane::default()));
        }
    })
}

/// How many share a loop here.
pub fn threads() -> usize {
    ask(|current| current.map_or(1, |current| current.threads.count()))
}

/// Does `work` for each number below `count`. Fewer than `least` of those are not worth another thread.
pub fn each(count: usize, least: usize, work: impl Fn(usize) + Sync) {
    let tasks = (count / least.max(1)).max(1);
    let (size, longer) = (count / tasks, count % tasks);
    let start = |task: usize| task * size + task.min(longer);
    share(tasks, &|task, _| (start(task)..start(task + 1)).for_each(&work), &mut || ());
}

/// The same for each chunk of `size` values, which `work` gets with its number.
pub fn each_chunk<T: Send>(values: &mut [T], size: usize, least: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let all = Buffer::<T>::new(values.as_mut_ptr().expose_provenance(), values.len());
    each(all.len.div_ceil(size), least, |index| {
        // SAFETY: the values are borrowed until the loop ends, and it does each chunk once.
        work(index, unsafe { all.part(index * size, size.min(all.len - index * size)).as_mut_slice() })
    });
}

/// `work` also gets its thread's [scratch](Threads::with_scratch), which starts at a cache line and holds anything.
pub fn each_with_scratch(count: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let task = |index, lane: &Lane| {
        let lines = &mut **lock(&lane.scratch);
        // SAFETY: a line is nothing but floats.
        work(index, unsafe { std::slice::from_raw_parts_mut(lines.as_mut_ptr().cast(), size_of_val(lines) / 4) })
    };
    share(count, &task, &mut || ());
}

/// Does steps, whose loops leave out their remaining tasks once the flag is set. Then no further step starts, and the
/// results are garbage. So a step must not trust what its own loops have written.
pub fn steps_until<Step>(cancel: Cancel, steps: impl IntoIterator<Item = Step>, work: impl Fn(Step)) -> Result {
    ask(|current| {
        let current = Current { cancel, ..Current::of(current.expect("threads are installed").threads) };
        with_current(Some(&current), || steps.into_iter().take_while(|_| !current.is_stopped()).for_each(work));
        if current.is_stopped() { Err(Cancel::error()) } else { Ok(()) }
    })
}

/// For few jobs with small results.
pub fn map<Job: Sync, T: Send>(jobs: &[Job], work: impl Fn(&Job) -> T + Sync) -> Vec<T> {
    let mut results = Vec::from_iter(jobs.iter().map(|_| None));
    each_chunk(&mut results, 1, 1, |index, result| result[0] = Some(work(&jobs[index])));
    results.into_iter().flatten().collect()
}

/// The error is that of the lowest number that fails. Once one has, no higher one starts.
pub fn try_map<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    try_map_beside(|| Ok(()), count, work)
}

/// The calling thread does `other` first, and workers of ours start meanwhile. Its error comes before any of theirs.
pub fn try_map_beside<T: Send>(
    mut other: impl FnMut() -> Result,
    count: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (results, end) = (try_collect((0..count).map(|_| Mutex::new(None)))?, AtomicUsize::new(count));
    let task = |index: usize, _: &Lane| {
        if index < end.load(Ordering::Relaxed) {
            *lock(&results[index]) = Some(work(index).inspect_err(|_| _ = end.fetch_min(index, Ordering::Relaxed)));
        }
    };
    let mut outcome = Ok(());
    share(count, &task, &mut || outcome = other().inspect_err(|_| end.store(0, Ordering::Relaxed)));
    outcome?;
    results.into_iter().map_while(|result| lock(&result).take()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{Mode, ParallelFor, Runtime};
    use std::panic::{AssertUnwindSafe, catch_unwind};

    /// Ours, and hosts that use threads, only the caller's, or nothing at all.
    fn every_kind() -> Vec<Threads> {
        type Host = fn(usize, &(dyn Fn() + Sync));
        let hosts: [Host; 3] = [
            |count, task| std::thread::scope(|scope| (0..count).for_each(|_| _ = scope.spawn(task))),
            |count, task| (0..count).for_each(|_| task()),
            |_, _| (),
        ];
        let hosts = hosts.map(|run| {
            let mut runtime = Runtime::new(None, None, None);
            runtime.parallel_for = Some(ParallelFor { run: Box::new(run), threads: Some(3) });
            Threads::new(16, Mode::STANDARD, &runtime.into())
        });
        let ours = [1, 2, 5].map(|count| Threads::exactly(count, Mode::STANDARD));
        ours.into_iter().chain(hosts).map(Result::unwrap).collect()
    }

    #[test]
    fn every_value_is_visited_once() {
        for threads in every_kind() {
            for seed in 0..200usize {
                let (mut values, size) = (vec![0; seed * 7 % 101], 1 + seed % 5);
                let add = |index, chunk: &mut [usize]| chunk.iter_mut().for_each(|value| *value += 1 + index);
                threads.install(|| each_chunk(&mut values, size, seed % 7, add)).unwrap();
                assert!(values.iter().enumerate().all(|(at, &value)| value == 1 + at / size));
            }
        }
    }

    #[test]
    fn the_first_error_is_reported_also_from_an_inner_loop() {
        let check = |number: usize| if number % 37 == 36 { Err(error!(BadFile, "{number}")) } else { Ok(number) };
        for threads in every_kind() {
            let nested = || try_map(20, |outer| try_map(10, |inner| check(10 * outer + inner)));
            assert_eq!(threads.install(nested).unwrap().unwrap_err().message, "36");
            assert_eq!(threads.install(|| try_map(36, check)).unwrap().unwrap(), Vec::from_iter(0..36));
            let stopped = threads.install(|| try_map_beside(|| Err(error!(Cancelled, "stop")), 99, check));
            assert_eq!(stopped.unwrap().unwrap_err().message, "stop");
        }
    }

    #[test]
    fn a_cancel_ends_the_loop_and_the_steps_even_if_it_is_taken_back() {
        static FLAG: std::sync::atomic::AtomicI32 = std::sync::atomic::AtomicI32::new(0);
        for threads in every_kind() {
            let done = AtomicUsize::new(0);
            let step = |_| {
                each(1000, 1, |_| FLAG.store(1 + done.fetch_add(1, Ordering::SeqCst) as i32, Ordering::SeqCst));
                FLAG.store(0, Ordering::SeqCst);
            };
            assert!(threads.install(|| steps_until(Cancel::new(Some(&FLAG)), 0..9, step)).unwrap().is_err());
            assert!((1..=threads.count()).contains(&done.into_inner()));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_threads_usable() {
        for threads in every_kind() {
            let fails = || threads.install(|| each(40, 1, |index| assert!(index != 33, "a task failed")));
            assert_eq!(catch_unwind(AssertUnwindSafe(fails)).unwrap_err().downcast_ref(), Some(&"a task failed"));
            assert_eq!(threads.install(|| map(&[1, 2, 3], |job| 2 * job)).unwrap(), [2, 4, 6]);
        }
    }
}
