use std::ffi::CString;
use std::time::Duration;
use std::{fmt, ptr, slice};

use crate::error::{Error, Result, invalid};
use crate::program::{Example, Program};
use crate::sys::{self, KilnArtifact, KilnCompileOptions, KilnCost, KilnGraph, Library};
use crate::tensor::{Device, Tensor};

/// The machine to compile for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// This machine's CPU, or one of its GPUs.
    Device(Device),
    /// Any machine, such as `cuda:sm_90` or `host:x86-64-v3`. It needs no GPU here.
    Named(String),
}

impl From<Device> for Target {
    fn from(device: Device) -> Self {
        Self::Device(device)
    }
}

impl From<&str> for Target {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

/// How to compile. It is only a set of options: all of a process's compiles share one child
/// process, its caches and its connections. Other options come from the `KILN_` variables.
#[derive(Clone, Debug)]
pub struct Compiler {
    target: Target,
    server: Option<String>,
    timeout: Option<Duration>,
    cache: bool,
}

impl Compiler {
    /// Compiles for `target`: on `KILN_SERVER` if that is set, and else locally.
    pub fn new(target: impl Into<Target>) -> Self {
        Self { target: target.into(), server: None, timeout: None, cache: true }
    }

    /// Asks the service at `HOST:PORT` or `unix:PATH`, whose code this process will run. An empty
    /// address compiles locally.
    pub fn server(self, address: impl Into<String>) -> Self {
        Self { server: Some(address.into()), ..self }
    }

    /// The longest that a call may take before it fails with [`Error::DeadlineExceeded`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// `false` reads and writes no cache, for timing compiles.
    pub fn cache(self, cache: bool) -> Self {
        Self { cache, ..self }
    }

    /// Compiles one program.
    pub fn compile(&self, program: &Program) -> Result<Artifact> {
        self.compile_batch(slice::from_ref(program)).remove(0)
    }

    /// Compiles side by side, from one request. A bad program does not stop the others.
    pub fn compile_batch(&self, programs: &[Program]) -> Vec<Result<Artifact>> {
        self.ask(programs).unwrap_or_else(|error| vec![Err(error); programs.len()])
    }

    fn ask(&self, programs: &[Program]) -> Result<Vec<Result<Artifact>>> {
        let library = Library::get()?;
        let target = c_string(&self.target_name(library)?)?;
        let server = self.server.as_deref().map(c_string).transpose()?;
        let options = KilnCompileOptions {
            target: target.as_ptr(),
            server: server.as_ref().map_or(ptr::null(), |server| server.as_ptr()),
            // To C, 0 is no limit.
            timeout_seconds: self.timeout.map_or(0.0, |timeout| timeout.as_secs_f64().max(1e-9)),
            no_cache: (!self.cache).into(),
        };
        let examples: Vec<Vec<_>> = programs
            .iter()
            .map(|program| program.examples.iter().map(view_of).collect())
            .collect::<Result<_>>()?;
        let graph = |(program, examples): (&Program, &Vec<Tensor<'_>>)| KilnGraph {
            data: program.bytes.as_ptr(),
            size: program.bytes.len(),
            format: program.format,
            examples: examples.as_ptr().cast(),
            example_count: examples.len(),
            keep_symbols: program.keep_symbols.into(),
        };
        let graphs: Vec<_> = programs.iter().zip(&examples).map(graph).collect();
        let mut outcomes = vec![KilnArtifact::ZERO; graphs.len()];
        // SAFETY: all that the arguments point to outlives the call. It fills in every outcome,
        // each with its own status.
        unsafe {
            (library.kiln_compile_batch)(
                graphs.as_ptr(),
                graphs.len(),
                &options,
                outcomes.as_mut_ptr(),
            );
            Ok(outcomes.into_iter().map(|outcome| Artifact::take(library, outcome)).collect())
        }
    }

