//! LoRA files: which rows each of their keys changes, and adding that change.

use super::names::{Module, Part, Scheme};
use super::peft::PeftConfig;
use crate::checkpoint::TensorFile;
use crate::host::{Error, Location, Result};
use crate::ops::linear::RightFactor;
use safetensors::Dtype;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

/// Published files have up to about 256.
const LARGEST_RANK: usize = 2048;
/// Of down, of up and of alpha.
const ENDINGS: [&[&str]; 3] = [
    &[".lora_A.weight", ".lora_down.weight", ".down.weight"],
    &[".lora_B.weight", ".lora_up.weight", ".up.weight"],
    &[".alpha"],
];
const TEXT_ENCODERS: [&str; 2] = ["lora_te", "text_encoder"];

pub struct Lora {
    pub path: Location,
    pub strength: f32,
    pub skips_text_encoders: bool,
}

/// Adds factor·up·down to a part of a module.
pub struct Update {
    file: Arc<TensorFile>,
    part: Part,
    down: String,
    up: String,
    rank: usize,
    factor: f32,
    /// `down`, from the first of the part's rows that is merged to the last, and how many are left.
    held: Mutex<Option<(Arc<RightFactor>, usize)>>,
}

/// What comes before a key's ending, in each form, with the index of its module.
pub struct Targets<'a>(&'a [Module], HashMap<String, (usize, Part)>);

impl<'a> Targets<'a> {
    /// Underscored names cannot be split, so every key is made from the model's names.
    pub fn of(modules: &'a [Module]) -> Self {
        let mut targets = HashMap::new();
        for (index, module) in modules.iter().enumerate().filter(|(_, module)| module.inputs.is_some()) {
            let forms = [
                (module.parts(Scheme::Diffusers), "transformer.", "lora_transformer_"),
                (module.parts(Scheme::Bfl), "diffusion_model.", "lora_unet_"),
                (Vec::from_iter(module.xlabs.clone()), "diffusion_model.", "lora_unet_"),
            ];
            for (parts, dotted, underscored) in forms {
                for part in parts {
                    let name = &part.name;
                    let keys =
                        [name.clone(), format!("{dotted}{name}"), underscored.to_owned() + &name.replace('.', "_")];
                    targets.extend(keys.map(|key| (key, (index, part.clone()))));
                }
            }
        }
        Self(modules, targets)
    }
}

impl Lora {
    /// Checks every key, and gives each update with the index of its module. Those that add nothing are left out.
    pub fn open(&self, targets: &Targets) -> Result<Vec<(usize, Update)>> {
        let file = Arc::new(TensorFile::open(&self.path)?);
        let (adapters, path) = (self.adapters(&file, targets)?, self.path.display());
        let names = Vec::from_iter(adapters.keys().map(|key| targets.1[key].1.name.as_str()));
        let config = PeftConfig::of(&file)?;
        let alphas = config.alphas(&names)?;
        let mut updates = Vec::<(usize, Update)>::new();
        for ((key, [down, up, alpha]), configured) in adapters.into_iter().zip(alphas) {
            let (index, part) = targets.1[&key].clone();
            let (Some(down), Some(up)) = (down, up) else {
                return Err(error!(BadFile, "{path} lacks the down or the up matrix of {key}; download it again"));
            };
            let rank =
                rank_of(&file, [&down, &up], [part.outputs(), targets.0[index].inputs.expect("it is a linear")])?;
            let is_twin = |other: &Part| part.runs.iter().any(|run| other.overlaps(run).next().is_some());
            if let Some((_, twin)) = updates.iter().find(|(other, update)| *other == index && is_twin(&update.part)) {
                return Err(error!(
                    BadFile,
                    "{path} has both {down} and {}, for the same weights; keep one", twin.down
                ));
            }
            let alpha = alpha.map(|name| read_alpha(&file, &name)).transpose()?.or(configured);
            let factor = self.strength * alpha.map_or(1.0, |alpha| alpha / config.divisor(rank));
            updates.push((index, Update { file: file.clone(), part, down, up, rank, factor, held: Mutex::default() }));
        }
        updates.retain(|(_, update)| update.factor != 0.0);
        Ok(updates)
    }

