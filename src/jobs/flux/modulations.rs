//! The modulations of a schedule, a few steps at a time.

use crate::cuda::Stream;
use crate::host::{Buffer, Result, Uses};
use crate::models::flux::transformer::{self as names, Transformer};
use crate::ops::modulation::schedule::STEPS_AT_ONCE;
use crate::program::{Call, Engine};

/// What they are made of.
#[derive(Clone, Copy)]
pub enum Conditions<'a> {
    /// With a noise level for each step.
    Separate { sigmas: &'a [f32], pooled: Buffer<f32>, guidance: f32 },
    /// The sum of the three embeddings, for each step.
    Summed(Buffer<f32>),
}

/// # Safety
/// As for [`Engine::run`]. The engine must have its modulations, and `out` a row of them for each step.
pub unsafe fn modulate(
    engine: &Engine<Transformer>,
    conditions: Conditions,
    out: Buffer<f32>,
    uses: &Uses,
    stream: Stream,
) -> Result {
    let sizes = engine.description.model.sizes;
    let (each, steps) = (sizes.modulations(), out.len / sizes.modulations());
    let (sigmas, pooled, guidance, vec) = match conditions {
        Conditions::Separate { sigmas, pooled, guidance } => (sigmas, Some(pooled), guidance, None),
        Conditions::Summed(vec) => (&[][..], None, 0.0, Some(vec)),
    };
    for first in (0..steps).step_by(STEPS_AT_ONCE) {
        let count = STEPS_AT_ONCE.min(steps - first);
        let times = std::array::from_fn(|step| sigmas.get(first + step).copied().unwrap_or(0.0));
        let guidance = [guidance; STEPS_AT_ONCE];
        let call = Call::new(0, count)
            .with(names::SIGMAS, &times)
            .with(names::GUIDANCE, &guidance)
            .with_buffer(names::POOLED.cast(), pooled)
            .with_buffer(names::VEC.cast(), vec.map(|vec| vec.part(first * sizes.hidden, count * sizes.hidden)))
            .with_buffer(names::MODULATIONS, out.part(first * each, count * each));
        // SAFETY: the caller's promise.
        unsafe { engine.run(&call, uses, stream) }?;
    }
    Ok(())
}
