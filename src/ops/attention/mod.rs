//! Attention within each sequence.

pub mod cpu;
pub mod cuda;
pub mod eight_bit;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub count: usize,
    /// 32, 64 or 128.
    pub size: usize,
    /// How far a query sees to each side. `None` is the whole sequence.
    pub window: Option<usize>,
}
