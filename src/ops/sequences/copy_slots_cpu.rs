//! The copy of copy_slots.rs in host memory.

use super::{SlotCopy, SlotPart};

impl SlotCopy {
    /// # Safety
    /// The pools must be host memory with `slot_count` slots.
    pub unsafe fn compute(&self) {
        // SAFETY: the caller's promise. A place's slots lie within the pools.
        unsafe {
            for place in self.slots.places() {
                self.parts.iter().for_each(|part| part.copy(place.source, place.destination));
            }
        }
    }
}

impl SlotPart {
    unsafe fn copy(&self, source: usize, destination: usize) {
        let (unit, columns) = (self.unit_bytes as usize, self.columns as usize);
        let (runs, bytes) = if self.column_stride as usize == unit { (1, columns * unit) } else { (columns, unit) };
        for (row, run) in (0..self.rows as usize).flat_map(|row| (0..runs).map(move |run| (row, run))) {
            let within = row * self.row_stride as usize + run * self.column_stride as usize;
            let [from, to] = [(self.from, source), (self.to, destination)]
                .map(|(pool, slot)| pool.offset(slot * self.slot_stride as usize + within).address() as *mut u8);
            // SAFETY: the caller's promise, and `copy` lets both be one slot.
            unsafe { if from.is_null() { to.write_bytes(0, bytes) } else { std::ptr::copy(from, to, bytes) } }
        }
    }
}
