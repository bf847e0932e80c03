//! Compiles fused tensor graphs and event kernels for the host and for CUDA, and launches them on
//! the caller's memory.
//!
//! Build a [`Program`] with a [`Graph`], a [`fuel`] region or an [`event`] kernel. A [`Compiler`]
//! turns it into an [`Artifact`], which loads as a [`Kernel`].
//!
//! The crate links nothing. It opens `libkiln.so.0` when first used: `KILN_LIBRARY`, else the one
//! that the dynamic loader finds, else the one installed with the `kiln` on `PATH`. Without one,
//! calls fail with [`Error::Unavailable`].

mod attribute;
mod compile;
mod dtype;
mod error;
pub mod event;
mod extent;
pub mod fuel;
mod graph;
mod kernel;
mod launch;
mod program;
mod sys;
mod tensor;

pub use attribute::Attribute;
pub use compile::{Artifact, Compiler, Cost, Provenance, Target};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use extent::Extent;
pub use graph::{Graph, Value};
pub use kernel::{Kernel, Sizes, TensorType};
pub use launch::{Allocator, LaunchOptions, Scalar, ThreadPool};
pub use program::{Example, Program};
pub use tensor::{Device, Tensor, TensorMut};

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
