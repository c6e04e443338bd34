//! A file of weights: in the official layout, from mamba-rs, or from the trainer, which uses the official names.

use super::{Optimiser, official};
use crate::checkpoint::sealed::{Checksum, Format, Label};
use crate::checkpoint::{TensorFile, names_folder};
use crate::host::{Location, Result, try_collect};
use crate::models::mamba3::{Activation, Parameters, Part, Shape, Tensor};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::ops::Range;
use std::str::FromStr;

/// What the names of a weight, and of AdamW's two moments of it, start with.
pub(super) const PREFIXES: [&str; 3] = ["", "optimizer.exp_avg.", "optimizer.exp_avg_sq."];

/// The authors save it also where it is the embedding.
const TIED_HEAD: &str = "lm_head.weight";

/// The label of the trainer's files.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub shape: Shape,
    /// `None` when the file has only weights.
    pub optimizer: Option<SavedProgress>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedProgress {
    pub steps: i64,
    pub skipped_steps: i64,
    /// `None` unless the run was in f16.
    pub loss_scale: Option<f32>,
    pub clean_steps: i32,
    /// Version 1 has none.
    pub settings: Option<Optimiser>,
}

impl SavedProgress {
    /// The counts must have room to grow, and AdamW raises its betas to the power of `steps`.
    pub fn check(self, path: &Location) -> Result<Self> {
        let counts = [
            ("steps", self.steps, i64::MAX / 2),
            ("skipped_steps", self.skipped_steps, i64::MAX / 2),
            ("clean_steps", self.clean_steps.into(), (i32::MAX - 1).into()),
        ];
        for (name, count, most) in counts {
            ensure!(
                (0..=most).contains(&count),
                BadFile,
                "{} has {name} as {count}, which must be from 0 to {most}; resume from another file",
                path.display()
            );
        }
        let settings = self.settings.map(|settings| settings.checked(&format!("in {}, ", path.display())));
        settings.transpose().map_err(|cause| error!(BadFile, "{cause}; resume from another file"))?;
        Ok(self)
    }
}

impl Format for Saved {
    const NAME: &'static str = "mamba3-model";
    const VERSION: u32 = 2;
}

enum Kind {
    Official,
    MambaRs,
    Trainer(Box<Label<Saved>>),
}

pub struct Checkpoint {
    pub shape: Shape,
    file: TensorFile,
    kind: Kind,
}

impl Checkpoint {
    /// `path` is a safetensors file, or a folder with one. Checks everything but the values.
    pub fn open(path: &Location) -> Result<Self> {
        let is_folder = names_folder(path)?;
        let folder = if is_folder { path.clone() } else { path.folder() };
        let file = match if is_folder { TensorFile::open_in(path) } else { TensorFile::open(path) } {
            // The authors' pickle stands for its folder, which has its converted form or says how to make that.
            Err(_) if path.path().ends_with("pytorch_model.bin") && path.exists()? => TensorFile::open_in(&folder)?,
            opened => opened?,
        };
        let (kind, shape, origin) = if let Some(label) = Label::<Saved>::read(&name_of(&file), |key| file.note(key))? {
            let shape = label.content.shape;
            (Kind::Trainer(Box::new(label)), shape, name_of(&file))
        } else if file.note("mamba_version").is_some() {
            (Kind::MambaRs, mamba_rs_shape(&file)?, name_of(&file))
        } else {
            let config = folder.join("config.json");
            (Kind::Official, official::read_shape(&config)?, config.display().to_string())
        };
        let checkpoint = Self { shape: shape.checked(&format!("in {origin}, "))?, file, kind };
        checkpoint.check_tensors()?;
        Ok(checkpoint)
    }

    pub fn progress(&self) -> Option<SavedProgress> {
        if let Kind::Trainer(label) = &self.kind { label.content.optimizer } else { None }
    }

    /// A tensor's name and shape in this file.
    fn stored(&self, tensor: &Tensor) -> (String, Vec<usize>) {
        if !matches!(self.kind, Kind::MambaRs) {
            return (tensor.name.clone(), tensor.shape.clone());
        }
        let name = tensor.name.replace("mixer.norm.", "norm_gate.").replace("backbone.", "").replace("mixer.", "");
        let sizes = tensor.shape.iter().copied();
        let shape = match tensor.part {
            Part::BBias | Part::CBias => sizes.step_by(2).collect(),
            _ => sizes.rev().collect(),
        };
        (name.replace("B_", "b_").replace("C_", "c_"), shape)
    }

