//! A language model's GGUF file as a folder would have it: its keys become a config, and its tensors get transformers'
//! names and order.

mod config;
mod names;

use super::Architecture;
use super::architecture::Recurrence;
use crate::checkpoint::{Keys, TensorFile};
use crate::host::Result;
use crate::models::checks::{in_file, one_of};
use config::Translation;

/// A divisor for each of RoPE's frequencies, which is how GGUF keeps Llama 3's scaling.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen,
    Granite,
    Mamba2,
}

const FAMILIES: [(&str, Family); 4] = [
    ("llama", Family::Llama),
    ("qwen35", Family::Qwen),
    ("granitehybrid", Family::Granite),
    ("mamba2", Family::Mamba2),
];

/// `check` may refuse the architecture.
pub fn read(
    keys: &Keys,
    tensors: TensorFile,
    check: impl FnOnce(&Architecture) -> Result,
) -> Result<(Architecture, TensorFile)> {
    let (name, family) = family(keys)?;
    let translation = Translation::of(keys, name, family, &tensors)?;
    let mut model = translation.read(check)?;
    // Converters add Qwen's 1 to the norms, and cut Granite's MLP in two.
    model.gain_offset = 0.0;
    model.mlp.iter_mut().for_each(|mlp| mlp.is_fused = false);
    if let Some(mixer) = &mut model.recurrent {
        mixer.has_tiled_output = matches!(mixer.kind, Recurrence::DeltaRule) && mixer.heads > mixer.key_heads;
    }
    if let Some(attention) = model.attention.as_mut().filter(|_| tensors.contains(ROPE_DIVISORS)) {
        divide_frequencies(&mut attention.frequencies, &tensors)?;
    }
    let views = names::views(&model, family, translation.head_layers, &tensors);
    Ok((model, tensors.viewed(views)?))
}

fn family(keys: &Keys) -> Result<(&str, Family)> {
    let (file, name) = (keys.path().display(), keys.required("general.architecture", Keys::text)?);
    let kind = keys.text("general.type")?;
    ensure!(
        kind != Some("adapter"),
        Unsupported,
        "{file} is a LoRA adapter, not a model; merge it into its model with llama-export-lora, and name the result"
    );
    ensure!(
        kind != Some("mmproj") && name != "clip",
        Unsupported,
        "{file} is a vision or audio projector (mmproj), not a language model; name the model's own file"
    );
    Ok((name, in_file(keys.path(), || one_of("general.architecture", name, Some(name), &FAMILIES))?))
}

fn divide_frequencies(frequencies: &mut [f32], tensors: &TensorFile) -> Result {
    tensors.check(ROPE_DIVISORS, &[frequencies.len()])?;
    for (frequency, divisor) in frequencies.iter_mut().zip(tensors.read(ROPE_DIVISORS)?) {
        let file = tensors.path().display();
        ensure!(divisor >= 1e-3, BadFile, "{ROPE_DIVISORS} in {file} holds {divisor}; it must be at least 0.001");
        *frequency /= divisor;
    }
    Ok(())
}
