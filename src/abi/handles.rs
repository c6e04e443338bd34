//! Handles are numbers that are never reused, not addresses. A stale or foreign one is looked up, never followed.

use crate::host::{Held, Lock, Result, this_thread};
use std::any::Any;
use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;

/// An opaque C type that stands for a value.
pub trait Handle {
    type Value: Any + Send + Sync;
    const NAME: &'static str;
    /// What the calls on it call their parameter.
    const ARGUMENT: &'static str;
}

#[derive(Clone)]
struct Entry {
    id: usize,
    kind: &'static str,
    value: Arc<dyn Any + Send + Sync>,
    usage: Arc<Usage>,
}

#[derive(Default)]
struct Usage {
    /// The process whose call has the handle to itself, or 0.
    process: AtomicU32,
    /// The thread of that call.
    thread: AtomicUsize,
    /// It can then only be removed.
    is_retired: AtomicBool,
}

static LOCK: Lock = Lock::new();
/// Sorted by id, or null for none. A change replaces the whole list with one store, so a fork never sees half of it.
static ENTRIES: AtomicPtr<Vec<Entry>> = AtomicPtr::new(std::ptr::null_mut());
static LAST_ID: AtomicUsize = AtomicUsize::new(0);

struct Table {
    _held: Held<'static>,
}

impl Table {
    fn lock() -> Self {
        Self { _held: LOCK.hold() }
    }

    fn entries(&self) -> &[Entry] {
        // SAFETY: the pointer is null or a box from `replace`, which cannot free it while the table is borrowed.
        unsafe { ENTRIES.load(Ordering::Acquire).as_ref() }.map_or(&[], Vec::as_slice)
    }

    /// Statics are not dropped when the library is unloaded, so the last handle leaves nothing allocated.
    fn replace(&mut self, entries: Vec<Entry>) {
        let new = if entries.is_empty() { std::ptr::null_mut() } else { Box::into_raw(Box::new(entries)) };
        let old = ENTRIES.swap(new, Ordering::AcqRel);
        if !old.is_null() {
            // SAFETY: it is a box from an earlier call, and only the table's holder can have borrowed it.
            drop(unsafe { Box::from_raw(old) });
        }
    }

    /// Each load of the library starts at random, so that it knows none of another's handles. Ids stay within 47 bits,
    /// which is all that some languages keep of a pointer, and far from small integers.
    fn next_id(&mut self) -> usize {
        let last = match LAST_ID.load(Ordering::Relaxed) {
            0 => (1 << 44) + (RandomState::new().hash_one(()) as usize >> 19 & !15),
            last => last,
        };
        LAST_ID.store(last + 16, Ordering::Relaxed);
        last + 16
    }

    fn entry(&self, name: &str, id: usize, wanted: &str) -> Result<&Entry> {
        ensure!(id != 0, InvalidHandle, "{name} is NULL; pass a live {wanted}");
        let index = self.entries().binary_search_by_key(&id, |entry| entry.id).map_err(|_| {
            error!(
                InvalidHandle,
                "{name} is {id:#x}, which was destroyed or never created by this load of the library; pass a live \
                 {wanted}"
            )
        })?;
        Ok(&self.entries()[index])
    }

    /// What `find` gives, unless the handle is retired.
    fn find_for_call<H: Handle>(&self, name: &str, handle: *const H) -> Result<(&Entry, Arc<H::Value>)> {
        let is_retired = self.entry(name, handle.addr(), H::NAME)?.usage.is_retired.load(Ordering::Relaxed);
        ensure!(!is_retired, InvalidHandle, "{name} is retired, and can only be destroyed; pass a live {}", H::NAME);
        self.find(name, handle)
    }

    /// The entry and value of a live handle that no call has to itself.
    fn find<H: Handle>(&self, name: &str, handle: *const H) -> Result<(&Entry, Arc<H::Value>)> {
        let wanted = H::NAME;
        let entry @ Entry { kind, value, usage, .. } = self.entry(name, handle.addr(), wanted)?;
        let value = value.clone().downcast().ok().filter(|_| *kind == wanted);
        let value = value.ok_or_else(|| error!(InvalidHandle, "{name} is a live {kind}; pass a live {wanted}"))?;
        match usage.process.load(Ordering::Acquire) {
            0 => Ok((entry, value)),
            process if process == std::process::id() => Err(error!(
                Busy,
                "{name} is in use by another call; wait for that, or give each thread its own {wanted}"
            )),
            _ => Err(error!(InvalidHandle, "{name} was in use when this process was forked; create one in the child")),
        }
    }
}

pub fn insert<H: Handle>(value: H::Value) -> *mut H {
    let mut table = Table::lock();
    let entry = Entry { id: table.next_id(), kind: H::NAME, value: Arc::new(value), usage: Arc::default() };
    let (handle, entries) = (std::ptr::without_provenance_mut(entry.id), [table.entries(), &[entry]].concat());
    table.replace(entries);
    handle
}

/// A value that calls on several threads may use at once.
pub fn share<H: Handle>(name: &str, handle: *const H) -> Result<Arc<H::Value>> {
    Ok(Table::lock().find_for_call(name, handle)?.1)
}

/// Runs `body` as the handle's only user.
pub fn exclusively<H: Handle, T>(handle: *const H, body: impl FnOnce(&H::Value) -> Result<T>) -> Result<T> {
    let table = Table::lock();
    let (entry, value) = table.find_for_call(H::ARGUMENT, handle)?;
    entry.usage.process.store(std::process::id(), Ordering::Relaxed);
    entry.usage.thread.store(this_thread(), Ordering::Relaxed);
    let _release = scopeguard::guard(entry.usage.clone(), |usage| usage.process.store(0, Ordering::Release));
    drop(table);
    let result = body(&value);
    // Before the release, so that a destroy which follows it holds the last reference and ends the threads itself.
    drop(value);
    result
}

/// Refuses all further calls on a handle of any type, and waits for the one that has it to itself.
pub fn retire(handle: *const c_void) -> Result {
    if handle.is_null() {
        return Ok(());
    }
    let table = Table::lock();
    let usage = table.entry("handle", handle.addr(), "handle")?.usage.clone();
    let is_in_use = || usage.process.load(Ordering::Acquire) == std::process::id();
    ensure!(
        !is_in_use() || usage.thread.load(Ordering::Relaxed) != this_thread(),
        Busy,
        "handle is in use by the call that this callback runs in; retire it once that has returned"
    );
    usage.is_retired.store(true, Ordering::Relaxed);
    drop(table);
    while is_in_use() {
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

/// Ends a handle and returns its value, to be dropped outside the table's lock. NULL gives `None`.
pub fn remove<H: Handle>(handle: *const H) -> Result<Option<Arc<H::Value>>> {
    if handle.is_null() {
        return Ok(None);
    }
    let mut table = Table::lock();
    let value = table.find(H::ARGUMENT, handle)?.1;
    let others = table.entries().iter().filter(|entry| entry.id != handle.addr()).cloned().collect();
    table.replace(others);
    Ok(Some(value))
}
