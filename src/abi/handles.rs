//! Handles are numbers that are never reused, not addresses. A stale or foreign one is looked up, never followed.

use crate::error::Result;
use crate::unloading::Lease;
use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// An opaque C type that stands for a value.
pub trait Handle {
    type Value: Any + Send + Sync;
    const NAME: &'static str;
    /// What compute calls call it.
    const ARGUMENT: &'static str = "engine";
}

struct Entry {
    id: usize,
    kind: &'static str,
    value: Arc<dyn Any + Send + Sync>,
    in_use: bool,
    _lease: Lease,
}

struct Table {
    /// Sorted by id.
    entries: Vec<Entry>,
    next_id: usize,
}

/// Ids start far from the small integers and addresses that a confused host might pass.
static TABLE: Mutex<Table> = Mutex::new(Table { entries: Vec::new(), next_id: 0x1A1A_0000_0000 });

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A forked child must not inherit the table while another thread has it. Call it once.
#[cfg(target_os = "linux")]
pub fn prepare_for_forks() {
    use std::{cell::Cell, mem::ManuallyDrop};
    thread_local! {
        // Without a destructor, which would keep the library loaded.
        static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Table>>>> = const { Cell::new(None) };
    }
    extern "C" fn lock() {
        HELD.set(Some(ManuallyDrop::new(table())));
    }
    extern "C" fn unlock() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    // The table's holder allocates, so the table is locked before the heap. Handlers run in reverse order.
    crate::unloading::heap::prepare_for_forks();
    // SAFETY: the handlers are functions of this library.
    unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
}

impl Table {
    /// The place and value of a live handle that no call has to itself.
    fn find<H: Handle>(&self, name: &str, handle: *const H) -> Result<(usize, Arc<H::Value>)> {
        let wanted = H::NAME;
        ensure!(!handle.is_null(), InvalidHandle, "{name} is NULL; pass a live {wanted}");
        let index = self.entries.binary_search_by_key(&handle.addr(), |entry| entry.id).map_err(|_| {
            error!(InvalidHandle, "{name} is {handle:p}, which was destroyed or never created; pass a live {wanted}")
        })?;
        let Entry { kind, value, in_use, .. } = &self.entries[index];
        let value = value.clone().downcast().ok().filter(|_| *kind == wanted);
        let value = value.ok_or_else(|| error!(InvalidHandle, "{name} is a live {kind}; pass a live {wanted}"))?;
        ensure!(!in_use, Busy, "{name} is in use by another call; wait for that, or give each thread its own {wanted}");
        Ok((index, value))
    }
}

pub fn insert<H: Handle>(value: H::Value) -> *mut H {
    let mut table = table();
    let id = table.next_id;
    table.next_id += 16;
    table.entries.push(Entry { id, kind: H::NAME, value: Arc::new(value), in_use: false, _lease: Lease::for_handle() });
    std::ptr::without_provenance_mut(id)
}

/// A value that calls on several threads may use at once.
pub fn share<H: Handle>(name: &str, handle: *const H) -> Result<Arc<H::Value>> {
    Ok(table().find(name, handle)?.1)
}

/// Runs `body` as the handle's only user.
pub fn exclusively<H: Handle, T>(name: &str, handle: *const H, body: impl FnOnce(&H::Value) -> Result<T>) -> Result<T> {
    struct Release(usize);
    impl Drop for Release {
        fn drop(&mut self) {
            let mut table = table();
            if let Ok(index) = table.entries.binary_search_by_key(&self.0, |entry| entry.id) {
                table.entries[index].in_use = false;
            }
        }
    }
    let mut table = table();
    let (index, value) = table.find(name, handle)?;
    table.entries[index].in_use = true;
    drop(table);
    let _release = Release(handle.addr());
    let result = body(&value);
    // Before the release, so that a destroy which follows it holds the last reference and ends the threads itself.
    drop(value);
    result
}

/// Ends a handle and returns its value, to be dropped outside the table's lock. NULL gives `None`.
pub fn remove<H: Handle>(name: &str, handle: *const H) -> Result<Option<Arc<H::Value>>> {
    if handle.is_null() {
        return Ok(None);
    }
    let mut table = table();
    let (index, value) = table.find(name, handle)?;
    table.entries.remove(index);
    // Statics are not dropped when the library is unloaded, so the last handle must leave nothing allocated.
    if table.entries.is_empty() {
        table.entries = Vec::new();
    }
    Ok(Some(value))
}
