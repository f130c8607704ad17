use crate::ffi::{self, AnyThread};
use crate::kept::{Call, Kept};
use crate::message::lend;
use crate::{sys, ActorRef, Context, Message, Pending, Result};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

/// A mailbox that is read through futures. Dropping it returns to its senders the mail that has not
/// been read, also what a dropped [`next`](Self::next) had taken. If it can no longer go back, as
/// after a stream's end, the log says so.
pub struct Port<M> {
    raw: AnyThread<sys::covey_port>,
    kept: Arc<Kept>,
    message: PhantomData<fn() -> M>,
}

impl Context {
    /// Opens a port, which takes mail until this actor ends.
    pub fn port<M: Message>(&self) -> Result<Port<M>> {
        let raw = ffi::output(|made| unsafe {
            sys::covey_port_open(self.as_raw(), std::ptr::null(), made)
        })?;
        Ok(Port::new(raw))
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
        Ok(Port::new(raw))
    }
}

impl<M: Message> Port<M> {
    fn new(raw: *mut sys::covey_port) -> Self {
        Self {
            raw: AnyThread::new(raw),
            kept: Kept::new(),
            message: PhantomData,
        }
    }

    /// What to send to.
    pub fn actor_ref(&self) -> ActorRef {
        unsafe { sys::covey_port_ref(self.raw.get()) }.into()
    }

    /// The next message; after the last, [`Status::STOPPED`](crate::Status::STOPPED). If the result
    /// is dropped, its message goes to the next call.
    pub fn next(&self, timeout: Duration) -> Pending<M> {
        let port = self.raw.clone();
        let start = move |left| unsafe { sys::covey_port_next(port.get(), ffi::timeout(left)) };
        // SAFETY: the port closes `kept` before it is freed.
        unsafe { (self.kept).call(Call::Next, Some(timeout), start, |future| future.reply(0)) }
    }
}

impl<M> Drop for Port<M> {
    fn drop(&mut self) {
        self.kept.close_with(Some(&self.raw));
        unsafe { sys::covey_port_close(self.raw.get()) }
    }
}
