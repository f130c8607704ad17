//! Lending a private buffer to one peer, through a grant.

use crate::ffi::{self, lock, AnyThread};
use crate::future::RawFuture;
use crate::{sys, Access, Buffer, Element, Error, Handle, Peer, Pending, Result, Status};
use std::fmt;
use std::mem::size_of;
use std::sync::{Arc, Mutex};
use std::time::Duration;

enum Grant {
    Open(AnyThread<sys::covey_grant>),
    Revoked(RawFuture),
}

impl Grant {
    /// Only the first call revokes; later ones give its future.
    fn revoke(&mut self, timeout: Duration) -> RawFuture {
        let future = match self {
            Self::Revoked(future) => future.clone(),
            Self::Open(raw) => unsafe {
                RawFuture::new(sys::covey_grant_revoke(raw.get(), ffi::duration(timeout)))
            },
        };
        *self = Self::Revoked(future.clone());
        future
    }
}

/// A buffer that one peer has the use of. Dropping this drops the buffer, unless a
/// [`revoke`](Self::revoke) is about to give it back.
pub struct Lent<T> {
    grant: Mutex<Grant>,
    /// Shared with each revoke's `Pending`; the first of them to be read takes it.
    buffer: Arc<Mutex<Option<Buffer<T>>>>,
    handle: Handle,
}

impl<T: Element> Buffer<T> {
    /// Opens it to one peer, until [`Lent::revoke`] gives it back.
    pub fn lend(self, peer: Peer, access: Access) -> Result<Lent<T>, LendError<T>> {
        match self.grant(peer, access) {
            Ok(grant) => Ok(Lent {
                handle: Handle::from_raw(unsafe { &*sys::covey_grant_handle(grant) })
                    .expect("a grant's handle is well formed"),
                grant: Mutex::new(Grant::Open(AnyThread::new(grant))),
                buffer: Arc::new(Mutex::new(Some(self))),
            }),
            Err(error) => Err(LendError(error, Box::new(self))),
        }
    }

    fn grant(&self, peer: Peer, access: Access) -> Result<*mut sys::covey_grant> {
        self.region.check_free(access != Access::Read)?;
        let span = sys::covey_span {
            offset: 0,
            bytes: (self.len() * size_of::<T>()) as u64,
        };
        ffi::output(|made| unsafe {
            sys::covey_grant_create(self.as_raw(), peer, &span, 1, access as _, made)
        })
    }
}

impl<T: Element> Lent<T> {
    /// What the peer writes and reads it by.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Gives the buffer back once no byte can land. If the result is dropped, the revoke goes on,
    /// and the next call gives the buffer. If a stalled peer holds it up for the first call's
    /// `timeout`, it fails and the buffer is dropped; `Duration::MAX` always gets the buffer back.
    pub fn revoke(&self, timeout: Duration) -> Pending<Buffer<T>> {
        let (future, buffer) = (lock(&self.grant).revoke(timeout), self.buffer.clone());
        Pending::shared(&future, move |future| {
            let buffer = lock(&buffer).take();
            future.outcome()?;
            let text = "an earlier revoke has given the buffer back";
            buffer.ok_or_else(|| Error::new(Status::INVALID, text))
        })
    }
}

impl<T> Drop for Lent<T> {
    fn drop(&mut self) {
        lock(&self.grant).revoke(Duration::MAX);
    }
}

/// Why a buffer was not lent, with that buffer. `?` turns it into its [`Error`].
pub struct LendError<T>(Error, Box<Buffer<T>>);

impl<T> LendError<T> {
    /// The buffer, as it was.
    pub fn into_buffer(self) -> Buffer<T> {
        *self.1
    }
}

impl<T> std::ops::Deref for LendError<T> {
    type Target = Error;

    fn deref(&self) -> &Error {
        &self.0
    }
}

impl<T> From<LendError<T>> for Error {
    fn from(refusal: LendError<T>) -> Self {
        refusal.0
    }
}

impl<T> fmt::Debug for LendError<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.0, out)
    }
}

impl<T> fmt::Display for LendError<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, out)
    }
}

impl<T> std::error::Error for LendError<T> {}
