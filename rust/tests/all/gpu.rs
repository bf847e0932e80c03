//! Run these on a GPU, with `cargo test -- --ignored`.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use kiln::{Compiler, DType, Device, LaunchOptions, Scalar, Tensor, TensorMut};

use crate::recipes::{self, Data, Recipe};
use crate::support::assert_close;

type Handle = *mut c_void;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> Handle;
    fn dlsym(library: Handle, name: *const c_char) -> Handle;
}

/// Calls the driver, as a framework's own bindings would.
macro_rules! cuda {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let driver = dlopen(c"libcuda.so.1".as_ptr(), 2);
        assert!(!driver.is_null(), "there is no CUDA driver");
        let function = dlsym(driver, concat!(stringify!($name), "\0").as_ptr().cast());
        let function = std::mem::transmute::<Handle, unsafe extern "C" fn($($type),*) -> c_int>(function);
        assert_eq!(function($($argument),*), 0, stringify!($name));
    }};
}

const GPU: Device = Device::Cuda(0);

/// A context that is not the primary one, with a stream that the default one does not wait for.
struct Context {
    handle: Handle,
    stream: Handle,
}

impl Context {
    fn new() -> Self {
        let (mut device, mut handle, mut stream) = (0, null_mut(), null_mut());
        // SAFETY: these are the driver's own signatures, as in each block below.
        unsafe {
            cuda!(cuInit(0 => c_uint));
            cuda!(cuDeviceGet(&mut device => *mut c_int, 0 => c_int));
            cuda!(cuCtxCreate_v2(&mut handle => *mut Handle, 0 => c_uint, device => c_int));
            cuda!(cuStreamCreate(&mut stream => *mut Handle, 1 => c_uint));
        }
        Self { handle, stream }
    }

    fn upload<T>(&self, data: &[T]) -> Handle {
        let (mut memory, bytes) = (null_mut(), size_of_val(data));
        // SAFETY: the memory lasts as long as the context.
        unsafe {
            cuda!(cuMemAlloc_v2(&mut memory => *mut Handle, bytes.max(1) => usize));
            cuda!(cuMemcpyHtoD_v2(memory => Handle, data.as_ptr().cast() => *const c_void, bytes => usize));
            cuda!(cuCtxSynchronize());
        }
        memory
    }

    /// Launches on the stream while `current` is this thread's context.
    fn check(&self, recipe: &Recipe, current: Handle) {
        let kernel = Compiler::new(GPU).compile(&recipe.program()).unwrap().load().unwrap();
        assert!(kernel.is_cuda());
        let scalars: Vec<Scalar> = recipe.scalars.iter().map(|&x| x.into()).collect();
        let mut result = vec![f32::NAN; recipe.result.len()];
        // SAFETY: each view is of its own allocation, which is read only after the stream is done.
        unsafe {
            let mut inputs = Vec::new();
            for input in &recipe.inputs {
                let memory = match &input.data {
                    Data::F32(data) => self.upload(data),
                    Data::U32(data) => self.upload(data),
                };
                inputs.push(
                    Tensor::from_raw(memory, GPU, input.dtype(), &input.shape, None).unwrap(),
                );
            }
            let options = LaunchOptions::new().scalars(&scalars).stream(self.stream);
            let sizes = kernel.sizes(&inputs, &options).unwrap();
            let scratch = self.upload(&vec![0u8; sizes.scratch_bytes]);
            let options = options.scratch(scratch, sizes.scratch_bytes);
            let memory = self.upload(&result);
            let output = TensorMut::from_raw(memory, GPU, DType::F32, &sizes.outputs[0].shape);

            let mut after = null_mut();
            cuda!(cuCtxSetCurrent(current => Handle));
            kernel.launch(&inputs, &mut [output], &options).unwrap();
            cuda!(cuCtxGetCurrent(&mut after => *mut Handle));
            assert_eq!(after, current, "the launch changed the current context");
            cuda!(cuCtxSetCurrent(self.handle => Handle));

            cuda!(cuStreamSynchronize(self.stream => Handle));
            let bytes = size_of_val(&result[..]);
            cuda!(cuMemcpyDtoH_v2(result.as_mut_ptr().cast() => Handle, memory => Handle, bytes => usize));
        }
        kernel.check().unwrap();
        assert_close(recipe.name, &result, &recipe.result);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_recipes_run_in_a_context_that_the_caller_made() {
    let context = Context::new();
    for recipe in recipes::all() {
        context.check(&recipe, context.handle);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_follows_its_stream_into_a_context_that_is_not_current() {
    let other = Context::new();
    // SAFETY: as above. Contexts form a stack, which must be empty below the next one.
    unsafe { cuda!(cuCtxSetCurrent(null_mut() => Handle)) };
    let context = Context::new();
    for current in [other.handle, null_mut()] {
        context.check(&recipes::rms_norm(&[64, 512]), current);
    }
}
