//! From a path to a transformer's tensors, and what diffusers' config beside them says.

use crate::checkpoint::{Gguf, TensorFile, names_folder, read_optional_json};
use crate::host::{Location, Result};
use crate::models::flux::Sizes;
use crate::ops::linear::lent::HEAD;
use serde_json::{Map, Value, json};

/// The start of the names that diffusers gives its weights' files.
const STEM: &str = "diffusion_pytorch_model";

fn is_index(path: &Location) -> bool {
    path.path().extension().is_some_and(|ending| ending == "json")
}

/// One file, or an index of shards.
pub fn open_safetensors(path: &Location) -> Result<TensorFile> {
    if is_index(path) { TensorFile::open_shards(path) } else { TensorFile::open(path) }
}

pub fn open(path: &Location) -> Result<TensorFile> {
    if is_index(path) || !Gguf::is_at(path)? {
        return open_safetensors(path);
    }
    let Gguf { keys, tensors } = Gguf::open(path)?;
    let architecture = keys.text("general.architecture")?.unwrap_or("flux");
    ensure!(
        architecture == "flux",
        Unsupported,
        "general.architecture in {} is {architecture:?}; use a FLUX.1 transformer, which has \"flux\"",
        path.display()
    );
    Ok(tensors)
}

/// The file or index that a path names. It may be the folder of a pipeline's `part`, or of the whole pipeline.
pub fn weights_at(path: &Location, part: &str) -> Result<Location> {
    if !names_folder(path)? {
        return Ok(path.clone());
    }
    let names = [".safetensors", ".safetensors.index.json"].map(|ending| format!("{STEM}{ending}"));
    for folder in [path, &path.join(part)] {
        for file in names.iter().map(|name| folder.join(name)) {
            if file.exists()? {
                return Ok(file);
            }
        }
    }
    let (folder, [single, index]) = (path.display(), &names);
    Err(error!(
        BadFile,
        "neither {folder} nor its folder {part} has {single} or {index}; name the file of the weights, or an index \
         of shards"
    ))
}

/// Where diffusers has the config, if it has saved these weights.
pub fn config_beside(weights: &Location) -> Option<Location> {
    let is_diffusers = weights.path().file_name().is_some_and(|name| name.to_string_lossy().starts_with(STEM));
    is_diffusers.then(|| weights.folder().join("config.json"))
}

/// The tensors give the sizes. The config has what they cannot show, such as RoPE's axes, or blocks that are missing.
pub fn check_config_beside(weights: &Location, sizes: &Sizes) -> Result {
    let Some(path) = config_beside(weights) else { return Ok(()) };
    let config: Option<Map<String, Value>> = read_optional_json(&path)?;
    let expected = [
        ("_class_name", json!("FluxTransformer2DModel")),
        ("patch_size", json!(1)),
        ("attention_head_dim", json!(HEAD)),
        ("axes_dims_rope", json!([16, 56, 56])),
        ("num_attention_heads", json!(sizes.hidden / HEAD)),
        ("num_layers", json!(sizes.double_blocks)),
        ("num_single_layers", json!(sizes.single_blocks)),
        ("in_channels", json!(sizes.input)),
        ("out_channels", json!(sizes.output)),
        ("joint_attention_dim", json!(sizes.text)),
        ("pooled_projection_dim", json!(sizes.pooled)),
        ("guidance_embeds", json!(sizes.has_guidance)),
    ];
    for (field, wanted) in expected {
        let value = config.as_ref().and_then(|config| config.get(field)).unwrap_or(&Value::Null);
        ensure!(
            value.is_null() || *value == wanted,
            Unsupported,
            "{field} in {} is {value}, but FLUX.1 with these tensors has {wanted}; use the files of one FLUX.1 transformer",
            path.display()
        );
    }
    Ok(())
}
