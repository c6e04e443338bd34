//! NVRTC, bound by hand so that one binary serves CUDA 12 and 13.

use super::code_target::Format;
use super::libraries::{self, Wanted, symbol};
use crate::host::{Hazard, Result, Runtime};
use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_void};

const WANTED: Wanted = Wanted {
    title: "NVRTC, NVIDIA's kernel compiler,",
    file: |major| if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") },
    wheel_folder: "cuda_nvrtc",
    companion: Some(if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so." }),
    remedy: "Install it with `pip install nvidia-cuda-nvrtc-cu12` or with a CUDA toolkit no newer than the driver",
};

/// The first with mma.sync for FP8.
const FP8_MMA_VERSION: [c_int; 2] = [12, 4];
static COMPILING: Hazard = Hazard::new("compiling kernels");

/// What the kernels to compile ask of a copy.
#[derive(Clone, Copy)]
pub struct Needs {
    pub capability: u32,
    pub fp8_mma: bool,
}

type Program = *mut c_void;
type Texts = *const *const c_char;

functions! {
    pub struct Nvrtc {
        count_architectures: nvrtcGetNumSupportedArchs(*mut c_int),
        list_architectures: nvrtcGetSupportedArchs(*mut c_int),
        create: nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts),
        compile: nvrtcCompileProgram(Program, c_int, Texts),
        destroy: nvrtcDestroyProgram(*mut Program),
        log_size: nvrtcGetProgramLogSize(Program, *mut usize),
        log: nvrtcGetProgramLog(Program, *mut u8),
        cubin_size: nvrtcGetCUBINSize(Program, *mut usize),
        cubin: nvrtcGetCUBIN(Program, *mut u8),
        ptx_size: nvrtcGetPTXSize(Program, *mut usize),
        ptx: nvrtcGetPTX(Program, *mut u8),
    }
}

pub struct Compiled {
    cubin: Vec<u8>,
    /// With its NUL.
    ptx: Vec<u8>,
    /// Warnings, and each kernel's registers and spills.
    pub log: String,
}

impl Compiled {
    pub fn image(&self, format: Format) -> &[u8] {
        if format == Format::Cubin { &self.cubin } else { &self.ptx }
    }
}

impl Nvrtc {
    /// Finds an NVRTC of at most CUDA `newest_major` that meets the needs.
    /// Returns it with a description of where it was.
    pub fn find(runtime: &Runtime, newest_major: i32, needs: Needs) -> Result<(Self, String)> {
        COMPILING.run(|| libraries::open(&WANTED, runtime, newest_major, |library| Self::accept(library, needs)))
    }

    fn accept(library: &Library, Needs { capability, fp8_mma }: Needs) -> std::result::Result<Self, String> {
        let (nvrtc, mut count) = (Self::bind(library)?, 0);
        // SAFETY: the list of architectures has the length that NVRTC asks for, and `GetVersion` is that of nvrtc.h.
        unsafe {
            (nvrtc.count_architectures)(&mut count);
            let mut known = vec![0; count as usize];
            (nvrtc.list_architectures)(known.as_mut_ptr());
            if !known.contains(&(capability as c_int)) {
                return Err(format!("too old for sm_{capability}"));
            }
            type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            let ([mut major, mut minor], [least_major, least_minor]) = (FP8_MMA_VERSION, FP8_MMA_VERSION);
            if let Ok(get_version) = symbol::<GetVersion>(library, "nvrtcVersion") {
                get_version(&mut major, &mut minor);
            }
            if fp8_mma && [major, minor] < FP8_MMA_VERSION {
                return Err(format!(
                    "version {major}.{minor}, but FP8 products on sm_{capability} need {least_major}.{least_minor} or later"
                ));
            }
            Ok(nvrtc)
        }
    }

    /// Compiles the first of `sources`, which are (name, text); the others are its headers.
    pub fn compile(&self, sources: &[(&str, &str)], flags: &[String]) -> Result<Compiled> {
        let (_names, names) = c_strings(sources.iter().map(|source| source.0));
        let (_texts, texts) = c_strings(sources.iter().map(|source| source.1));
        let (_options, options) = c_strings(flags.iter().map(String::as_str));
        let headers = sources.len() as c_int - 1;
        let mut program = std::ptr::null_mut();
        // SAFETY: every array has the length passed with it and outlives the program, which is destroyed once.
        // Each output is read into a vector of the size that NVRTC reports.
        COMPILING.run(|| unsafe {
            let code =
                (self.create)(&mut program, texts[0], names[0], headers, texts[1..].as_ptr(), names[1..].as_ptr());
            ensure!(code == 0, Cuda, "nvrtcCreateProgram failed with code {code}");
            let code = (self.compile)(program, flags.len() as c_int, options.as_ptr());
            let read = |get_size: unsafe extern "C" fn(_, _) -> _, get_bytes: unsafe extern "C" fn(_, _) -> _| {
                let mut size = 0;
                get_size(program, &raw mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    get_bytes(program, bytes.as_mut_ptr());
                }
                bytes
            };
            let log = String::from_utf8_lossy(&read(self.log_size, self.log)).trim_end_matches(['\0', '\n']).to_owned();
            let (cubin, ptx) = (read(self.cubin_size, self.cubin), read(self.ptx_size, self.ptx));
            (self.destroy)(&mut program);
            ensure!(code == 0, Cuda, "NVRTC cannot compile {} (code {code}): {log}", sources[0].0);
            Ok(Compiled { cubin, ptx, log })
        })
    }
}

/// The strings, and pointers that are valid while those live.
fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> = texts.map(|text| CString::new(text).expect("kernel sources hold no NUL")).collect();
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    (owned, pointers)
}
