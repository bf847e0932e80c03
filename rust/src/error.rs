use std::ffi::c_int;
use std::fmt;

/// Why a call failed. Each message is one line that names the place and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The graph, artifact, option or launch breaks a rule. Nothing was written.
    Invalid(String),
    /// A kernel met bad data, such as an index out of range. Its outputs are unspecified.
    Fault(String),
    /// The artifact, compiler or library does not suit this machine or this crate.
    Incompatible(String),
    /// The service is overloaded. It is worth trying again later.
    Busy(String),
    /// The library, a server, the compiler, a GPU or memory could not be had.
    Unavailable(String),
    /// The service's credentials are missing or wrong.
    Denied(String),
    /// A bug in kiln, or a compile that passed the compiler's own limit of time or memory.
    Internal(String),
    /// The kernel was not ready in time. Its compile carries on, so a later call may find it cached.
    DeadlineExceeded(String),
}

/// What this crate's fallible calls return.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The line that [`Display`](fmt::Display) prints.
    pub fn message(&self) -> &str {
        match self {
            Self::Invalid(message)
            | Self::Fault(message)
            | Self::Incompatible(message)
            | Self::Busy(message)
            | Self::Unavailable(message)
            | Self::Denied(message)
            | Self::Internal(message)
            | Self::DeadlineExceeded(message) => message,
        }
    }

    pub(crate) fn from_status(status: c_int, message: String) -> Self {
        match status {
            1 => Self::Invalid(message),
            2 => Self::Fault(message),
            3 => Self::Incompatible(message),
            4 => Self::Busy(message),
            5 => Self::Unavailable(message),
            6 => Self::Denied(message),
            8 => Self::DeadlineExceeded(message),
            _ => Self::Internal(message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.message())
    }
}

impl std::error::Error for Error {}

macro_rules! invalid {
    ($($format:tt)*) => { $crate::Error::Invalid(format!($($format)*)) };
}
pub(crate) use invalid;
