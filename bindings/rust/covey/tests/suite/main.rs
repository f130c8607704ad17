//! One program for all the tests, since each more would be one more link.

mod actors;
mod buffers;
mod meshes;
mod plans;
mod probe;
mod weights;

use std::future::Future;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The least of executors: it polls only when it has been woken.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(thread::current())).into();
    let mut future = Box::pin(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[track_caller]
fn assert_fails<T>(result: covey::Result<T>, status: covey::Status, words: &str) {
    let error = result.err().expect("it succeeded");
    assert!(
        error.status() == status && error.message().contains(words),
        "{error:?}"
    );
}
