//! Channels. Three rules keep safe code away from memory that is in use:
//!
//! - A slice is copied only while its future is being polled.
//! - Covey reads a source buffer by itself, until a drain or the close has ended. So a source comes
//!   in an `Arc`, of which a clone is kept until then: nobody can change or free it meanwhile.
//! - The peer writes the window at any time, so that is a `Shared` buffer, which gives only copies.

use crate::channel_op::{Deadline, Op};
use crate::error::check;
use crate::ffi::{self, lock, options, AnyThread};
use crate::future::RawFuture;
use crate::{sys, Buffer, Element, Error, Pending, Result, Shared, Status, Transport};
use std::collections::VecDeque;
use std::mem::{self, size_of, size_of_val};
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice};

/// A channel's settings: powers of two, and the same at both ends. Zero means the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChannelOptions {
    /// How far a sender can run ahead.
    pub ring_bytes: u64,
    /// The most that is announced at once.
    pub signal_bytes: u64,
    /// Slots in the ring.
    pub depth: u32,
    /// Data-ready counters.
    pub lanes: u32,
}

type Owner = Arc<dyn Send + Sync>;

/// One end of an ordered stream of bytes each way, and of puts into the peer's window.
///
/// One send or put, one receive and one wait for a signal may be open at a time, each in its own
/// task. They start when they are first polled. One that is dropped or times out leaves the stream
/// whole:
///
/// | Dropped or timed out | Effect |
/// |---|---|
/// | A receive | What it had received goes to the next one. |
/// | A send or put | Nothing if no byte had left. Otherwise it aborts the channel. |
/// | A wait for a signal | Nothing. |
///
/// Dropping the channel closes it in the background.
pub struct Channel {
    /// NULL once the close has begun.
    raw: AnyThread<sys::covey_channel>,
    sending: AtomicBool,
    /// What unfinished receives had taken from the ring. The open receive has it, if there is one.
    unread: Mutex<Option<VecDeque<u8>>>,
    /// What must outlive the close: the transport, the window, and sources that did not drain.
    in_use: Mutex<Vec<Owner>>,
}

impl Transport {
    /// A new end. Give its [`bind`](Channel::bind) to the other end's
    /// [`connect`](Channel::connect), and the other way round.
    pub fn channel(&self, options: &ChannelOptions) -> Result<Channel> {
        Channel::new(self, options, ptr::null_mut())
    }

    /// The same, with a window in which the peer's puts land.
    pub fn channel_with_window<T: Element>(
        &self,
        options: &ChannelOptions,
        window: &Arc<Buffer<T, Shared>>,
    ) -> Result<Channel> {
        let channel = Channel::new(self, options, window.as_raw())?;
        lock(&channel.in_use).push(window.clone());
        Ok(channel)
    }
}

fn busy(what: &str) -> Error {
    Error::new(
        Status::INVALID,
        format!("the channel has another {what} open"),
    )
}

impl Channel {
    fn new(
        transport: &Transport,
        options: &ChannelOptions,
        window: *mut sys::covey_buffer,
    ) -> Result<Self> {
        let options = options!(covey_channel_options {
            ring_bytes: options.ring_bytes,
            signal_bytes: options.signal_bytes,
            depth: options.depth,
            lanes: options.lanes,
            window,
        });
        let raw = ffi::output(|made| unsafe {
            sys::covey_channel_create(transport.as_raw(), &options, made)
        })?;
        // The value owns the channel, and may outlive the actor whose handler made it.
        unsafe { sys::covey_channel_disown(raw) };
        Ok(Self {
            raw: AnyThread::new(raw),
            sending: AtomicBool::new(false),
            unread: Mutex::new(Some(VecDeque::new())),
            in_use: Mutex::new(vec![Arc::new(transport.clone())]),
        })
    }

    /// For the functions of [`sys`], such as those that lend an end to kernels.
    pub fn as_raw(&self) -> *mut sys::covey_channel {
        self.raw.get()
    }

    /// The bytes that the other end needs. They hold the transport's secret if it made its own.
    pub fn bind(&self) -> Result<Vec<u8>> {
        let (mut bytes, mut length) = ([0; sys::COVEY_CHANNEL_BIND_BYTES as usize], 0);
        check(unsafe { sys::covey_channel_bind(self.as_raw(), bytes.as_mut_ptr(), &mut length) })?;
        Ok(bytes[..length].to_vec())
    }

