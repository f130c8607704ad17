//! Wakes tasks after a short time, with any executor.
//!
//! A peer's write to a channel lands with no code running here, so a task that waits for one has to
//! look again. One thread serves all such tasks, and ends when there have been none for a while.

use crate::ffi::{self, lock};
use crate::Result;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

const IDLE: Duration = Duration::from_secs(1);

/// Has a waker from the start of a nap until its end.
type Sleeper = Mutex<Option<Waker>>;

struct Naps {
    sleepers: Vec<(Instant, Arc<Sleeper>)>,
    /// When the thread will look next; `None` if there is no thread.
    alarm: Option<Instant>,
}

static NAPS: Mutex<Naps> = Mutex::new(Naps {
    sleepers: Vec::new(),
    alarm: None,
});
static EARLIER: Condvar = Condvar::new();

/// One future's naps. It has one at a time, however often it is polled.
#[derive(Default)]
pub(crate) struct Nap(Option<Arc<Sleeper>>);

impl Nap {
    /// Has `waker` woken at `time`, or at the end of a nap that has begun.
    pub fn until(&mut self, time: Instant, waker: &Waker) -> Result<()> {
        let sleeper = self.0.get_or_insert_with(Arc::default);
        let earlier = lock(sleeper).replace(waker.clone());
        match earlier {
            Some(_) => Ok(()),
            None => wake_at(time, sleeper.clone()),
        }
    }
}

fn wake_at(time: Instant, sleeper: Arc<Sleeper>) -> Result<()> {
    let mut naps = lock(&NAPS);
    match naps.alarm {
        None => drop(
            thread::Builder::new()
                .name("covey-naps".into())
                .spawn(serve)?,
        ),
        Some(alarm) if time < alarm => EARLIER.notify_one(),
        Some(_) => {}
    }
    naps.alarm = Some(naps.alarm.map_or(time, |alarm| alarm.min(time)));
    naps.sleepers.push((time, sleeper));
    Ok(())
}

fn serve() {
    let mut naps = lock(&NAPS);
    loop {
        let now = Instant::now();
        let (due, later): (Vec<_>, _) = naps.sleepers.drain(..).partition(|(at, _)| *at <= now);
        naps.sleepers = later;
        if !due.is_empty() {
            // A waker may poll its task at once, which then asks for another nap.
            drop(naps);
            for (_, sleeper) in due {
                let waker = lock(&sleeper).take();
                let _ = ffi::callback(|| waker.map(Waker::wake));
            }
            naps = lock(&NAPS);
            continue;
        }
        let first = naps.sleepers.iter().map(|(at, _)| *at).min();
        let alarm = *naps.alarm.insert(first.unwrap_or(now + IDLE));
        let woken = EARLIER.wait_timeout(naps, alarm - now);
        naps = woken.unwrap_or_else(PoisonError::into_inner).0;
        if naps.sleepers.is_empty() {
            naps.alarm = None;
            return;
        }
    }
}
