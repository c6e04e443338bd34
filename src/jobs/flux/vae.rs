//! The decoder of FLUX.1's VAE: an opened checkpoint, and its weights once they are in the host's buffer.

use crate::cuda::Stream;
use crate::host::{Buffer, Location, Result};
use crate::models::flux::vae::{Checkpoint, Decoder};
use crate::program::Program;
use crate::weights::Residence;
use std::sync::Arc;

pub struct Model {
    /// The least there can be. Its recording gives the size of the weights, and loads them.
    pub decoder: Decoder,
    pub residence: Arc<Residence>,
    pub weights_size: usize,
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(path: &Location, residence: Arc<Residence>) -> Result<Self> {
        let checkpoint = residence.loading.cancel.around(|| Checkpoint::open(path))?;
        let decoder = Decoder { checkpoint: checkpoint.into(), latent_pixels: 1 };
        let weights_size = Program::record(&decoder, residence.target, None)?.weights_size;
        Ok(Self { decoder, residence, weights_size })
    }

    /// # Safety
    /// `weights` must be `weights_size` aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        // SAFETY: the caller's promise, and `weights_size` is that of this description.
        unsafe { super::load(&self.decoder, &self.residence, weights, stream) }
    }
}
