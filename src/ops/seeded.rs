//! Random numbers and threads for the operations' own tests.

use crate::host::{Mode, Threads};

/// A linear congruential generator, of which only the high bits are used.
pub struct Seeded(pub u64);

impl Seeded {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (((self.0 >> 32) * limit as u64) >> 32) as usize
    }

    /// From −1 to 1.
    pub fn float(&mut self) -> f32 {
        self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0
    }

    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.float()).collect()
    }
}

pub fn in_threads<T>(count: usize, work: impl FnOnce() -> T) -> T {
    Threads::exactly(count, Mode::STANDARD).unwrap().install(work).unwrap()
}