    /// Connects to the end that made `bytes`, without waiting for that to connect in turn. Dropping
    /// the result cancels it, and the channel can then only be closed.
    pub fn connect(&self, bytes: &[u8], timeout: Duration) -> Pending<()> {
        let (data, timeout) = (bytes.as_ptr().cast(), ffi::duration(timeout));
        unsafe {
            Pending::done(sys::covey_channel_connect(
                self.as_raw(),
                data,
                bytes.len(),
                timeout,
            ))
        }
    }

    /// Copies `values` into the stream. It waits while the peer's ring is full.
    pub async fn send<T: Element>(&self, values: &[T], timeout: Duration) -> Result<()> {
        let deadline = Deadline::new("send", timeout);
        let init = |timeout, made| unsafe {
            let (data, bytes) = (values.as_ptr().cast(), size_of_val(values) as u64);
            sys::covey_channel_send_init(self.as_raw(), data, bytes, timeout, made)
        };
        unsafe { Sending::new(self, None)?.run(deadline, init) }.await
    }

    /// Sends straight from a host or GPU buffer. On success the channel has let go of `source`, so
    /// `Arc::get_mut` works again. If the channel fails midway, it keeps a clone until it is closed.
    pub async fn send_buffer<T: Element, Mode: Send + Sync + 'static>(
        &self,
        source: &Arc<Buffer<T, Mode>>,
        range: impl RangeBounds<usize>,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Deadline::new("send", timeout);
        let (sending, view) = Sending::of_buffer(self, source, range)?;
        let init = |timeout, made| unsafe {
            sys::covey_channel_send_registered_init(self.as_raw(), view.of(source), timeout, made)
        };
        unsafe { sending.run(deadline, init) }.await
    }

    /// Writes `range` to `offset` in the peer's window, both in elements of `source`. Once this and
    /// all earlier puts have landed, the peer's signal becomes `signal`, which may not go down. An
    /// empty range only signals. `source` is held as by [`send_buffer`](Self::send_buffer).
    pub async fn put<T: Element, Mode: Send + Sync + 'static>(
        &self,
        source: &Arc<Buffer<T, Mode>>,
        range: impl RangeBounds<usize>,
        offset: usize,
        signal: u64,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Deadline::new("put", timeout);
        let offset = offset.saturating_mul(size_of::<T>()) as u64;
        let (sending, view) = Sending::of_buffer(self, source, range)?;
        let init = |timeout, made| unsafe {
            let view = view.of(source);
            sys::covey_channel_put_init(self.as_raw(), view, offset, signal, timeout, made)
        };
        unsafe { sending.run(deadline, init) }.await
    }

    /// Fills `values` with the stream's next bytes. Past the last that the peer sent before it
    /// closed, this gives [`Status::STOPPED`].
    pub async fn receive<T: Element>(&self, values: &mut [T], timeout: Duration) -> Result<()> {
        // SAFETY: an element has no padding, and any bytes make one.
        let bytes =
            unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) };
        let unread = lock(&self.unread).take().ok_or_else(|| busy("receive"))?;
        let mut receiving = Receiving {
            channel: self,
            unread,
            rest: AnyThread::new(ptr::null_mut()),
            op: None,
        };
        let (head, rest) = bytes.split_at_mut(bytes.len().min(receiving.unread.len()));
        if head.is_empty() || !rest.is_empty() {
            receiving.fill(rest, timeout).await?;
        }
        head.copy_from_slice(&receiving.unread.make_contiguous()[..head.len()]);
        receiving.unread.drain(..head.len());
        Ok(())
    }

    /// Ends once the peer's puts have raised this end's signal to at least `signal`.
    pub async fn wait_signal(&self, signal: u64, timeout: Duration) -> Result<()> {
        let init = |timeout, made| unsafe {
            sys::covey_channel_wait_signal_init(self.as_raw(), signal, timeout, made)
        };
        let op = unsafe { Op::new(Deadline::new("wait for a signal", timeout), init) }?;
        op.await
    }

    /// Makes operations at both ends fail with [`Status::CANCELLED`].
    pub fn abort(&self) {
        unsafe { sys::covey_channel_abort(self.as_raw()) }
    }

    /// Succeeds once all that was sent is in the peer's ring. If the result is dropped, it goes on.
    pub fn close(mut self, timeout: Duration) -> Pending<()> {
        Pending::shared(&self.begin_close(Some(timeout)), RawFuture::outcome)
    }

    fn begin_close(&mut self, timeout: Option<Duration>) -> RawFuture {
        let raw = mem::replace(&mut self.raw, AnyThread::new(ptr::null_mut()));
        let closing =
            unsafe { RawFuture::new(sys::covey_channel_close(raw.get(), ffi::timeout(timeout))) };
        let in_use = mem::take(&mut *lock(&self.in_use));
        Pending::shared(&closing, |_| Ok(())).when_done(move |watched| match watched {
            Ok(()) => drop(in_use),
            Err(_) => mem::forget(in_use), // the close may still be using them
        });
        closing
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.as_raw().is_null() {
            self.begin_close(None);
        }
    }
}