    fn target_name(&self, library: &Library) -> Result<String> {
        let device = match &self.target {
            Target::Named(name) => return Ok(name.clone()),
            Target::Device(device) => device.to_dlpack(),
        };
        let mut name = [0; 32];
        // SAFETY: it writes within the capacity, and ends the name with a NUL.
        unsafe {
            library.check((library.kiln_target)(device, name.as_mut_ptr(), name.len()))?;
            Ok(sys::text(name.as_ptr()))
        }
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| invalid!("{text:?} holds a NUL"))
}

fn view_of(Example { dtype, shape, strides }: &Example) -> Result<Tensor<'_>> {
    // SAFETY: no launch is given the view.
    unsafe { Tensor::from_raw(ptr::null(), Device::Host, *dtype, shape, strides.as_deref()) }
}

/// Compiled code and its launch plan, for one target.
#[derive(Clone, PartialEq, Eq)]
pub struct Artifact {
    bytes: Vec<u8>,
    provenance: Option<Provenance>,
}

/// How a compile came by its artifact.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provenance {
    /// Its cache key, in hex.
    pub key: String,
    /// `compiled`, `joined`, `memory`, `disk` or `shared`.
    pub origin: String,
    /// The build of the compiler that made it.
    pub fingerprint: String,
    /// How many graphs had been compiled locally by then, for want of the service.
    pub fallbacks: u64,
}

/// What one launch is estimated to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// How many kernels it runs.
    pub launches: u64,
    /// The sizes of the buffers that each of them reads and writes.
    pub bytes: u64,
    /// Of its matrix products.
    pub flops: u64,
    /// By the cost model, on a nominal machine of the target. `None` with a kernel that the model
    /// leaves out: most products, and sorts, scatters and event kernels.
    pub time: Option<Duration>,
}

impl Artifact {
    /// Takes back what [`as_bytes`](Self::as_bytes) gave, or what `kiln compile --output` wrote.
    ///
    /// # Safety
    ///
    /// An artifact holds machine code, so the bytes must be those that a trusted compiler made.
    pub unsafe fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), provenance: None }
    }

    /// What to store, to load later with no compiler.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// `None` after [`from_bytes`](Self::from_bytes).
    pub fn provenance(&self) -> Option<&Provenance> {
        self.provenance.as_ref()
    }

    /// Loads nothing, so the target may be another machine's. It is invalid for a program with
    /// symbols, unless that was [specialized](Program::specialized).
    pub fn cost(&self) -> Result<Cost> {
        let library = Library::get()?;
        let mut cost = KilnCost::ZERO;
        // SAFETY: it checks the bytes, and runs none of them.
        library.check(unsafe {
            (library.kiln_cost)(self.bytes.as_ptr(), self.bytes.len(), &mut cost)
        })?;
        let time = Duration::try_from_secs_f64(cost.microseconds / 1e6).ok();
        Ok(Cost {
            launches: cost.launches as u64,
            bytes: cost.bytes as u64,
            flops: cost.flops as u64,
            time: time.filter(|time| !time.is_zero()),
        })
    }

    unsafe fn take(library: &Library, mut outcome: KilnArtifact) -> Result<Self> {
        // SAFETY: the caller's outcome has been filled in, and not yet released.
        unsafe {
            let result = match outcome.status {
                0 => Ok(Self {
                    bytes: slice::from_raw_parts(outcome.data, outcome.size).into(),
                    provenance: Some(Provenance {
                        key: sys::text(outcome.key),
                        origin: sys::text(outcome.origin),
                        fingerprint: sys::text(outcome.fingerprint),
                        fallbacks: outcome.fallbacks,
                    }),
                }),
                status => Err(Error::from_status(status, sys::text(outcome.error))),
            };
            (library.kiln_release)(&mut outcome);
            result
        }
    }
}

impl fmt::Debug for Artifact {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Artifact");
        fields.field("size", &self.bytes.len()).field("provenance", &self.provenance).finish()
    }
}
