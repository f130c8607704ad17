//! The program's executor, which runs async handlers.

use crate::Task;
use std::sync::Arc;

/// Runs async handlers; see [`Builder::executor`](crate::Builder::executor). A closure that takes a
/// [`Task`] is one, and so is tokio's `Handle`.
pub trait Executor: Send + Sync + 'static {
    /// Has the task polled to its end. This is called on Covey's threads, and should not block.
    fn spawn(&self, task: Task);

    /// Calls `run` once, with whatever thread-local context the executor's own functions need.
    /// Covey's threads run all of the program's code through this.
    fn enter(&self, run: &mut dyn FnMut()) {
        run();
    }

    /// Whether tasks go on while the program's own thread blocks. If not, a blocking
    /// [`shutdown`](crate::Runtime::shutdown) does not wait for them.
    fn has_own_threads(&self) -> bool {
        true
    }
}

impl<F: Fn(Task) + Send + Sync + 'static> Executor for F {
    fn spawn(&self, task: Task) {
        self(task);
    }
}

#[cfg(feature = "tokio")]
impl Executor for tokio::runtime::Handle {
    fn spawn(&self, task: Task) {
        drop(Self::spawn(self, task));
    }

    fn enter(&self, run: &mut dyn FnMut()) {
        let _entered = Self::enter(self);
        run();
    }

    fn has_own_threads(&self) -> bool {
        self.runtime_flavor() != tokio::runtime::RuntimeFlavor::CurrentThread
    }
}

/// A runtime's executor, if it has one.
#[derive(Clone, Default)]
pub(crate) struct Ambient(pub Option<Arc<dyn Executor>>);

impl Ambient {
    /// The one that was chosen, or else the tokio runtime that this thread is in.
    pub fn or_current(self) -> Self {
        #[cfg(feature = "tokio")]
        if let (None, Ok(current)) = (&self.0, tokio::runtime::Handle::try_current()) {
            return Self(Some(Arc::new(current)));
        }
        self
    }

    pub fn enter<R>(&self, body: impl FnOnce() -> R) -> R {
        let executor = match &self.0 {
            Some(executor) => executor,
            None => return body(),
        };
        let (mut body, mut result) = (Some(body), None);
        executor.enter(&mut || {
            if let Some(body) = body.take() {
                result = Some(body());
            }
        });
        result.expect("Executor::enter did not call its argument")
    }

    pub fn around<T>(&self, value: T) -> Entered<T> {
        Entered(Some(value), self.clone())
    }
}

/// A value of the program's, whose destructor may need the executor on whichever thread it runs.
pub(crate) struct Entered<T>(Option<T>, Ambient);

impl<T> Entered<T> {
    pub fn into_inner(mut self) -> T {
        self.0.take().expect("only this and the drop take it")
    }

    pub fn with<R>(&mut self, body: impl FnOnce(&mut T) -> R) -> R {
        let value = self.0.as_mut().expect("it has not been taken");
        self.1.enter(|| body(value))
    }
}

impl<T> Drop for Entered<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            self.1.enter(|| drop(value));
        }
    }
}