/// A `covey_view` without its pointer, which would keep a future from being `Send`.
struct Span(u64, u64);

impl Span {
    fn of<T: Element, Mode>(&self, source: &Buffer<T, Mode>) -> sys::covey_view {
        sys::covey_view {
            buffer: source.as_raw(),
            offset: self.0,
            bytes: self.1,
            access: 0,
        }
    }
}

/// A send or put, with its drain if it has a source.
struct Sending<'a> {
    channel: &'a Channel,
    source: Option<Owner>,
    op: Option<Op>,
    draining: bool,
}

impl<'a> Sending<'a> {
    fn new(channel: &'a Channel, source: Option<Owner>) -> Result<Self> {
        if channel.sending.swap(true, Ordering::Acquire) {
            return Err(busy("send or put"));
        }
        Ok(Self {
            channel,
            source,
            op: None,
            draining: false,
        })
    }

    fn of_buffer<T: Element, Mode: Send + Sync + 'static>(
        channel: &'a Channel,
        source: &Arc<Buffer<T, Mode>>,
        range: impl RangeBounds<usize>,
    ) -> Result<(Self, Span)> {
        let view = source.view(range)?;
        source.region.check_free(false)?;
        let sending = Self::new(channel, Some(source.clone()))?;
        Ok((sending, Span(view.offset, view.bytes)))
    }

    /// # Safety
    /// As for `Op::new`.
    async unsafe fn run(
        mut self,
        deadline: Deadline,
        init: impl FnOnce(sys::covey_duration, *mut *mut sys::covey_channel_op) -> sys::covey_status,
    ) -> Result<()> {
        let op = unsafe { Op::new(deadline, init) }?;
        self.op.insert(op).await?;
        if self.source.is_some() {
            self.draining = true;
            let channel = self.channel;
            let init = |timeout, made| unsafe {
                sys::covey_channel_drain_init(channel.as_raw(), timeout, made)
            };
            let op = unsafe { Op::new(deadline, init) }?;
            self.op.insert(op).await?;
        }
        self.op = None;
        Ok(())
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if let Some(op) = &mut self.op {
            let moved = op.cancel();
            if self.draining || moved != Some(0) {
                // The peer must not take the next send for the rest of this one. If the operation
                // has failed by itself, so has the channel, and its cause stays.
                if moved.is_some() {
                    self.channel.abort();
                }
                lock(&self.channel.in_use).extend(self.source.take());
            }
        }
        // Pairs with the swap in `new`, so that the next send comes after the abort.
        self.channel.sending.store(false, Ordering::Release);
    }
}

/// A receive, which leaves what it has in `Channel::unread` unless it finishes.
struct Receiving<'a> {
    channel: &'a Channel,
    unread: VecDeque<u8>,
    /// The memory that `op` fills. It is no reference, since C writes through a copy of it.
    rest: AnyThread<u8>,
    op: Option<Op>,
}

impl<'a> Receiving<'a> {
    async fn fill(&mut self, rest: &'a mut [u8], timeout: Duration) -> Result<()> {
        self.rest = AnyThread::new(rest.as_mut_ptr());
        let init = |timeout, made| unsafe {
            let (data, bytes) = (self.rest.get().cast(), rest.len() as u64);
            sys::covey_channel_receive_init(self.channel.as_raw(), data, bytes, timeout, made)
        };
        let op = unsafe { Op::new(Deadline::new("receive", timeout), init) }?;
        self.op.insert(op).await
    }
}

impl Drop for Receiving<'_> {
    fn drop(&mut self) {
        if let Some(moved) = self.op.as_mut().and_then(Op::cancel) {
            // SAFETY: `fill` borrowed the memory for as long as this lives.
            (self.unread).extend(unsafe { slice::from_raw_parts(self.rest.get(), moved) });
        }
        *lock(&self.channel.unread) = Some(mem::take(&mut self.unread));
    }
}
