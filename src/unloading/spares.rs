//! Small blocks that a tokenising thread has freed and will want again. They stay on the heap's lists meanwhile, which
//! saves two locks for each of the tokenizer's many short strings.

use std::alloc::Layout;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::null_mut;

/// The heap rounds sizes and alignments up to this, so the blocks of a class can stand in for each other.
pub(super) const STEP: usize = 16;
const CLASSES: usize = 16;
/// Of each class: about 1 MiB in all.
const MOST: usize = 512;

/// Each block starts with the address of the next.
struct Pile {
    top: Cell<*mut u8>,
    room: Cell<usize>,
}

thread_local! {
    // Without a destructor, which would keep the library loaded. `Room` empties them instead.
    static PILES: [Pile; CLASSES] = const { [const { Pile { top: Cell::new(null_mut()), room: Cell::new(0) } }; CLASSES] };
}

fn class(layout: Layout) -> Option<usize> {
    Some(layout.size().wrapping_sub(1) / STEP).filter(|&class| class < CLASSES && layout.align() <= STEP)
}

pub fn take(layout: Layout) -> Option<*mut u8> {
    let class = class(layout)?;
    PILES.with(|piles| {
        let Pile { top, room } = &piles[class];
        (!top.get().is_null()).then(|| {
            room.set(room.get() + 1);
            // SAFETY: `keep` wrote that pointer, and nothing else has had the block since.
            top.replace(unsafe { top.get().cast::<*mut u8>().read() })
        })
    })
}

/// Whether the block was kept.
///
/// # Safety
/// `bytes` must have come from the heap with this layout, and be unused from now on.
pub unsafe fn keep(bytes: *mut u8, layout: Layout) -> bool {
    let keep_on = |Pile { top, room }: &Pile| {
        let left = room.get().checked_sub(1)?;
        room.set(left);
        // SAFETY: the caller's promise. The block has at least `STEP` bytes, aligned to that.
        unsafe { bytes.cast::<*mut u8>().write(top.replace(bytes)) };
        Some(())
    };
    class(layout).and_then(|class| PILES.with(|piles| keep_on(&piles[class]))).is_some()
}

/// While it lives, its thread keeps spare blocks. It should be short-lived, because a thread that frees what others
/// allocated goes on collecting until its piles are full.
pub struct Room(PhantomData<*mut u8>);

impl Room {
    pub fn new() -> Self {
        PILES.with(|piles| piles.iter().for_each(|pile| pile.room.set(MOST)));
        Self(PhantomData)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        PILES.with(|piles| {
            for (class, pile) in piles.iter().enumerate() {
                let layout = Layout::from_size_align((class + 1) * STEP, STEP).expect("it is small");
                while let Some(bytes) = take(layout) {
                    pile.room.set(0);
                    // SAFETY: the block is the heap's, which treats all layouts of a class alike.
                    unsafe { std::alloc::dealloc(bytes, layout) };
                }
                pile.room.set(0);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_comes_back_within_its_class_and_none_stays() {
        let room = Room::new();
        let first = vec![7u8; 17];
        let address = first.as_ptr().addr();
        drop(std::hint::black_box(first));
        let (larger, zeroed) = std::hint::black_box((vec![0u8; 33], vec![0u8; 32]));
        assert!(larger.as_ptr().addr() != address && zeroed.as_ptr().addr() == address && zeroed == [0; 32]);
        drop(std::hint::black_box(vec![vec![1u8; 8]; 2 * MOST]));
        PILES.with(|piles| assert_eq!(piles[0].room.get(), 0));
        drop((larger, room, zeroed));
        PILES.with(|piles| assert!(piles.iter().all(|pile| pile.top.get().is_null() && pile.room.get() == 0)));
    }
}
