//! Drawing tokens from logits.
//!
//! Logits are divided by the temperature. Top-k keeps the k likeliest tokens, and top-p then the fewest of those that
//! hold that share of their probability; both keep ties. Min-p then keeps those that are at least that share as likely
//! as the likeliest. A token 32 nats or more below that is never drawn. A hash of a row's seed gives every token its
//! own noise.

mod cpu;
mod next_tokens;
mod rule;

pub use next_tokens::{Draws, Settings, Vocabulary};

use crate::cuda::{KernelSpec, Ptr};
use crate::program::{Argument, Builder};

/// The step of SplitMix64.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
/// Tokens are compared by how far they lie below the likeliest, in these units.
pub(super) const DEPTHS_PER_NAT: u32 = 1 << 25;
const THREADS: usize = 1024;
/// How many tokens the kernel can keep in shared memory.
const SHORT_LIST: usize = 4096;
/// Of `Shared` in kernels/sample/draw.cuh.
const SHARED_BYTES: usize = (THREADS + SHORT_LIST + 64) * size_of::<u64>();

device_struct! {
    /// Rows that share their settings. A draw moves each row's seed on.
    pub struct Sampling {
        pub logits: Ptr<f32>,
        /// Null at temperature zero, which takes the first of the likeliest tokens.
        pub seeds: Ptr<u64>,
        /// A row whose greatest logit is not finite, or that holds a NaN, gets -1.
        pub tokens: Ptr<i32>,
        pub status: Ptr<u32>,
        pub rows: i32,
        pub vocabulary: i32,
        pub temperature: f32,
        /// Zero keeps all.
        pub top_k: i32,
        pub top_p: f32,
    }
}

/// Number `index` of the stream of a seed. Nearby seeds give unrelated streams.
pub fn random_bits(seed: u64, index: u64) -> u64 {
    let scrambled = |x: u64| {
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    scrambled(scrambled(seed).wrapping_add(index.wrapping_mul(GOLDEN)))
}

/// Strictly between 0 and 1.
pub fn uniform(bits: u32) -> f32 {
    (bits as f32 + 0.5) * (1f32.next_down() / 4_294_967_296.0)
}

/// One that includes kernels/sample/draw.cuh.
fn drawing_kernel(name: &str, file: &'static str, shared_bytes: usize) -> KernelSpec {
    KernelSpec::new(name, file, THREADS, shared_bytes)
        .define("SHORT_LIST", SHORT_LIST)
        .define("GOLDEN", format_args!("{GOLDEN}ull"))
        .define("DEPTHS_PER_NAT", DEPTHS_PER_NAT)
}

fn spec() -> KernelSpec {
    drawing_kernel("sample", "sample/sample.cu", SHARED_BYTES).with_status_bits().using::<Sampling>()
}

impl Builder {
    /// For rows of `vocabulary` logits.
    pub fn sample(&mut self, sampling: Argument<Sampling>, vocabulary: usize) {
        self.step().writes(sampling).scratch(vocabulary).compute_or_launch(
            move |frame| *frame.argument(sampling),
            // SAFETY: the argument's buffers are the call's, with `rows` rows.
            |sampling| unsafe { sampling.compute() },
            |kernels, _| {
                let kernel = kernels.add(spec());
                move |sampling, launcher| {
                    launcher.start_early();
                    // SAFETY: the same. The kernel waits before it reads.
                    unsafe { launcher.launch(kernel, sampling.rows as usize, arguments!(sampling)) }
                }
            },
        );
    }
}
