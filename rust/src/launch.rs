use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr;

use crate::sys::{Job, KilnLaunchOptions, KilnScalar};

/// A launch scalar. One that the graph uses as an integer must be whole and in range.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Scalar(KilnScalar);

macro_rules! scalars {
    ($code:literal, $wide:ty: $($type:ty),*) => {$(
        impl From<$type> for Scalar {
            #[inline]
            fn from(value: $type) -> Self {
                let value = u64::from_ne_bytes(<$wide>::from(value).to_ne_bytes());
                Self(KilnScalar { code: $code, value })
            }
        }
    )*};
}
scalars!(0, i64: i32, i64);
scalars!(1, u64: u32, u64);
scalars!(2, f64: f32, f64);

/// The caller's source of a launch's temporary memory. A panic in it aborts the process.
///
/// # Safety
///
/// The memory must be on the launch's device, and the launch's alone until it is released. On a GPU
/// the work is then only enqueued, so the memory must be reused in the stream's order.
pub unsafe trait Allocator {
    /// Gives memory of any alignment, or null. A launch calls it at most once.
    fn allocate(&self, bytes: usize) -> *mut c_void;

    /// Called before the launch returns.
    ///
    /// # Safety
    ///
    /// `memory` must be what `allocate` gave.
    unsafe fn release(&self, memory: *mut c_void);
}

/// The caller's threads, in place of OpenMP's. A panic in it aborts the process.
///
/// # Safety
///
/// `run` must call `job` exactly once for each index, and return only after all those calls have.
pub unsafe trait ThreadPool {
    /// Calls `job(i)` for each i below `count`, in any order and on any threads.
    fn run(&self, count: usize, job: &(dyn Fn(usize) + Sync));
}

/// How to launch. The default has no scalars, and uses kiln's own threads and temporary memory.
#[derive(Clone, Copy, Debug)]
pub struct LaunchOptions<'a>(pub(crate) KilnLaunchOptions, PhantomData<&'a ()>);

impl Default for LaunchOptions<'_> {
    #[inline]
    fn default() -> Self {
        Self(KilnLaunchOptions::ZERO, PhantomData)
    }
}

impl<'a> LaunchOptions<'a> {
    /// The defaults.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// The graph's launch scalars, by slot.
    #[inline]
    pub fn scalars(mut self, scalars: &'a [Scalar]) -> Self {
        self.0.scalars = scalars.as_ptr().cast();
        self.0.scalar_count = scalars.len();
        self
    }

    /// Enqueues on this `CUstream`, in the context that owns it. The default is the current
    /// context's default stream. The current context is left as it was.
    ///
    /// # Safety
    ///
    /// The stream must be alive during each launch with these options.
    #[inline]
    pub unsafe fn stream(mut self, stream: *mut c_void) -> Self {
        self.0.stream = stream;
        self
    }

    /// Temporary memory of at least [`Sizes::scratch_bytes`](crate::Sizes), aligned to 256 bytes.
    ///
    /// # Safety
    ///
    /// As for [`TensorMut::from_raw`](crate::TensorMut::from_raw), on the launch's device.
    #[inline]
    pub unsafe fn scratch(mut self, memory: *mut c_void, bytes: usize) -> Self {
        self.0.scratch = memory;
        self.0.scratch_bytes = bytes;
        self
    }

    /// Takes temporary memory from `allocator`.
    pub fn allocator<A: Allocator>(mut self, allocator: &'a A) -> Self {
        unsafe extern "C" fn allocate<A: Allocator>(
            context: *mut c_void,
            bytes: usize,
        ) -> *mut c_void {
            // SAFETY: the options borrow the allocator.
            unsafe { &*context.cast::<A>() }.allocate(bytes)
        }
        unsafe extern "C" fn release<A: Allocator>(context: *mut c_void, memory: *mut c_void) {
            // SAFETY: likewise, and a launch releases what it was given.
            unsafe { (*context.cast::<A>()).release(memory) }
        }
        self.0.allocate = Some(allocate::<A>);
        self.0.release = Some(release::<A>);
        self.0.allocator_context = ptr::from_ref(allocator).cast_mut().cast();
        self
    }

    /// Runs a host kernel on `pool`.
    pub fn thread_pool<P: ThreadPool>(mut self, pool: &'a P) -> Self {
        unsafe extern "C" fn run<P: ThreadPool>(
            context: *mut c_void,
            count: c_int,
            job: Job,
            state: *mut c_void,
        ) {
            let state = state.expose_provenance(); // As a number, so that threads may share it.
            // SAFETY: the pool calls each index once, before the launch goes on.
            let job = |i| unsafe { job(ptr::with_exposed_provenance_mut(state), i as c_int) };
            // SAFETY: the options borrow the pool.
            unsafe { &*context.cast::<P>() }.run(count as usize, &job);
        }
        self.0.parallel_for = Some(run::<P>);
        self.0.parallel_context = ptr::from_ref(pool).cast_mut().cast();
        self
    }

    /// The most threads that a host kernel uses. 0 is OpenMP's count.
    #[inline]
    pub fn threads(mut self, count: u16) -> Self {
        self.0.threads = count.into();
        self
    }
}
