//! Finding each module's tensors in a listing, under any of the names and forms of FP8 that files have.

use super::listing::{Entry, FORMATS, Listing, OWN_FORMAT, parse};
use super::names::{Module, Part, Scheme};
use crate::host::{Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};

const PREFIXES: [&str; 4] = ["", "model.diffusion_model.", "diffusion_model.", "transformer."];
/// ComfyUI's mark of a file with scales. With two elements, it asks for no products in FP8.
const MARKER: &str = "scaled_fp8";
const LONGEST_AXIS: usize = 1 << 20;

#[derive(Clone, Default, Deserialize)]
struct Format {
    format: Option<String>,
    full_precision_matrix_mult: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Formats {
    #[serde(default)]
    layers: HashMap<String, Layer>,
}

/// Some files give only the name of a layer's format.
#[derive(Deserialize)]
#[serde(untagged)]
enum Layer {
    Name(String),
    Settings(Option<Format>),
}

impl Layer {
    fn format(&self) -> Option<Format> {
        match self {
            Self::Name(name) => Some(Format { format: Some(name.clone()), ..Format::default() }),
            Self::Settings(settings) => settings.clone(),
        }
    }
}

/// The tensors of one part of a module.
#[derive(Serialize)]
pub struct Found {
    #[serde(skip)]
    pub part: Part,
    pub weight: String,
    /// A norm has none.
    pub bias: Option<String>,
    /// Of all the weights, or of each row.
    pub scale: Option<String>,
    /// Whether it is e4m3 that the file allows to be multiplied as such.
    pub fp8: bool,
    /// A weight and a bias that must repeat these, from the part's first row in its module on.
    pub copies: Option<[String; 2]>,
}

pub struct Finder<'a> {
    pub listing: &'a Listing,
    pub prefix: &'static str,
    pub scheme: Scheme,
    formats: Formats,
    used: HashSet<String>,
}

impl<'a> Finder<'a> {
    /// For the first prefix and scheme under which there is a tensor whose name goes on as `start` says.
    pub fn new(listing: &'a Listing, start: impl Fn(Scheme) -> Vec<String>) -> Result<Option<Self>> {
        let mut choices = PREFIXES.into_iter().flat_map(|prefix| [(prefix, Scheme::Bfl), (prefix, Scheme::Diffusers)]);
        let is_there = |&(prefix, scheme): &(&str, Scheme)| {
            start(scheme).iter().any(|start| listing.has_any_under(&format!("{prefix}{start}")))
        };
        let Some((prefix, scheme)) = choices.find(is_there) else { return Ok(None) };
        let formats = listing.notes.get(FORMATS).map(|text| parse(&format!("{FORMATS} in {}", listing.path), text));
        let (formats, used) = (formats.transpose()?.unwrap_or_default(), HashSet::from([format!("{prefix}{MARKER}")]));
        Ok(Some(Self { listing, prefix, scheme, formats, used }))
    }

    /// One of a module's two names, with the prefix.
    pub fn choose(&self, [bfl, diffusers]: [&str; 2]) -> String {
        format!("{}{}", self.prefix, if self.scheme == Scheme::Bfl { bfl } else { diffusers })
    }

    /// Of a matrix that the model's sizes are taken from.
    pub fn shape(&self, names: [&str; 2]) -> Result<[usize; 2]> {
        let module = self.choose(names);
        self.format(&module)?;
        let name = format!("{module}.weight");
        let shape = <[usize; 2]>::try_from(&self.floats(&name)?.shape[..]).ok();
        let shape = shape.filter(|shape| shape.iter().all(|size| (1..=LONGEST_AXIS).contains(size)));
        shape.ok_or_else(|| self.has_other_shape(&name, format_args!("two sizes from 1 to {LONGEST_AXIS}")))
    }

    /// The width of the MLP, by a single-stream block's last matrix, and the hidden size.
    pub fn single_block_sizes(&self, index: usize) -> Result<[usize; 2]> {
        let names = [format!("single_blocks.{index}.linear2"), format!("single_transformer_blocks.{index}.proj_out")];
        let names = names.each_ref().map(String::as_str);
        match self.shape(names)? {
            [hidden, joined] if joined > hidden => Ok([joined - hidden, hidden]),
            _ => Err(self.has_other_shape(&(self.choose(names) + ".weight"), format_args!("more columns than rows"))),
        }
    }

    pub fn find(&mut self, module: &Module) -> Result<Vec<Found>> {
        let parts = module.parts(self.scheme).into_iter();
        parts
            .map(|part| match module.inputs {
                Some(inputs) => self.linear(part, inputs),
                None => self.norm(part),
            })
            .collect()
    }

    /// A scale of another scheme, or an adapter, would change what the model computes.
    pub fn refuse_unused(&self, matters: impl Fn(&str) -> bool) -> Result {
        let Some(name) = self.listing.tensors.keys().find(|name| !self.used.contains(*name) && matters(name)) else {
            return Ok(());
        };
        Err(error!(
            Unsupported,
            "{} has {name}, which would not be applied; keep adapters in files of their own, and use 16-bit weights \
             or FP8 ones with a scale for each matrix or row",
            self.listing.path
        ))
    }

