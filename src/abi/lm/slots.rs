//! `lm_`: emptying, copying, saving and loading slots.

use super::engine::{batch, lm_engine};
use crate::abi::buffers::{Pointer, buffer, byte_count};
use crate::abi::guard::{exclusive, guard};
use crate::abi::handles::exclusively;
use crate::cuda::Stream;
use crate::host::{ALIGNMENT, Buffer, Result, in_range};
use crate::jobs::lm::Engine;
use std::ffi::c_void;

c_struct! {
    /// Pointers are to memory of the engine's device that lasts until the work is done.
    struct lm_slots_args filled by lm_slots_args_init(args) {
        /// As in `lm_forward_args`.
        slots: *mut c_void,
        slot_count: i64,
        /// `[sequences]`: the slots to empty, or to copy to. -1 is padding.
        slot_ids: *const i32,
        /// At most `max_sequences`.
        sequences: i64,
        /// `[sequences]`: the slots to copy from, which may repeat. NULL for `lm_reset`.
        source_ids: *const i32,
        /// One word that gains `inlay_fault` bits, or NULL. A bad slot is skipped.
        status: *mut u32,
    }
}

unsafe fn reset(engine: &Engine, args: &lm_slots_args, stream: Stream) -> Result {
    let mut uses = engine.uses();
    let batch = batch(engine, &mut uses, args.slots, args.slot_count, args.slot_ids, args.sequences, args.status)?;
    ensure!(args.source_ids.is_null(), InvalidArgument, "args.source_ids is set; make it NULL, or call lm_copy");
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.reset(&uses, &batch, stream) }
}

unsafe fn copy(engine: &Engine, args: &lm_slots_args, stream: Stream) -> Result {
    let mut uses = engine.uses();
    let batch = batch(engine, &mut uses, args.slots, args.slot_count, args.slot_ids, args.sequences, args.status)?;
    let sources = uses.input(named!(args.source_ids), batch.slot_ids.len, 4)?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.copy(&uses, &batch, sources, stream) }
}

compute_exports! {
    lm_engine(engine) with lm_slots_args {
        /// Makes slots empty, whatever they hold. On CUDA it only enqueues.
        lm_reset: reset,
        /// Copies what is in use of each source to its slot. A slot that the call names once more, in either array, is
        /// not written, and counts as bad. On CUDA it only enqueues.
        lm_copy: copy,
    }
}

fn one_slot(engine: &Engine, slot: impl Pointer) -> Result<Buffer<u8>> {
    buffer(("slot", slot), engine.settings.slot_layout().bytes(), ALIGNMENT)
}

/// Returns how many tokens `slot` holds, or -1. `slot` is the address of one slot in a pool. Unless `token_ids` is NULL,
/// it is host memory with room for `capacity` ids, and receives them all. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_slot_tokens(
    engine: *mut lm_engine,
    slot: *const c_void,
    token_ids: *mut i32,
    capacity: usize,
    stream: *mut c_void,
) -> i32 {
    let read = |engine: &Engine| {
        // SAFETY: the calling rules; the size and alignment were checked.
        let ids = unsafe { engine.slot_tokens(one_slot(engine, slot)?, stream.into()) }?;
        let count = ids.len();
        if !token_ids.is_null() {
            ensure!(capacity >= count, InvalidArgument, "capacity is {capacity}, but the slot holds {count} tokens");
            // SAFETY: the same.
            unsafe { buffer(named!(token_ids), count, 4)?.as_mut_slice() }.copy_from_slice(&ids);
        }
        Ok(count as i32)
    };
    guard(-1, || exclusively(engine, read))
}

/// The bytes that `lm_slot_save` writes for a slot with so many tokens, or 0 on failure. It grows with them.
#[unsafe(no_mangle)]
pub extern "C" fn lm_slot_saved_size(engine: *mut lm_engine, tokens: i64) -> usize {
    let measure = |engine: &Engine| {
        Ok(engine.saved_size(in_range("tokens, which config.max_context bounds,", tokens, 0, engine.settings.context)?))
    };
    guard(0, || exclusively(engine, measure))
}

/// Writes what is in use of `slot` to host memory with room for `size` bytes. Returns how many it has written, or 0.
/// Any later release loads them for the same checkpoint, on any device and in any precision. Only a checkpoint that INT8
/// has quantised counts as other weights. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_slot_save(
    engine: *mut lm_engine,
    slot: *const c_void,
    bytes: *mut c_void,
    size: usize,
    stream: *mut c_void,
) -> usize {
    let save = |engine: &Engine| {
        let most = engine.saved_size(engine.settings.context);
        let (slot, bytes) = (one_slot(engine, slot)?, buffer(named!(bytes), size.min(most), 1)?);
        // SAFETY: the calling rules; sizes and alignments were checked.
        unsafe { engine.save_slot(slot, bytes.as_mut_slice(), stream.into()) }
    };
    guard(0, || exclusively(engine, save))
}

/// Fills `slot` from the `size` bytes that `lm_slot_save` wrote. If those are damaged, come from other weights or hold
/// more than `max_context` tokens, it fails and leaves the slot as it was. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_slot_load(
    engine: *mut lm_engine,
    slot: *mut c_void,
    bytes: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    exclusive(engine, |engine| {
        let (slot, bytes) = (one_slot(engine, slot)?, buffer(named!(bytes), byte_count("size", size as u64)?, 1)?);
        // SAFETY: the calling rules; sizes and alignments were checked.
        unsafe { engine.load_slot(slot, bytes.as_slice(), stream.into()) }
    })
}
