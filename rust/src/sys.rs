//! `kiln/runtime/kiln.h`, and the library that implements it.

use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::error::{Error, Result};

pub const CPU: c_int = 1;
pub const CUDA: c_int = 2;

/// Declares C's structs. A test has the C compiler check them against the header.
macro_rules! structs {
    ($($(#[$extra:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            $(#[$extra])*
            pub struct $name { $(pub $field: $type,)* }

            impl $name {
                #[allow(dead_code, reason = "not every struct starts from its defaults")]
                // SAFETY: each field is a number, a raw pointer or an optional function.
                pub const ZERO: Self = unsafe { std::mem::zeroed() };
            }
        )*

        #[cfg(test)]
        fn layouts_as_c_conditions() -> Vec<String> {
            let mut all = Vec::new();
            $(
                let name = stringify!($name);
                all.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    all.push(format!("offsetof({name}, {field}) == {offset}"));
                    all.push(format!("sizeof((({name}*)0)->{field}) == {}", size_of::<$type>()));
                )*
            )*
            all
        }
    };
}

pub type Job = unsafe extern "C" fn(state: *mut c_void, index: c_int);

structs! {
    DLDevice {
        device_type: c_int,
        device_id: i32,
    }
    #[derive(PartialEq, Eq)]
    DLDataType {
        code: u8,
        bits: u8,
        lanes: u16,
    }
    DLTensor {
        data: *mut c_void,
        device: DLDevice,
        ndim: i32,
        dtype: DLDataType,
        shape: *const usize,
        strides: *const isize,
        byte_offset: u64,
    }
    KilnTensorType {
        dtype: DLDataType,
        ndim: i32,
        shape: [usize; 8],
    }
    KilnSignature {
        device_type: c_int,
        input_count: usize,
        output_count: usize,
        scalar_count: usize,
    }
    KilnScalar {
        code: c_int,
        value: u64,
    }
    KilnLaunchOptions {
        scalars: *const KilnScalar,
        scalar_count: usize,
        stream: *mut c_void,
        scratch: *mut c_void,
        scratch_bytes: usize,
        allocate: Option<unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void>,
        release: Option<unsafe extern "C" fn(*mut c_void, *mut c_void)>,
        allocator_context: *mut c_void,
        parallel_for: Option<unsafe extern "C" fn(*mut c_void, c_int, Job, *mut c_void)>,
        parallel_context: *mut c_void,
        threads: c_int,
    }
    KilnGraph {
        data: *const u8,
        size: usize,
        format: c_int,
        examples: *const DLTensor,
        example_count: usize,
        keep_symbols: c_int,
    }
    KilnCompileOptions {
        target: *const c_char,
        server: *const c_char,
        timeout_seconds: f64,
        no_cache: c_int,
    }
    KilnArtifact {
        status: c_int,
        error: *const c_char,
        data: *const u8,
        size: usize,
        key: *const c_char,
        origin: *const c_char,
        fingerprint: *const c_char,
        fallbacks: u64,
        storage: *mut c_void,
    }
    KilnCost {
        launches: f64,
        bytes: f64,
        flops: f64,
        microseconds: f64,
    }
}

pub type KilnKernel = c_void;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[derive(Debug)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn bind(handle: *mut c_void) -> Result<Self> {
                Ok(Self {$($name: {
                    let name = concat!(stringify!($name), "\0");
                    // SAFETY: the handle is open, and the field has the header's type.
                    let found = unsafe { function(handle, name) };
                    let lack = concat!("libkiln.so is too old: it lacks ", stringify!($name));
                    found.ok_or_else(|| Error::Incompatible(lack.into()))?
                },)*})
            }
        }
    };
}

functions! {
    kiln_last_error() -> *const c_char;
    kiln_target(DLDevice, *mut c_char, usize) -> c_int;
    kiln_compile_batch(*const KilnGraph, usize, *const KilnCompileOptions, *mut KilnArtifact) -> c_int;
    kiln_release(*mut KilnArtifact);
    kiln_cost(*const u8, usize, *mut KilnCost) -> c_int;
    kiln_load(*const u8, usize, *mut *mut KilnKernel) -> c_int;
    kiln_free(*mut KilnKernel);
    kiln_signature(*const KilnKernel) -> KilnSignature;
    kiln_launch_sizes(
        *const KilnKernel, *const DLTensor, usize, *const KilnLaunchOptions, *mut KilnTensorType,
        *mut usize
    ) -> c_int;
    kiln_launch(
        *const KilnKernel, *const DLTensor, usize, *const DLTensor, usize, *const KilnLaunchOptions
    ) -> c_int;
    kiln_check(*const KilnKernel) -> c_int;
}

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlerror() -> *const c_char;
}

unsafe fn function<F>(handle: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: the caller's `F` is a function pointer, and its name ends in a NUL.
    unsafe { std::mem::transmute_copy(&dlsym(handle, name.as_ptr().cast())) }
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(|| Self::bind(find()?)).as_ref().map_err(Clone::clone)
    }

    /// Must directly follow the call that returned `status`.
    #[inline]
    pub fn check(&self, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.last_error(status)) }
    }

    #[cold]
    fn last_error(&self, status: c_int) -> Error {
        // SAFETY: the text lasts until this thread's next failure.
        Error::from_status(status, unsafe { text((self.kiln_last_error)()) })
    }
}

pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's text ends in a NUL.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

fn find() -> Result<*mut c_void> {
    const NAME: &str = "libkiln.so.0";
    let found = match env::var_os("KILN_LIBRARY").filter(|path| !path.is_empty()) {
        Some(path) => open(Path::new(&path)),
        None => open(Path::new(NAME)).or_else(|cause| match prefix_on_path() {
            Some(prefix) => open(&prefix.join("lib").join(NAME))
                .or_else(|cause| open(&prefix.join("lib64").join(NAME)).or(Err(cause))),
            None => Err(cause),
        }),
    };
    found.map_err(|cause| {
        Error::Unavailable(format!("{cause}; put kiln on PATH, or set KILN_LIBRARY to its {NAME}"))
    })
}

fn prefix_on_path() -> Option<PathBuf> {
    let folders = env::var_os("PATH")?;
    let program = env::split_paths(&folders)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join("kiln"))
        .find(|program| program.is_file())?;
    Some(program.canonicalize().ok()?.parent()?.parent()?.into())
}

fn open(path: &Path) -> std::result::Result<*mut c_void, String> {
    const RTLD_NOW: c_int = 2;
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the library is never closed, and a failure leaves a message for this thread.
    unsafe {
        let handle = dlopen(path.as_ptr(), RTLD_NOW);
        if handle.is_null() { Err(text(dlerror())) } else { Ok(handle) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_declarations_match_the_header() {
        let mut source = String::from("#include <kiln/runtime/kiln.h>\n");
        let devices = [format!("kDLCPU == {CPU}"), format!("kDLCUDA == {CUDA}")];
        for condition in layouts_as_c_conditions().into_iter().chain(devices) {
            source += &format!("_Static_assert({condition}, \"{condition}\");\n");
        }
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-", "-Isrc", "-Ibuild/include"])
            .current_dir(root)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
