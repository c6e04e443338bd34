//! Asking for memory before work that would abort the host if an allocation failed, as that of other crates does.

use super::{Result, try_with_capacity};
use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What work in progress may still allocate.
static PROMISED: AtomicUsize = AtomicUsize::new(0);

/// Bytes that were there beside all the others that are promised. It holds none of them, so the work can have them.
pub struct Room(usize);

impl Room {
    /// `work` is the subject of a sentence, such as "reading tokenizer.json".
    pub fn reserve(work: impl Display, bytes: usize) -> Result<Self> {
        let (others, room) = (PROMISED.fetch_add(bytes, Ordering::Relaxed), Self(bytes));
        ensure!(
            can_allocate(others.saturating_add(bytes)),
            OutOfMemory,
            "{work} may take {bytes} bytes of host memory, which cannot be allocated; free some"
        );
        Ok(room)
    }
}

/// In pieces, since Linux refuses one block larger than the machine's memory however little of it is used.
fn can_allocate(bytes: usize) -> bool {
    const PIECE: usize = 1 << 30;
    // Never touched, so it costs no pages. An allocation that nothing observes could be optimised away.
    let piece = std::hint::black_box(try_with_capacity::<u8>(bytes.min(PIECE)));
    piece.is_ok() && (bytes <= PIECE || can_allocate(bytes - PIECE))
}

impl Drop for Room {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Ordering::Relaxed);
    }
}
