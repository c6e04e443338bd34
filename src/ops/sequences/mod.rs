//! How a call's tokens make sequences, and how those find their slots in the host's pools.

pub mod copy_slots;
mod copy_slots_cpu;
pub mod cpu;
pub mod packing;
pub mod pieces;
pub mod pipeline;
pub mod recurrent;
pub mod roster;
pub(super) mod roster_cpu;
pub mod slots;
