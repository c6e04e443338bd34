//! The declarations that every family has in the same form. `make header` expands them before cbindgen reads them.

/// A struct that crosses the ABI and may grow. It starts with `struct_size`. Its fields must be numbers or nullable
/// pointers, and are zero unless they have a default. `filled by` names the export that writes the defaults.
macro_rules! c_struct {
    ($(#[$doc:meta])* struct $name:ident $(filled by $init:ident($argument:ident))? {
        $($(#[$field_doc:meta])* $field:ident: $type:ty $(= $default:expr)?,)*
    }) => {
        $(#[$doc])*
        #[repr(C)]
        pub struct $name {
            pub struct_size: u64,
            $($(#[$field_doc])* pub $field: $type,)*
        }

        // SAFETY: the fields are numbers and nullable pointers, and the assertion leaves no room for padding.
        unsafe impl $crate::abi::convert::Growable for $name {
            const DEFAULT: Self = {
                assert!(size_of::<Self>() == size_of::<u64>() $(+ size_of::<$type>())*);
                // SAFETY: any bytes are valid for such fields.
                Self { $($($field: $default,)?)* ..unsafe { std::mem::zeroed() } }
            };
        }

        $(#[unsafe(no_mangle)]
        pub unsafe extern "C" fn $init($argument: *mut $name, struct_size: usize) {
            // SAFETY: the host has `struct_size` bytes there.
            unsafe { $crate::abi::convert::init($argument, struct_size) }
        })?
    };
}

/// An opaque C type, what the calls on it call their parameter, and the value that it stands for.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($argument:ident) = $value:ty) => {
        $(#[$doc])*
        pub struct $name;

        impl $crate::abi::handles::Handle for $name {
            type Value = $value;
            const NAME: &'static str = stringify!($name);
            const ARGUMENT: &'static str = stringify!($argument);
        }
    };
}

/// The life of an engine. The module's `settings(&config)` gives what has `workspace_size`, `precompile` and `start`.
/// Each of the further `sizes` is a function of that.
macro_rules! engine_exports {
    (
        $handle:ident($argument:ident) from $config:ident {
            workspace_size: $workspace_size:ident,
            precompile: $precompile:ident,
            $(#[$create_doc:meta])* create: $create:ident,
            destroy: $destroy:ident,
            $(last_error: $last_error:ident,)?
        }
        $(sizes { $($(#[$size_doc:meta])* $size:ident: $measure:expr,)* })?
    ) => { mod engine_exports {
        use super::*;
        use $crate::abi::{buffers::sized_buffer, convert::read_struct, guard, handles};

        #[doc = concat!(" The bytes that `", stringify!($create), "` needs, or 0 for a bad config.")]
        /// Needs no GPU, and no loaded weights.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $workspace_size(config: *const $config) -> usize {
            // SAFETY: the calling rules, for the config and what it points to.
            guard::guard(0, || unsafe { settings(&read_struct("config", config)?) }?.workspace_size())
        }

        $($($(#[$size_doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $size(config: *const $config) -> usize {
            // SAFETY: the calling rules, for the config and what it points to.
            guard::guard(0, || unsafe { settings(&read_struct("config", config)?) }.map($measure))
        })*)?

        #[doc = concat!(" Puts the kernels that `", stringify!($create), "` would need into the runtime's cache.")]
        /// They serve a GPU of this compute capability, such as 89, and later ones.
        /// Needs NVRTC, but no GPU and no loaded weights.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $precompile(config: *const $config, compute_capability: i32) -> i32 {
            let gpu = || $crate::cuda::Gpu::of_capability(compute_capability);
            // SAFETY: the calling rules, for the config and what it points to.
            guard::guard_status(|| unsafe { settings(&read_struct("config", config)?) }?.precompile(gpu()?))
        }

        /// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
        /// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
        $(#[$create_doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $create(
            config: *const $config,
            workspace: *mut std::ffi::c_void,
            workspace_size: usize,
        ) -> *mut $handle {
            // SAFETY: the calling rules; the workspace's size and alignment are checked.
            guard::guard(std::ptr::null_mut(), || unsafe {
                let query = stringify!($workspace_size);
                let checked = |needed| sized_buffer(named!(workspace), workspace_size, needed, query);
                Ok(handles::insert(settings(&read_struct("config", config)?)?.start(checked)?))
            })
        }

        /// Its queued work must be done and its graphs gone.
        #[unsafe(no_mangle)]
        pub extern "C" fn $destroy($argument: *mut $handle) -> i32 {
            guard::destroy($argument)
        }

        $(/// The same as `inlay_last_error`.
        #[unsafe(no_mangle)]
        pub extern "C" fn $last_error() -> *const std::ffi::c_char {
            guard::last_error()
        })?
    }};
}

/// The life of a model, once it is open. Its value has `weights_size` and `load`.
macro_rules! model_exports {
    ($handle:ident { weights_size: $size:ident, load: $load:ident, destroy: $destroy:ident, }) => {
        mod model_exports {
            use $crate::abi::{buffers::sized_buffer, guard, handles};

            #[doc = concat!(" The bytes that `", stringify!($load), "` needs, or 0 on failure.")]
            #[unsafe(no_mangle)]
            pub extern "C" fn $size(model: *const super::$handle) -> usize {
                guard::guard(0, || Ok(handles::share("model", model)?.weights_size))
            }

            /// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
            ///
            /// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
            /// on this model has finished. Its layout is private and may change in any release, so do not store it.
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $load(
                model: *mut super::$handle,
                weights: *mut std::ffi::c_void,
                weights_size: usize,
                stream: *mut std::ffi::c_void,
            ) -> i32 {
                guard::exclusive(model, |model| {
                    let weights = sized_buffer(named!(weights), weights_size, model.weights_size, stringify!($size))?;
                    // SAFETY: the calling rules; size and alignment were checked.
                    unsafe { model.load(weights, stream.into()) }
                })
            }

            /// What was made from the model keeps working, as long as its weight buffer lasts.
            #[unsafe(no_mangle)]
            pub extern "C" fn $destroy(model: *mut super::$handle) -> i32 {
                guard::destroy(model)
            }
        }
    };
}

/// Compute calls on one handle, under the struct that each takes. `export: body(extra)` calls
/// `body(engine, args, stream, extra)`, which has the engine to itself and may rely on the calling rules.
macro_rules! compute_exports {
    ($handle:ident($engine:ident) $(with $args:ident {
        $($(#[$doc:meta])* $export:ident: $body:ident $(($extra:expr))?,)*
    })+) => {
        $($($(#[$doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $export($engine: *mut $handle, args: *const $args, stream: *mut std::ffi::c_void) -> i32 {
            use $crate::abi::guard::compute;
            // SAFETY: the calling rules, and `compute` keeps other calls off the engine.
            unsafe { compute($engine, args, |engine, args| $body(engine, args, stream.into() $(, $extra)?)) }
        })*)+
    };
}
