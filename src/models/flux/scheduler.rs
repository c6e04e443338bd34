//! The noise levels of a sampling loop, as diffusers' FlowMatchEulerDiscreteScheduler gives them to FLUX.1.

use crate::checkpoint::{names_folder, read_json};
use crate::host::{Location, Result};
use crate::models::checks::{in_file, require};

const CLASS: &str = "FlowMatchEulerDiscreteScheduler";
const FILE: &str = "scheduler_config.json";

config_file! {
    #[derive(Clone)]
    pub struct Scheduler {
        _class_name: String = CLASS.into(),
        num_train_timesteps: f64 = 1000.0,
        shift: f64 = 1.0,
        use_dynamic_shifting: bool,
        base_shift: f64 = 0.5,
        max_shift: f64 = 1.15,
        base_image_seq_len: f64 = 256.0,
        max_image_seq_len: f64 = 4096.0,
        time_shift_type: String = "exponential".into(),
        shift_terminal: Option<f64>,
        invert_sigmas: bool,
        use_karras_sigmas: bool,
        use_exponential_sigmas: bool,
        use_beta_sigmas: bool,
        use_flow_sigmas: bool,
        stochastic_sampling: bool,
    }
}

impl Scheduler {
    /// That of dev, whose levels stay high for longer in a larger image, or else schnell's even ones.
    pub fn published(is_dev: bool) -> Self {
        Self { use_dynamic_shifting: is_dev, ..Self::default() }
    }

    /// The config's file, or the folder of the scheduler or of its pipeline.
    pub fn open(path: &Location) -> Result<Self> {
        let mut file = path.clone();
        if names_folder(path)? {
            file = if path.join(FILE).exists()? { path.join(FILE) } else { path.join("scheduler").join(FILE) };
        }
        let scheduler: Self = read_json(&file)?;
        in_file(file.path(), || scheduler.check()).map(|()| scheduler)
    }

    /// That of the pipeline whose folder this is, or whose transformer's.
    pub fn beside(transformer: &Location) -> Result<Option<Self>> {
        let parent = transformer.path().parent().filter(|_| transformer.path().ends_with("transformer"));
        let folder = parent.map_or(transformer.clone(), |parent| transformer.with_path(parent));
        let is_pipeline = names_folder(transformer)?
            && (folder.join("model_index.json").exists()? || folder.join("scheduler").join(FILE).exists()?);
        is_pipeline.then(|| Self::open(&folder.join("scheduler").join(FILE))).transpose()
    }

    fn check(&self) -> Result {
        require(self._class_name == CLASS, "_class_name", &self._class_name, CLASS)?;
        require(self.num_train_timesteps == 1000.0, "num_train_timesteps", self.num_train_timesteps, "1000")?;
        require(self.shift > 0.0, "shift", self.shift, "above 0")?;
        let (kind, lengths) = (self.time_shift_type.as_str(), [self.base_image_seq_len, self.max_image_seq_len]);
        require(["exponential", "linear"].contains(&kind), "time_shift_type", kind, "exponential or linear")?;
        require(lengths[0] != lengths[1], "max_image_seq_len", lengths[1], "another than base_image_seq_len")?;
        let terminal = self.shift_terminal.unwrap_or(0.0);
        require((0.0..1.0).contains(&terminal), "shift_terminal", terminal, "from 0 to below 1")?;
        let refused = [
            ("invert_sigmas", self.invert_sigmas),
            ("use_karras_sigmas", self.use_karras_sigmas),
            ("use_exponential_sigmas", self.use_exponential_sigmas),
            ("use_beta_sigmas", self.use_beta_sigmas),
            ("use_flow_sigmas", self.use_flow_sigmas),
            ("stochastic_sampling", self.stochastic_sampling),
        ];
        refused.into_iter().try_for_each(|(field, is_set)| require(!is_set, field, true, "false"))
    }

    /// The noise level before `step`, which counts from 0. After the last it is 0.
    pub fn sigma(&self, step: usize, steps: usize, image_tokens: usize) -> f32 {
        let share =
            (image_tokens as f64 - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len);
        let mu = self.base_shift + share * (self.max_shift - self.base_shift);
        let shift = match (self.use_dynamic_shifting, self.time_shift_type.as_str()) {
            (false, _) => self.shift,
            (true, "linear") => mu,
            (true, _) => mu.exp(),
        };
        let shifted = |step: usize| {
            let left = 1.0 - step as f64 / steps as f64;
            shift * left / (1.0 + (shift - 1.0) * left)
        };
        match self.shift_terminal.filter(|&terminal| terminal != 0.0 && (1..steps).contains(&step)) {
            Some(terminal) => (1.0 - (1.0 - shifted(step)) / (1.0 - shifted(steps - 1)) * (1.0 - terminal)) as f32,
            None => shifted(step) as f32,
        }
    }
}
