use crate::ffi::{self, AnyThread};
use crate::message::lend;
use crate::pending::RawFuture;
use crate::{sys, ActorRef, Context, Message, Pending, Result};
use std::marker::PhantomData;
use std::time::Duration;

/// A mailbox that is read through futures. Dropping it returns unread mail to its senders.
pub struct Port<M>(AnyThread<sys::covey_port>, PhantomData<fn() -> M>);

impl Context {
    /// Opens a port, which takes mail until this actor ends.
    pub fn port<M: Message>(&self) -> Result<Port<M>> {
        let raw = ffi::output(|made| unsafe {
            sys::covey_port_open(self.as_raw(), std::ptr::null(), made)
        })?;
        Ok(Port(AnyThread::new(raw), PhantomData))
    }

    /// A call with many replies: its handler sends each to its
    /// [`sender`](crate::ActorContext::sender), and answers to end them. `timeout` is for them all.
    pub fn call_stream<M: Message, R: Message>(
        &self,
        to: ActorRef,
        message: &M,
        timeout: Duration,
    ) -> Result<Port<R>> {
        let (to, timeout) = (to.into(), ffi::duration(timeout));
        let raw = lend(message, |raw| {
            ffi::output(|made| unsafe {
                sys::covey_call_stream(self.as_raw(), to, raw, timeout, made)
            })
        })?;
        Ok(Port(AnyThread::new(raw), PhantomData))
    }
}

impl<M: Message> Port<M> {
    /// What to send to.
    pub fn actor_ref(&self) -> ActorRef {
        unsafe { sys::covey_port_ref(self.0.get()) }.into()
    }

    /// The next message; after the last, [`Status::STOPPED`](crate::Status::STOPPED). A message
    /// that has reached the future is lost if that is dropped.
    pub fn next(&self, timeout: Duration) -> Pending<M> {
        Pending::reply(Ok(unsafe {
            RawFuture::new(sys::covey_port_next(self.0.get(), ffi::duration(timeout)))
        }))
    }
}

impl<M> Drop for Port<M> {
    fn drop(&mut self) {
        unsafe { sys::covey_port_close(self.0.get()) }
    }
}
