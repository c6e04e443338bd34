//! How a description names a checkpoint's modules.

use super::Affine;
use crate::checkpoint::TensorFile;
use crate::host::Result;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

/// The modules under a prefix.
pub struct Modules {
    file: Arc<TensorFile>,
    prefix: String,
    /// All that were asked for, under any prefix, and whether each has a bias.
    used: Rc<RefCell<HashMap<String, bool>>>,
}

impl Modules {
    /// `prefix` is empty, or ends in a dot.
    pub fn new(file: &Arc<TensorFile>, prefix: &str) -> Self {
        Self { file: file.clone(), prefix: prefix.into(), used: Rc::default() }
    }

    pub fn under(&self, name: &str) -> Self {
        Self { file: self.file.clone(), prefix: format!("{}{name}.", self.prefix), used: self.used.clone() }
    }

    /// A matrix of `[outputs, inputs]`, or a norm of `[width]`.
    pub fn get(&self, name: &str, shape: &[usize], has_bias: bool) -> Result<Affine> {
        let module = Affine::new(&self.file, format!("{}{name}", self.prefix), shape, has_bias)?;
        self.used.borrow_mut().insert(module.name.clone(), has_bias);
        Ok(module)
    }

    /// Another tensor in one of the modules, such as an adapter's or a scale, would change what that computes.
    pub fn check_none_is_left_out(&self) -> Result {
        let used = self.used.borrow();
        for name in self.file.names() {
            let mut cuts = name.match_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
            let is_left_out = cuts.any(|(module, part)| {
                used.get(module).is_some_and(|&has_bias| part != "weight" && !(has_bias && part == "bias"))
            });
            ensure!(
                !is_left_out,
                Unsupported,
                "{} has a tensor {name}, for which its config has no place; merge any adapter, and use files of one \
                 checkpoint",
                self.file.path().display()
            );
        }
        Ok(())
    }
}
