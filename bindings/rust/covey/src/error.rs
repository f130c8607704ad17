use crate::{ffi, sys};
use std::fmt;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an error. `covey/status.h` says what each means.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(pub(crate) sys::covey_status);

macro_rules! statuses {
    ($($name:ident = $value:ident,)*) => {
        impl Status {
            $(#[doc = concat!("`", stringify!($value), "`")]
            pub const $name: Self = Self(sys::$value as sys::covey_status);)*
        }
    };
}

statuses! {
    FAILED = COVEY_FAILED,
    INVALID = COVEY_INVALID,
    NO_MEMORY = COVEY_NO_MEMORY,
    LIMIT = COVEY_LIMIT,
    FULL = COVEY_FULL,
    DEADLINE = COVEY_DEADLINE,
    CANCELLED = COVEY_CANCELLED,
    NOT_DELIVERED = COVEY_NOT_DELIVERED,
    PEER_LOST = COVEY_PEER_LOST,
    NO_REPLY = COVEY_NO_REPLY,
    NOT_FOUND = COVEY_NOT_FOUND,
    DENIED = COVEY_DENIED,
    OUT_OF_BOUNDS = COVEY_OUT_OF_BOUNDS,
    STALE = COVEY_STALE,
    NOT_IMPLEMENTED = COVEY_NOT_IMPLEMENTED,
    UNAVAILABLE = COVEY_UNAVAILABLE,
    IO = COVEY_IO,
    CORRUPT = COVEY_CORRUPT,
    INCOMPATIBLE = COVEY_INCOMPATIBLE,
    STOPPED = COVEY_STOPPED,
    KILLED = COVEY_KILLED,
}

impl fmt::Debug for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: the name is static text.
        out.write_str(&unsafe { ffi::text(sys::covey_status_name(self.0)) })
    }
}

/// A status, and a message that names the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    status: Status,
    message: String,
}

impl Error {
    /// An error of the program's own. A caller in any language gets both parts, but since the call
    /// was handled, `FULL` reaches it as `FAILED`, and `NOT_DELIVERED` as `PEER_LOST`.
    pub fn new(status: Status, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    /// Its kind.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Its cause.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// For the call that has just failed on this thread.
    pub(crate) fn last(status: Status) -> Self {
        // SAFETY: the text is copied before this thread calls Covey again.
        let message = unsafe { ffi::text(sys::covey_error()) };
        Self { status, message }
    }

    /// Makes this the thread's latest failure, as C code expects of a callback.
    pub(crate) fn raise(&self) -> sys::covey_status {
        let text = self.message.replace('\0', "\\0") + "\0";
        // SAFETY: both strings end in NUL, and the format takes one.
        unsafe { sys::covey_fail(self.status.0, "%s\0".as_ptr().cast(), text.as_ptr()) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(Status::IO, error)
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Self {
        Self::new(Status::CORRUPT, error)
    }
}

pub(crate) fn check(status: sys::covey_status) -> Result<()> {
    match status {
        ffi::OK => Ok(()),
        _ => Err(Error::last(Status(status))),
    }
}