    fn norm(&mut self, part: Part) -> Result<Found> {
        let [scale, weight] = ["scale", "weight"].map(|last| format!("{}{}.{last}", self.prefix, part.name));
        let weight = self.take(if self.has(&scale) { scale } else { weight }, &[part.outputs()])?;
        Ok(Found { part, weight, bias: None, scale: None, fp8: false, copies: None })
    }

    fn linear(&mut self, part: Part, inputs: usize) -> Result<Found> {
        let (module, outputs) = (format!("{}{}", self.prefix, part.name), part.outputs());
        let marker = self.listing.tensors.get(&format!("{}{MARKER}", self.prefix));
        let is_widened = self.format(&module)?.full_precision_matrix_mult == Some(true)
            || marker.is_some_and(|marker| marker.values() == 2);
        let weight = self.take(format!("{module}.weight"), &[outputs, inputs])?;
        let bias = self.take(format!("{module}.bias"), &[outputs])?;
        let scale = self.scale(&module, outputs)?;
        // Each token gets a scale of its own, so those of inputs are not needed.
        self.used.extend([".scale_input", ".input_scale", OWN_FORMAT].map(|last| format!("{module}{last}")));
        let fused =
            part.fused.as_ref().map(|name| ["weight", "bias"].map(|last| format!("{}{name}.{last}", self.prefix)));
        let copies = match fused.filter(|[weight, _]| self.has(weight)) {
            Some([weight, bias]) => {
                Some([self.take(weight, &[3 * outputs, inputs])?, self.take(bias, &[3 * outputs])?])
            }
            None => None,
        };
        let fp8 = self.listing.tensors[&weight].dtype == "F8_E4M3" && !is_widened;
        Ok(Found { part, weight, bias: Some(bias), scale, fp8, copies })
    }

    fn format(&self, module: &str) -> Result<Format> {
        let (own, path, layers) = (format!("{module}{OWN_FORMAT}"), &self.listing.path, &self.formats.layers);
        let settings: Format = match self.has(&own) {
            true => parse(&format!("{own} in {path}"), self.listing.notes.get(&own).map_or("", String::as_str))?,
            false => layers
                .get(&module[self.prefix.len()..])
                .or(layers.get(module))
                .and_then(Layer::format)
                .unwrap_or_default(),
        };
        match settings.format.as_deref() {
            None | Some("float8_e4m3fn" | "float8_e5m2") => Ok(settings),
            Some(other) => Err(error!(
                Unsupported,
                "{module} has the format '{other}' in {path}, which is not supported; use a 16-bit or FP8 checkpoint"
            )),
        }
    }

    fn scale(&mut self, module: &str, outputs: usize) -> Result<Option<String>> {
        let [old, new] = ["scale_weight", "weight_scale"].map(|last| format!("{module}.{last}"));
        ensure!(
            !(self.has(&old) && self.has(&new)),
            BadFile,
            "{module} in {} has both scale_weight and weight_scale; use a checkpoint with one of them",
            self.listing.path
        );
        let Some(name) = [old, new].into_iter().find(|name| self.has(name)) else { return Ok(None) };
        let scales = self.floats(&name)?;
        if scales.values() != 1 && (scales.values() != outputs || scales.shape[0] != outputs) {
            return Err(self.has_other_shape(&name, format_args!("one scale, or one for each of {outputs} rows")));
        }
        self.used.insert(name.clone());
        Ok(Some(name))
    }

    fn has(&self, name: &str) -> bool {
        self.listing.tensors.contains_key(name)
    }

    fn take(&mut self, name: String, shape: &[usize]) -> Result<String> {
        if self.floats(&name)?.shape != shape {
            return Err(self.has_other_shape(&name, format_args!("{shape:?}")));
        }
        self.used.insert(name.clone());
        Ok(name)
    }

    fn floats(&self, name: &str) -> Result<&Entry> {
        let path = &self.listing.path;
        let entry = self.listing.tensors.get(name).ok_or_else(|| {
            error!(BadFile, "{path} has no tensor {name}, which FLUX.1 has; if it is sharded, give its whole folder")
        })?;
        let dtype = &entry.dtype;
        ensure!(
            entry.is_float(),
            Unsupported,
            "{name} is {dtype} in {path}, which is not supported; use a 16-bit or FP8 checkpoint"
        );
        Ok(entry)
    }

    fn has_other_shape(&self, name: &str, wanted: std::fmt::Arguments) -> Error {
        let (path, shape) = (&self.listing.path, &self.listing.tensors[name].shape);
        error!(
            BadFile,
            "{name} in {path} has shape {shape:?}, but the model needs {wanted}; use tensors of one checkpoint"
        )
    }
}
