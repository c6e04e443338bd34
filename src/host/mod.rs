//! Living in someone else's process: its memory, threads, forks and floating-point modes, and what it is told.

#[macro_use]
pub mod error;

pub mod float_mode;
pub mod fork;
pub mod memory;
pub mod partial_file;
pub mod precision;
pub mod room;
pub mod runtime;
pub mod threads;
