use std::ptr;

use crate::compile::Artifact;
use crate::dtype::DType;
use crate::error::Result;
use crate::launch::LaunchOptions;
use crate::sys::{self, KilnKernel, KilnSignature, KilnTensorType, Library};
use crate::tensor::{Tensor, TensorMut};

/// A loaded artifact. Any threads may launch it at once, on whichever GPU their tensors are on.
#[derive(Debug)]
pub struct Kernel {
    library: &'static Library,
    handle: *mut KilnKernel,
    signature: KilnSignature,
}

// SAFETY: every function of the C API is thread-safe.
unsafe impl Send for Kernel {}
// SAFETY: likewise.
unsafe impl Sync for Kernel {}

/// What a launch needs from its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// One for each output.
    pub outputs: Vec<TensorType>,
    /// For a caller that passes [`LaunchOptions::scratch`].
    pub scratch_bytes: usize,
}

/// An output's dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorType {
    /// Its elements' type.
    pub dtype: DType,
    /// Its extents.
    pub shape: Vec<usize>,
}

impl Artifact {
    /// Loads the code. If this thread has a CUDA context, CUDA code is loaded into it now, which
    /// waits for that context's work; else the first launch loads it.
    pub fn load(&self) -> Result<Kernel> {
        let (library, bytes) = (Library::get()?, self.as_bytes());
        let mut handle = ptr::null_mut();
        // SAFETY: an artifact's bytes come from the compiler.
        library.check(unsafe { (library.kiln_load)(bytes.as_ptr(), bytes.len(), &mut handle) })?;
        // SAFETY: the kernel has just been loaded.
        Ok(Kernel { library, handle, signature: unsafe { (library.kiln_signature)(handle) } })
    }
}

impl Kernel {
    /// Whether it runs on a GPU.
    pub fn is_cuda(&self) -> bool {
        self.signature.device_type == sys::CUDA
    }

    /// How many inputs a launch takes.
    pub fn input_count(&self) -> usize {
        self.signature.input_count
    }

    /// How many outputs a launch takes.
    pub fn output_count(&self) -> usize {
        self.signature.output_count
    }

    /// How many scalars a launch takes.
    pub fn scalar_count(&self) -> usize {
        self.signature.scalar_count
    }

    /// What a launch on these inputs needs. It reads none of their data.
    pub fn sizes(&self, inputs: &[Tensor<'_>], options: &LaunchOptions<'_>) -> Result<Sizes> {
        let mut types = vec![KilnTensorType::ZERO; self.output_count()];
        let mut scratch_bytes = 0;
        // SAFETY: a `Tensor` is a `DLTensor`, and there is a type for each output.
        self.library.check(unsafe {
            (self.library.kiln_launch_sizes)(
                self.handle,
                inputs.as_ptr().cast(),
                inputs.len(),
                &options.0,
                types.as_mut_ptr(),
                &mut scratch_bytes,
            )
        })?;
        let convert = |KilnTensorType { dtype, ndim, shape }| {
            Ok(TensorType {
                dtype: DType::from_dlpack(dtype)?,
                shape: shape[..ndim as usize].into(),
            })
        };
        Ok(Sizes { outputs: types.into_iter().map(convert).collect::<Result<_>>()?, scratch_bytes })
    }

    /// Gives the right result, or fails as invalid before it writes anything. On a GPU it only
    /// enqueues, and a fault is reported by the next launch or by [`check`](Self::check).
    #[inline]
    pub fn launch(
        &self,
        inputs: &[Tensor<'_>],
        outputs: &mut [TensorMut<'_>],
        options: &LaunchOptions<'_>,
    ) -> Result<()> {
        // SAFETY: each view is a `DLTensor` of memory that it borrows, and the launch checks them
        // all against the kernel.
        self.library.check(unsafe {
            (self.library.kiln_launch)(
                self.handle,
                inputs.as_ptr().cast(),
                inputs.len(),
                outputs.as_ptr().cast(),
                outputs.len(),
                &options.0,
            )
        })
    }

    /// Waits for the primary context and the current one, on each GPU that the kernel has run on.
    /// Then it reports any fault not yet reported.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the kernel is loaded.
        self.library.check(unsafe { (self.library.kiln_check)(self.handle) })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: no call borrows the kernel any more.
        unsafe { (self.library.kiln_free)(self.handle) }
    }
}
