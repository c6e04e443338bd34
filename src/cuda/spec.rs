//! One instance of a kernel: a file of kernels/, the constants that specialise it, and its block.

use super::DeviceStruct;
use include_dir::{Dir, File, include_dir};
use std::fmt::Display;

static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

/// Making one needs no GPU, so plans can be checked and compiled anywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelSpec {
    /// The function's name, as profilers show it.
    pub name: String,
    file: &'static str,
    pub threads: usize,
    pub shared_bytes: usize,
    /// Blocks in a cluster.
    pub cluster: usize,
    constants: String,
    structs: String,
}

impl KernelSpec {
    pub fn new(name: impl Into<String>, file: &'static str, threads: usize, shared_bytes: usize) -> Self {
        let name = name.into();
        let (constants, structs) = Default::default();
        Self { name: name.clone(), file, threads, shared_bytes, cluster: 1, constants, structs }
            .define("KERNEL_NAME", name)
            .define("THREADS", threads)
            .define("SHARED_BYTES", shared_bytes)
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.constants += &format!("#define {name} {value}\n");
        self
    }

    /// Defines a float by an exact quotient of integers, which no locale can misread.
    pub fn define_reciprocal(self, name: &str, divisor: u32) -> Self {
        self.define(name, format_args!("(float(1) / {divisor})"))
    }

    /// The same for any float, by its bits.
    pub fn define_float(self, name: &str, value: f32) -> Self {
        self.define(name, format_args!("__uint_as_float({:#x})", value.to_bits()))
    }

    pub fn clustered(self, cluster: usize) -> Self {
        Self { cluster, ..self }.define("CLUSTER", cluster)
    }

    /// Declares a struct to the kernel. Those that it points to must come first.
    pub fn using<T: DeviceStruct>(mut self) -> Self {
        self.structs += &T::definition();
        self
    }

    /// Whether it is a portable product (kernels/linear/gemm.cuh) that multiplies FP8 as it is.
    pub(super) fn uses_fp8_mma(&self) -> bool {
        let has = |constant: &str| self.constants.lines().any(|line| line.strip_prefix("#define ") == Some(constant));
        has("FP8 1") && !has("WIDEN_FP8 1") && (has("MAINLOOP 0") || has("MAINLOOP 1"))
    }

    /// The main file, then every file that it reaches by `#include`, as (name, text).
    pub(super) fn sources(&self) -> Vec<(&str, &str)> {
        let mut sources = vec![(self.file, self.text_of(self.file))];
        let mut next = 0;
        while let Some(&(_, text)) = sources.get(next) {
            for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
                if sources.iter().all(|&(known, _)| known != name) {
                    sources.push((name, self.text_of(name)));
                }
            }
            next += 1;
        }
        sources
    }

    fn text_of(&self, name: &str) -> &str {
        match name {
            "constants.h" => &self.constants,
            "params.h" => &self.structs,
            _ => SOURCES.get_file(name).and_then(File::contents_utf8).unwrap_or_else(|| panic!("no kernels/{name}")),
        }
    }
}
