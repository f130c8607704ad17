use crate::error::check;
use crate::ffi::{self, AnyThread};
use crate::message::{raw_descriptor, Encoded};
use crate::{sys, Error, Message, Result, Status};
use std::ffi::c_void;
use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

/// One reference to a `covey_future`, on which all the calls below are sound from any thread.
pub(crate) struct RawFuture(AnyThread<sys::covey_future>);

impl RawFuture {
    /// # Safety
    /// The caller gives up a reference to `future`.
    pub unsafe fn new(future: *mut sys::covey_future) -> Self {
        Self(AnyThread::new(future))
    }

    pub fn get(&self) -> *mut sys::covey_future {
        self.0.get()
    }

    /// A reference for a C function that takes one over.
    pub fn retain(&self) -> *mut sys::covey_future {
        unsafe { sys::covey_future_retain(self.get()) }
    }

    pub fn has_ended(&self) -> bool {
        unsafe { sys::covey_wait_for(self.get(), 0) != ffi::PENDING }
    }

    pub fn outcome(&self) -> Result<()> {
        check(unsafe { sys::covey_wait_for(self.get(), 0) })
    }

    pub fn count(&self) -> usize {
        unsafe { sys::covey_future_count(self.get()) }
    }

    pub fn reply<M: Message>(&self, index: usize) -> Result<M> {
        check(unsafe { sys::covey_future_result(self.get(), index) })?;
        let raw = unsafe { sys::covey_future_reply(self.get(), index, raw_descriptor()) };
        if raw.is_null() {
            return Err(Error::last(Status::FAILED));
        }
        // SAFETY: the reply lives as long as the future.
        unsafe { Encoded::from_raw(raw) }.decode()
    }
}

impl Drop for RawFuture {
    fn drop(&mut self) {
        unsafe { sys::covey_future_release(self.get()) }
    }
}

/// Shared with the C future, which may end after its `Pending` has gone.
#[derive(Default)]
struct Watch(Mutex<(bool, Option<Waker>)>);

impl Watch {
    /// Whether the future has ended, and whom to tell when it does.
    fn lock(&self) -> MutexGuard<'_, (bool, Option<Waker>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

unsafe extern "C" fn on_end(watch: *mut c_void) {
    let _ = ffi::callback(|| {
        // SAFETY: `Pending::watch` left this reference, and Covey calls once.
        let watch = unsafe { Arc::from_raw(watch as *const Watch) };
        let (_, waker) = std::mem::replace(&mut *watch.lock(), (true, None));
        waker.into_iter().for_each(Waker::wake);
    });
}

type Finish<T> = Box<dyn FnOnce(&RawFuture) -> Result<T> + Send>;

/// Work that has started, and goes on whether or not this is polled.
///
/// Await it on any executor, block on it with [`wait`](Self::wait), or, in an actor, hand it to
/// [`then`](crate::ActorContext::then). Dropping it asks the work to end early.
#[must_use = "dropping it cancels the work; await it, or detach() it"]
pub struct Pending<T> {
    /// Absent once the result has been taken.
    work: Option<(Result<RawFuture>, Finish<T>)>,
    watch: Option<Arc<Watch>>,
    cancels: bool,
}

impl<T> Pending<T> {
    /// `finish` reads the result once the future has ended, however it has.
    pub(crate) fn new(
        future: Result<RawFuture>,
        finish: impl FnOnce(&RawFuture) -> Result<T> + Send + 'static,
    ) -> Self {
        Self {
            work: Some((future, Box::new(finish))),
            watch: None,
            cancels: true,
        }
    }

    /// For work that others depend on too.
    pub(crate) fn uncancelled(mut self) -> Self {
        self.cancels = false;
        self
    }

    /// Blocks until the work ends. In the handler of an actor that is not
    /// [`DEDICATED`](crate::Actor::DEDICATED), unfinished work gives [`Status::INVALID`].
    pub fn wait(mut self) -> Result<T> {
        if let Some(future) = self.future() {
            let waited = check(unsafe { sys::covey_wait(future.get()) });
            if !future.has_ended() {
                waited?;
            }
        }
        self.finish()
    }

    /// Lets the work go on, with nobody to hear its result.
    pub fn detach(mut self) {
        self.work = None;
    }

    /// Absent if the work could not start.
    pub(crate) fn future(&self) -> Option<&RawFuture> {
        self.work.as_ref()?.0.as_ref().ok()
    }

    pub(crate) fn finish(&mut self) -> Result<T> {
        let (future, finish) = self.work.take().expect("the result was taken already");
        finish(&future?)
    }

    /// Returns whether the future has ended; if not, `waker` will hear.
    fn watch(&mut self, waker: &Waker) -> Result<bool> {
        let future = match self.future() {
            Some(future) if !future.has_ended() => future.get(),
            _ => return Ok(true),
        };
        if self.watch.is_none() {
            let watch = Arc::new(Watch::default());
            let theirs = Arc::into_raw(watch.clone());
            // SAFETY: the reference goes to `on_end`, unless that will never run.
            check(unsafe { sys::covey_future_watch(future, Some(on_end), theirs as *mut _) })
                .map_err(|error| {
                    drop(unsafe { Arc::from_raw(theirs) });
                    error
                })?;
            self.watch = Some(watch);
        }
        Ok(self.set_waker(Some(waker.clone())))
    }

    fn set_waker(&self, mut waker: Option<Waker>) -> bool {
        self.watch.as_ref().map_or(false, |watch| {
            let mut state = watch.lock();
            // The old waker runs the executor's code as it drops, so that comes after the unlock.
            std::mem::swap(&mut state.1, &mut waker);
            state.0
        })
    }
}

impl Pending<()> {
    /// # Safety
    /// The caller gives up a reference to `future`.
    pub(crate) unsafe fn done(future: *mut sys::covey_future) -> Self {
        Self::new(Ok(unsafe { RawFuture::new(future) }), RawFuture::outcome)
    }
}

impl<M: Message> Pending<M> {
    pub(crate) fn reply(future: Result<RawFuture>) -> Self {
        Self::new(future, |future| future.reply(0))
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Result<T>> {
        match self.watch(task.waker())? {
            true => Poll::Ready(self.finish()),
            false => Poll::Pending,
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.set_waker(None);
        if let Some(future) = self.future().filter(|_| self.cancels) {
            unsafe { sys::covey_future_cancel(future.get()) }
        }
    }
}
