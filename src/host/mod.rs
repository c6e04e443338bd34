//! Living in someone else's process: its memory, files, threads, forks and floating-point modes, and what it is told.

#[macro_use]
mod error;

mod files;
mod float_mode;
mod fork;
#[macro_use]
mod memory;
mod partial_file;
mod precision;
mod room;
mod runtime;
mod threads;
mod watch;

pub use error::{Error, Fault, Result, Status, in_range};
pub use files::{File, FileSystem, Files, Fill, Location, ReadAt, unreadable, unwritable};
pub use float_mode::Mode;
pub use fork::{Hazard, Held, Lock};
pub use memory::{
    ALIGNMENT, Arena, Buffer, LARGEST_BUFFER, Uses, check_disjoint, try_collect, try_joined, try_with_capacity,
    try_zeroed,
};
pub use partial_file::partial_file;
pub use precision::{Precision, widen_fp8};
pub use room::Room;
pub use runtime::{Log, LogLevel, Runtime};
pub use threads::{ParallelFor, Threads, apart, note_first_cores, parallel, this_thread};
pub use watch::{Cancel, Progress};