    fn check_tensors(&self) -> Result {
        let (mut known, prefixes) = (HashSet::new(), &PREFIXES[..if self.progress().is_some() { 3 } else { 1 }]);
        for tensor in Parameters::of(&self.shape).tensors {
            let (name, shape) = self.stored(&tensor);
            for name in prefixes.iter().map(|prefix| format!("{prefix}{name}")) {
                self.file.check(&name, &shape)?;
                known.insert(name);
            }
        }
        let unused = |name: &str| match self.kind {
            Kind::Official => name == TIED_HEAD,
            Kind::MambaRs => name.ends_with(".norm_gate.weight") || name.starts_with("input_proj."),
            Kind::Trainer(_) => false,
        };
        match self.file.names().into_iter().find(|name| !known.contains(name) && !unused(name)) {
            Some(name) => Err(error!(
                BadFile,
                "{} has a tensor {name}, for which its config has no place; use files of one checkpoint",
                name_of(&self.file)
            )),
            None => Ok(()),
        }
    }

    /// Whether a tensor's rows can only be read all together, since they share a checksum or are stored as columns.
    pub fn reads_whole_tensors(&self) -> bool {
        !matches!(self.kind, Kind::Official)
    }

    /// Gives the dense values of each piece of `rows` to `take`, with the number of its first row.
    pub fn read(
        &self,
        prefix: &str,
        (tensor, rows): (&Tensor, Range<usize>),
        mut take: impl FnMut(usize, &[f32]) -> Result,
    ) -> Result {
        let (name, columns) = (format!("{prefix}{}", self.stored(tensor).0), tensor.columns());
        if matches!(self.kind, Kind::MambaRs) && tensor.is_matrix() {
            let (stored, rows) = (self.file.read(&name)?, tensor.rows());
            return tensor.pieces().try_for_each(|piece| {
                let places = (piece.start * columns..piece.end * columns).map(|at| at % columns * rows + at / columns);
                take(piece.start, &try_collect(places.map(|at| stored[at]))?)
            });
        }
        let (label, mut checksum) =
            (if let Kind::Trainer(label) = &self.kind { Some(label) } else { None }, Checksum::default());
        for piece in tensor.pieces_of(rows) {
            let values = self.file.read_part(&name, piece.start * columns..piece.end * columns)?;
            if label.is_some() {
                checksum.add(&values);
            }
            if tensor.part == Part::Embedding && self.shape.tie_embeddings && self.file.contains(TIED_HEAD) {
                self.file.check(TIED_HEAD, &tensor.shape)?;
                ensure!(
                    self.file.read_part(TIED_HEAD, piece.start * columns..piece.end * columns)? == values,
                    BadFile,
                    "{TIED_HEAD} in {} differs from the embedding, but tie_embeddings is true; set that to false",
                    name_of(&self.file)
                );
            }
            take(piece.start, &values)?;
        }
        label.map_or(Ok(()), |label| label.verify(&name_of(&self.file), &name, checksum))
    }
}

fn name_of(file: &TensorFile) -> String {
    file.path().display().to_string()
}

fn mamba_rs_shape(file: &TensorFile) -> Result<Shape> {
    fn note<T: FromStr>(file: &TensorFile, key: &str, default: Option<T>) -> Result<T> {
        let text = file.note(key);
        text.map_or(default, |text| text.parse().ok()).ok_or_else(|| {
            error!(
                BadFile,
                "the metadata of {} has {key} as {:?}; save it again",
                name_of(file),
                text.unwrap_or("missing")
            )
        })
    }
    let size = |key| note::<u32>(file, key, None).map(|size| size as usize);
    let version = size("mamba_version")?;
    ensure!(version == 3, Unsupported, "{} has mamba_version {version}; use a Mamba-3 model", name_of(file));
    // Without values, the input projection is the identity.
    let projects = !file.shape("input_proj.weight")?.contains(&0);
    let epsilon = note(file, "rms_norm_eps", Some(1e-5))?;
    Ok(Shape {
        hidden_size: size("d_model")?,
        layers: size("n_layers")?,
        inner_size: size("expand")? * size("d_model")?,
        head_size: size("headdim")?,
        state_size: size("d_state")?,
        groups: size("ngroups")?,
        rope_fraction: note(file, "rope_fraction", None)?,
        a_activation: Activation::HeavyTail,
        a_floor: note(file, "a_floor", None)?,
        output_norm: note(file, "is_outproj_norm", Some(false))?,
        mlp_size: 0,
        vocabulary_size: 0,
        input_size: if projects { size("input_dim")? } else { 0 },
        logits_size: 0,
        tie_embeddings: false,
        norm_epsilon: epsilon,
        mixer_epsilon: epsilon,
    })
}