    /// The names of each target's tensors, as [`ENDINGS`] lists them.
    fn adapters(&self, file: &TensorFile, targets: &Targets) -> Result<BTreeMap<String, [Option<String>; 3]>> {
        let (mut adapters, path) = (BTreeMap::<_, [Option<String>; 3]>::new(), self.path.display());
        let mut names = file.names();
        names.sort_unstable();
        for name in names {
            if TEXT_ENCODERS.iter().any(|start| name.starts_with(start)) {
                ensure!(
                    self.skips_text_encoders,
                    Unsupported,
                    "{path} has {name}, which is for a text encoder and would not be applied; set \
                     config.skip_text_encoder_loras to load its other keys"
                );
                continue;
            }
            let split = ENDINGS.iter().enumerate().find_map(|(role, endings)| {
                endings.iter().find_map(|ending| name.strip_suffix(ending)).map(|key| (role, key))
            });
            let (role, key) = split.filter(|(_, key)| targets.1.contains_key(*key)).ok_or_else(|| {
                error!(
                    Unsupported,
                    "{path} has {name}, which would not be applied; use a plain LoRA of this model's linear layers, \
                     not DoRA, LoHa, LoKr or a control LoRA"
                )
            })?;
            if let Some(twin) = adapters.entry(key.to_owned()).or_default()[role].replace(name.clone()) {
                return Err(error!(BadFile, "{path} has both {name} and {twin}, for the same weights; keep one"));
            }
        }
        ensure!(!adapters.is_empty(), BadFile, "{path} has no keys for the transformer; leave it out");
        Ok(adapters)
    }
}

fn rank_of(file: &TensorFile, [down, up]: [&str; 2], [outputs, inputs]: [usize; 2]) -> Result<usize> {
    let (rank, path) = (file.shape(down)?.first().copied().unwrap_or(0), file.path().display());
    ensure!(
        (1..=LARGEST_RANK).contains(&rank),
        Unsupported,
        "{down} in {path} has rank {rank}; it must be from 1 to {LARGEST_RANK}"
    );
    for (name, wanted) in [(down, [rank, inputs]), (up, [outputs, rank])] {
        let shape = file.shape(name)?;
        ensure!(
            shape == wanted,
            BadFile,
            "{name} in {path} has shape {shape:?}, but the model needs {wanted:?}; use a LoRA that was made for it"
        );
        file.check(name, shape)?;
    }
    Ok(rank)
}

/// Trainers save it in whatever type it happened to have.
fn read_alpha(file: &TensorFile, name: &str) -> Result<f32> {
    let wrong = || -> Error {
        error!(BadFile, "{name} in {} is not one finite number; download it again", file.path().display())
    };
    let shape = file.shape(name)?;
    if shape.iter().any(|&size| size != 1) {
        return Err(wrong());
    }
    let alpha = match file.dtype(name)? {
        Some(Dtype::I32) => bytemuck::pod_read_unaligned::<i32>(&file.read_raw(name, 0..4)?) as f32,
        Some(Dtype::I64) => bytemuck::pod_read_unaligned::<i64>(&file.read_raw(name, 0..8)?) as f32,
        Some(Dtype::F64) => bytemuck::pod_read_unaligned::<f64>(&file.read_raw(name, 0..8)?) as f32,
        _ => file.check(name, shape).and_then(|()| file.read(name))?[0],
    };
    if alpha.is_finite() { Ok(alpha) } else { Err(wrong()) }
}

impl Update {
    pub fn changes(&self, rows: &Range<usize>) -> bool {
        self.part.overlaps(rows).next().is_some()
    }

    /// `weights` are those `rows` of the module.
    pub fn add_to(&self, weights: &mut [f32], rows: &Range<usize>) -> Result {
        let inputs = weights.len() / rows.len();
        for [stored, own] in self.part.overlaps(rows) {
            let mut up = self.file.read_part(&self.up, stored.start * self.rank..stored.end * self.rank)?;
            up.iter_mut().for_each(|value| *value *= self.factor);
            let changed = &mut weights[(own.start - rows.start) * inputs..][..own.len() * inputs];
            self.down_for(own.len())?.add_product(&up, changed)?;
        }
        Ok(())
    }

    /// Every piece of rows needs all of it, so the pieces share one copy, which the last of them frees.
    fn down_for(&self, rows: usize) -> Result<Arc<RightFactor>> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let (down, left) = match held.take() {
            Some(both) => both,
            None => (RightFactor::new(&self.file.read(&self.down)?, self.rank)?.into(), self.part.outputs()),
        };
        *held = (left > rows).then(|| (down.clone(), left - rows));
        Ok(down)
    }
}
