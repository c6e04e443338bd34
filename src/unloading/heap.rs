//! The system's allocator, with each block on a list.

use super::spares;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

#[global_allocator]
pub static HEAP: Heap = Heap([const { List::new() }; LISTS]);

/// A block's address chooses its list. Allocators give each thread regions of its own, so threads seldom meet at one.
const LISTS: usize = 127;
const REGION_BITS: u32 = 20;

pub struct Heap([List; LISTS]);

/// Starts each block. The caller's bytes follow, after padding if they need more alignment.
struct Link {
    next: *mut Link,
    /// The pointer that leads here.
    from: *mut *mut Link,
}

#[repr(align(128))]
struct List {
    /// A mutex would take two atomic operations instead of one.
    taken: AtomicBool,
    first: UnsafeCell<*mut Link>,
}

// SAFETY: `first` and the links are touched only under the lock.
unsafe impl Sync for List {}

impl List {
    const fn new() -> Self {
        Self { taken: AtomicBool::new(false), first: UnsafeCell::new(null_mut()) }
    }

    /// It is held for a few instructions. Sleeping lets a holder of lower priority run.
    fn lock(&self) {
        while self.taken.swap(true, Ordering::Acquire) {
            if (0..100).inspect(|_| std::hint::spin_loop()).all(|_| self.taken.load(Ordering::Relaxed)) {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    fn unlock(&self) {
        self.taken.store(false, Ordering::Release);
    }

    /// `work` must neither unwind nor allocate.
    fn locked<T>(&self, work: impl FnOnce(*mut *mut Link) -> T) -> T {
        self.lock();
        let result = work(self.first.get());
        self.unlock();
        result
    }
}

/// A forked child must not inherit a lock that another thread held. Call it once. Unloading removes the handlers.
pub fn prepare_for_forks() {
    extern "C" fn lock_all() {
        HEAP.0.iter().for_each(List::lock);
    }
    extern "C" fn unlock_all() {
        HEAP.0.iter().for_each(List::unlock);
    }
    // SAFETY: the handlers are functions of this library.
    unsafe { libc::pthread_atfork(Some(lock_all), Some(unlock_all), Some(unlock_all)) };
}

/// The layout of a whole block, and where the caller's bytes start in it.
fn with_link(layout: Layout) -> Option<(Layout, usize)> {
    let (whole, start) = Layout::new::<Link>().align_to(spares::STEP).and_then(|link| link.extend(layout)).ok()?;
    Some((whole.pad_to_align(), start))
}

impl Heap {
    fn list(&self, block: *mut u8) -> &List {
        &self.0[(block.addr() >> REGION_BITS) % LISTS]
    }

    /// Gives the caller's part of a block, or null for none.
    ///
    /// # Safety
    /// `block` must be null, or from the system with room for a link and on no list.
    unsafe fn enlist(&self, block: *mut u8, start: usize) -> *mut u8 {
        if block.is_null() {
            return block;
        }
        let link = block.cast::<Link>();
        // SAFETY: the caller's promise, and all links of a list are live blocks.
        self.list(block).locked(|first| unsafe {
            link.write(Link { next: first.replace(link), from: first });
            if let Some(next) = (*link).next.as_mut() {
                next.from = &raw mut (*link).next;
            }
            block.add(start)
        })
    }

    /// Gives the block that holds the caller's `bytes`, its layout, and where they start.
    ///
    /// # Safety
    /// `bytes` must be live, and have come from this heap with this layout.
    unsafe fn delist(&self, bytes: *mut u8, layout: Layout) -> (*mut u8, Layout, usize) {
        // SAFETY: the caller's promise, by which `with_link` has succeeded before.
        unsafe {
            let (whole, start) = with_link(layout).unwrap_unchecked();
            let block = bytes.sub(start);
            self.list(block).locked(|_| {
                let Link { next, from } = block.cast::<Link>().read();
                from.write(next);
                if let Some(next) = next.as_mut() {
                    next.from = from;
                }
            });
            (block, whole, start)
        }
    }

    /// # Safety
    /// No block may be used or freed afterwards.
    #[cfg(not(test))]
    pub unsafe fn free_all(&self) {
        for list in &self.0 {
            // SAFETY: the caller's promise. The system's blocks are those of malloc.
            unsafe {
                let mut link = list.locked(|first| first.replace(null_mut()));
                while !link.is_null() {
                    let next = (*link).next;
                    libc::free(link.cast());
                    link = next;
                }
            }
        }
    }

    fn new_block(&self, layout: Layout, allocate: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
        // SAFETY: the block is new, and has room for its link.
        with_link(layout).map_or(null_mut(), |(whole, start)| unsafe { self.enlist(allocate(whole), start) })
    }
}

// SAFETY: every block is the system's, and the caller's part of it has the size and the alignment that were asked for.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a block with a link is never empty.
        spares::take(layout).unwrap_or_else(|| self.new_block(layout, |whole| unsafe { System.alloc(whole) }))
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if let Some(bytes) = spares::take(layout) {
            // SAFETY: a spare block has at least the layout's size.
            unsafe { bytes.write_bytes(0, layout.size()) };
            return bytes;
        }
        // SAFETY: a block with a link is never empty.
        self.new_block(layout, |whole| unsafe { System.alloc_zeroed(whole) })
    }

    unsafe fn dealloc(&self, bytes: *mut u8, layout: Layout) {
        // SAFETY: the trait's rules.
        unsafe {
            if !spares::keep(bytes, layout) {
                let (block, whole, _) = self.delist(bytes, layout);
                System.dealloc(block, whole);
            }
        }
    }

    unsafe fn realloc(&self, bytes: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let Ok(wanted) = Layout::from_size_align(size, layout.align()) else { return null_mut() };
        let Some((grown, _)) = with_link(wanted) else { return null_mut() };
        // SAFETY: the trait's rules. A block that cannot grow stays as it is, and goes back on its list.
        unsafe {
            if let Some(spare) = spares::take(wanted) {
                spare.copy_from_nonoverlapping(bytes, size.min(layout.size()));
                self.dealloc(bytes, layout);
                return spare;
            }
            let (block, whole, start) = self.delist(bytes, layout);
            let moved = System.realloc(block, whole, grown.size());
            if moved.is_null() {
                self.enlist(block, start);
            }
            self.enlist(moved, start)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_listed(bytes: *mut u8, layout: Layout) -> bool {
        let block = bytes.wrapping_sub(with_link(layout).unwrap().1);
        // SAFETY: all links of a list are live blocks.
        HEAP.list(block).locked(|first| unsafe {
            std::iter::successors((*first).as_ref(), |link| link.next.as_ref())
                .any(|link| std::ptr::from_ref(link).addr() == block.addr())
        })
    }

    #[test]
    fn a_block_keeps_its_alignment_its_bytes_and_its_place_on_a_list() {
        for alignment in [1, 8, 16, 32, 256, 4096] {
            let [small, large] = [3, 1 << 22].map(|size| Layout::from_size_align(size, alignment).unwrap());
            // SAFETY: each block is used within its size, and freed once.
            unsafe {
                let bytes = HEAP.alloc_zeroed(small);
                assert!(bytes.addr().is_multiple_of(alignment) && is_listed(bytes, small));
                bytes.add(2).write(7);
                assert!(HEAP.realloc(bytes, small, 1 << 60).is_null() && is_listed(bytes, small));
                let bytes = HEAP.realloc(bytes, small, large.size());
                assert!(bytes.addr().is_multiple_of(alignment) && is_listed(bytes, large));
                assert_eq!(bytes.cast::<[u8; 3]>().read(), [0, 0, 7]);
                HEAP.dealloc(bytes, large);
            }
        }
    }
}
