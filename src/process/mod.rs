//! Living in someone else's process: its forks, its floating-point modes and its limit on memory.

pub mod float_mode;
pub mod fork;
pub mod room;
