//! A channel's resumable operation, as a future.
//!
//! C copies a staged send's or a receive's bytes only inside `covey_channel_progress()`, which only
//! this future calls. So the memory is not touched once the future is dropped, or forgotten.

use crate::error::check;
use crate::ffi::{self, AnyThread};
use crate::nap::Nap;
use crate::{sys, Error, Result, Status};
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// A long operation lets the executor's other tasks run after this many steps.
const STEPS_PER_POLL: usize = 16;

/// A wait only yields at first. Then it naps for an eighth of the time that it has waited, as a
/// blocked thread does in C.
const YIELDING: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Kept here, since a deadline in C would abort the channel in the middle of a receive.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    what: &'static str,
    began: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn new(what: &'static str, timeout: Duration) -> Self {
        Self {
            what,
            began: Instant::now(),
            timeout,
        }
    }

    fn check(&self, now: Instant) -> Result<()> {
        if now - self.began < self.timeout {
            return Ok(());
        }
        let text = format!(
            "a channel's {} did not end within {:?}",
            self.what, self.timeout
        );
        Err(Error::new(Status::DEADLINE, text))
    }
}

pub(crate) struct Op {
    /// Absent once C has ended it.
    raw: Option<AnyThread<sys::covey_channel_op>>,
    deadline: Deadline,
    waiting_since: Option<Instant>,
    nap: Nap,
}

impl Op {
    /// # Safety
    /// `init` starts an operation with the timeout that it is given. Its channel and its memory are
    /// valid whenever the result is polled, cancelled or dropped.
    pub unsafe fn new(
        deadline: Deadline,
        init: impl FnOnce(sys::covey_duration, *mut *mut sys::covey_channel_op) -> sys::covey_status,
    ) -> Result<Self> {
        let raw = ffi::output(|made| init(ffi::duration(Duration::MAX), made))?;
        Ok(Self {
            raw: Some(AnyThread::new(raw)),
            deadline,
            waiting_since: None,
            nap: Nap::default(),
        })
    }

    /// Gives how many bytes had moved, or `None` if it had ended, well or not.
    pub fn cancel(&mut self) -> Option<usize> {
        let raw = self.raw.take()?;
        Some(unsafe { sys::covey_channel_cancel(raw.get()) } as usize)
    }

    fn wait(&mut self, task: &Context) -> Result<()> {
        let now = Instant::now();
        self.deadline.check(now)?;
        let waited = now - *self.waiting_since.get_or_insert(now);
        if waited < YIELDING {
            task.waker().wake_by_ref();
            return Ok(());
        }
        self.nap
            .until(now + (waited / 8).min(LONGEST_NAP), task.waker())
    }
}

impl Future for Op {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Result<()>> {
        let raw = self.raw.as_ref().expect("it has not ended").get();
        for _ in 0..STEPS_PER_POLL {
            let mut step = 0;
            let stepped = check(unsafe { sys::covey_channel_progress(raw, &mut step) });
            if stepped.is_err() || step >= sys::COVEY_STEP_DONE as _ {
                self.raw = None;
                return Poll::Ready(stepped);
            }
            if step == sys::COVEY_STEP_WAITING as _ {
                self.wait(task)?;
                return Poll::Pending;
            }
            self.waiting_since = None;
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Op {
    fn drop(&mut self) {
        self.cancel();
    }
}
