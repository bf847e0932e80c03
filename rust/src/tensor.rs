use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use crate::dtype::{DType, Element};
use crate::error::{Result, invalid};
use crate::sys::{self, DLDevice, DLTensor};

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// In this process.
    Host,
    /// On the GPU of this number.
    Cuda(u16),
}

impl Device {
    #[inline]
    pub(crate) fn to_dlpack(self) -> DLDevice {
        match self {
            Self::Host => DLDevice { device_type: sys::CPU, device_id: 0 },
            Self::Cuda(gpu) => DLDevice { device_type: sys::CUDA, device_id: gpu.into() },
        }
    }
}

/// An input of a launch. It borrows its memory, shape and strides.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Tensor<'a>(pub(crate) DLTensor, PhantomData<&'a [u8]>);

/// An output of a launch, which is row-major. It borrows its memory and shape.
#[derive(Debug)]
#[repr(transparent)]
pub struct TensorMut<'a>(DLTensor, PhantomData<&'a mut [u8]>);

impl<'a> Tensor<'a> {
    /// A row-major tensor on the host, which fills `data`.
    #[inline]
    pub fn new<T: Element>(data: &'a [T], shape: &'a [usize]) -> Result<Self> {
        let view = dense(data.as_ptr().cast_mut().cast(), size_of_val(data), T::DTYPE, shape)?;
        Ok(Self(view, PhantomData))
    }

    /// The same for any dtype, such as `BF16`. The bytes need no alignment.
    #[inline]
    pub fn from_bytes(data: &'a [u8], dtype: DType, shape: &'a [usize]) -> Result<Self> {
        Ok(Self(dense(data.as_ptr().cast_mut().cast(), data.len(), dtype, shape)?, PhantomData))
    }

    /// A view on the host that starts at `data[0]` and stays within `data`. Strides count elements.
    pub fn strided<T: Element>(
        data: &'a [T],
        shape: &'a [usize],
        strides: &'a [isize],
    ) -> Result<Self> {
        let reach = |last: usize, (&extent, &stride): (&usize, &isize)| {
            last.checked_add((extent - 1).checked_mul(stride.try_into().ok()?)?)
        };
        let fits = shape.contains(&0) || {
            let last = shape.iter().zip(strides).try_fold(0, reach);
            last.and_then(|last| last.checked_add(1)?.checked_mul(T::DTYPE.size()))
                .is_some_and(|end| end <= size_of_val(data))
        };
        if !fits {
            return Err(invalid!(
                "shape {shape:?} with strides {strides:?} leaves the {} elements",
                data.len()
            ));
        }
        // SAFETY: every element lies within `data`.
        unsafe {
            Self::from_raw(data.as_ptr().cast(), Device::Host, T::DTYPE, shape, Some(strides))
        }
    }

    /// A view of any memory. Strides count elements, and `None` is row-major.
    ///
    /// # Safety
    ///
    /// Every element must be readable on `device`, and written by nothing else, until each launch
    /// that is given the view has finished. On a GPU that is after `launch` returns.
    #[inline]
    pub unsafe fn from_raw(
        data: *const c_void,
        device: Device,
        dtype: DType,
        shape: &'a [usize],
        strides: Option<&'a [isize]>,
    ) -> Result<Self> {
        let mut view = view(data.cast_mut(), device, dtype, shape);
        if let Some(strides) = strides {
            if strides.len() != shape.len() {
                return Err(invalid!("shape {shape:?} and strides {strides:?} differ in rank"));
            }
            view.strides = strides.as_ptr();
        }
        Ok(Self(view, PhantomData))
    }
}

impl<'a> TensorMut<'a> {
    /// A tensor on the host, which fills `data`.
    #[inline]
    pub fn new<T: Element>(data: &'a mut [T], shape: &'a [usize]) -> Result<Self> {
        let bytes = size_of_val(data);
        Ok(Self(dense(data.as_mut_ptr().cast(), bytes, T::DTYPE, shape)?, PhantomData))
    }

    /// The same for any dtype, such as `BF16`. The bytes need no alignment.
    #[inline]
    pub fn from_bytes(data: &'a mut [u8], dtype: DType, shape: &'a [usize]) -> Result<Self> {
        Ok(Self(dense(data.as_mut_ptr().cast(), data.len(), dtype, shape)?, PhantomData))
    }

    /// A view of any memory. It may overlap the launch's inputs, to work in place.
    ///
    /// # Safety
    ///
    /// Every element must be writable on `device`, and used by nothing else, until each launch that
    /// is given the view has finished. On a GPU that is after `launch` returns.
    #[inline]
    pub unsafe fn from_raw(
        data: *mut c_void,
        device: Device,
        dtype: DType,
        shape: &'a [usize],
    ) -> Self {
        Self(view(data, device, dtype, shape), PhantomData)
    }
}

/// A launch refuses a rank that is too high, and an extent that is negative as an `i64`.
#[inline]
fn view(data: *mut c_void, device: Device, dtype: DType, shape: &[usize]) -> DLTensor {
    DLTensor {
        data,
        device: device.to_dlpack(),
        ndim: shape.len().try_into().unwrap_or(i32::MAX),
        dtype: dtype.to_dlpack(),
        shape: shape.as_ptr(),
        strides: ptr::null(),
        byte_offset: 0,
    }
}

#[inline]
fn dense(data: *mut c_void, bytes: usize, dtype: DType, shape: &[usize]) -> Result<DLTensor> {
    // No slice has usize::MAX bytes, so a product that saturates matches none.
    if shape.iter().fold(dtype.size(), |size, &extent| size.saturating_mul(extent)) != bytes {
        return Err(misfit(bytes, dtype, shape));
    }
    Ok(view(data, Device::Host, dtype, shape))
}

#[cold]
fn misfit(bytes: usize, dtype: DType, shape: &[usize]) -> crate::Error {
    invalid!("{bytes} bytes are not a tensor of {dtype} {shape:?}")
}
