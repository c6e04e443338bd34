//! Finding NVIDIA's user-space libraries, of CUDA 12 or 13. cudarc's loader takes no path and sees only one major
//! version.

use crate::host::{Result, Runtime};
use libloading::Library;
use std::path::{Path, PathBuf};

pub struct Wanted {
    pub title: &'static str,
    /// Its file name under a major version of CUDA.
    pub file: fn(i32) -> String,
    /// Its folder within the CUDA 12 wheels.
    pub wheel_folder: &'static str,
    /// The start of the name of a library beside it that it opens by bare name.
    pub companion: Option<&'static str>,
    pub remedy: &'static str,
}

enum Place {
    Folder(PathBuf),
    AlreadyLoaded,
    SystemLoader,
}

/// Opens the first copy, of at most CUDA `newest_major`, that `accept` takes. The library then stays loaded, because
/// NVIDIA's are not made to be unloaded. Returns it with a description of where it was.
pub fn open<T>(
    wanted: &Wanted,
    runtime: &Runtime,
    newest_major: i32,
    accept: impl Fn(&Library) -> std::result::Result<T, String>,
) -> Result<(T, String)> {
    let names: Vec<_> = (12..=newest_major.min(13)).rev().map(wanted.file).collect();
    let mut tried = Vec::new();
    for place in places(wanted, runtime) {
        let mut outcome = match &place {
            Place::Folder(folder) => folder.display().to_string(),
            Place::AlreadyLoaded => "the libraries already loaded".into(),
            Place::SystemLoader => "the system loader".into(),
        };
        for name in &names {
            let Some(opened) = open_at(&place, name, wanted.companion) else { continue };
            match opened.and_then(|library| accept(&std::mem::ManuallyDrop::new(library))) {
                Ok(found) => return Ok((found, format!("{name} from {outcome}"))),
                Err(reason) => outcome += &format!(" ({name}: {reason})"),
            }
        }
        tried.push(outcome);
    }
    Err(error!(
        Unavailable,
        "{} was not found. {}, or name its folder in the runtime's library_path or in INLAY_LIBRARY_PATH. \
         Tried {} in: {}",
        wanted.title,
        wanted.remedy,
        names.join(" and "),
        tried.join("; ")
    ))
}

/// # Safety
/// `T` must be the function's type, and the library must stay loaded.
pub unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> std::result::Result<T, String> {
    // SAFETY: the caller's promise.
    unsafe { library.get(name) }.map(|function| *function).map_err(|_| format!("lacks {name}"))
}

/// Declares a struct of a library's functions, which all return a status, and its `bind`.
macro_rules! functions {
    ($visibility:vis struct $name:ident { $($field:ident: $symbol:ident($($argument:ty),* $(,)?),)* }) => {
        $visibility struct $name { $($field: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)* }

        impl $name {
            fn bind(library: &libloading::Library) -> std::result::Result<Self, String> {
                // SAFETY: the signatures are those of NVIDIA's header, and `open` never unloads a library.
                unsafe { Ok(Self { $($field: $crate::cuda::libraries::symbol(library, stringify!($symbol))?,)* }) }
            }
        }
    };
}

/// The host's folders, then NVIDIA's own order: loaded, wheels, conda, the system loader, a toolkit.
fn places(wanted: &Wanted, runtime: &Runtime) -> Vec<Place> {
    // An empty one would name the working directory.
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let under =
        |root: PathBuf, folders: &'static [&str]| folders.iter().map(move |folder| Place::Folder(root.join(folder)));
    let mut places: Vec<_> = runtime.library_dirs.iter().cloned().map(Place::Folder).collect();
    places.push(Place::AlreadyLoaded);
    for site in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).flat_map(site_packages) {
        let (new, old) = if cfg!(windows) { ("cu13/bin/x86_64", "bin") } else { ("cu13/lib", "lib") };
        places.push(Place::Folder(site.join("nvidia").join(new)));
        places.push(Place::Folder(site.join("nvidia").join(wanted.wheel_folder).join(old)));
        // There, PyTorch has its own copies instead of those wheels.
        places.extend(cfg!(windows).then(|| Place::Folder(site.join("torch/lib"))));
    }
    let conda = if cfg!(windows) { &["Library/bin"] } else { &["lib"] };
    places.extend(variable("CONDA_PREFIX").into_iter().flat_map(|root| under(root, conda)));
    places.push(Place::SystemLoader);
    let toolkit = if cfg!(windows) { &["bin/x64", "bin"] } else { &["lib64", "lib"] };
    let roots = [variable("CUDA_PATH"), variable("CUDA_HOME"), cfg!(unix).then(|| "/usr/local/cuda".into())];
    places.extend(roots.into_iter().flatten().flat_map(|root| under(root, toolkit)));
    places
}

fn site_packages(environment: PathBuf) -> Vec<PathBuf> {
    if cfg!(windows) {
        return vec![environment.join("Lib/site-packages")];
    }
    entries_starting(&environment.join("lib"), "python3").map(|python| python.join("site-packages")).collect()
}

fn entries_starting(folder: &Path, start: &str) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(start)).map(|entry| entry.path())
}

/// `None` when the library is not there.
fn open_at(place: &Place, name: &str, companion: Option<&str>) -> Option<std::result::Result<Library, String>> {
    // SAFETY: opening runs a library's initialisers. These are NVIDIA's, from places that the host or its user chose.
    unsafe {
        match place {
            Place::Folder(folder) => folder.join(name).exists().then(|| {
                companion
                    .into_iter()
                    .flat_map(|start| entries_starting(folder, start))
                    .for_each(|path| std::mem::forget(Library::new(path)));
                Library::new(folder.join(name)).map_err(|cause| {
                    std::error::Error::source(&cause).map_or_else(|| cause.to_string(), ToString::to_string)
                })
            }),
            #[cfg(unix)]
            Place::AlreadyLoaded => {
                libloading::os::unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
                    .ok()
                    .map(|library| Ok(library.into()))
            }
            #[cfg(windows)]
            Place::AlreadyLoaded => {
                libloading::os::windows::Library::open_already_loaded(name).ok().map(|library| Ok(library.into()))
            }
            Place::SystemLoader => Library::new(name).ok().map(Ok),
        }
    }
}
