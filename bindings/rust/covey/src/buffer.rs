//! Registered memory. Three rules keep references to it sound:
//!
//! - Covey owns the memory, and frees it only when nothing can touch it. No destructor has to run.
//! - Only a `Private` buffer gives references. It is `grants_only`, so C refuses every handle to it,
//!   even a made-up one, but that of a grant; and while it has a grant it is inside a `Lent`.
//! - A buffer remembers its transfers. The borrow in a `Transfer` ends if that is dropped or
//!   forgotten, so every access also checks that no transfer in its way is still running.

use crate::error::check;
use crate::executor::Entered;
use crate::ffi::{self, lock, options, AnyThread};
use crate::future::RawFuture;
use crate::{sys, Device, Element, Error, Handle, Pending, Result, Status, Transport};
use std::marker::PhantomData;
use std::mem::{size_of, size_of_val};
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{ptr, slice};

/// A [`Buffer`] in host memory that no peer reaches. It gives slices, and has no handle.
pub enum Private {}

/// A [`Buffer`] that peers may write at any time. It has a handle, and gives copies only.
pub enum Shared {}

/// Far more than an abort takes, even with a stalled peer.
const ABORT_WAIT: Duration = Duration::from_secs(5);

/// The transfers that may be running: one that fills the memory, or any number that only read it.
#[derive(Default)]
struct Transfers {
    futures: Vec<RawFuture>,
    filling: bool,
}

/// What a buffer is, whatever its type says of it.
pub(crate) struct Region {
    raw: AnyThread<sys::covey_buffer>,
    transfers: Mutex<Transfers>,
    _transport: Transport,
}

impl Region {
    fn transfers(&self) -> MutexGuard<'_, Transfers> {
        lock(&self.transfers)
    }

    /// Fails if reading the memory, or `changing` it, would race with a transfer. It waits for
    /// those that have been dropped, if this thread may block.
    pub fn check_free(&self, changing: bool) -> Result<()> {
        let mut transfers = self.transfers();
        if !changing && !transfers.filling {
            return Ok(());
        }
        transfers.futures.retain(|future| !future.has_ended());
        let aborting: Vec<_> = (transfers.futures.iter())
            .filter(|future| future.was_cancelled())
            .cloned()
            .collect();
        if !aborting.is_empty() {
            drop(transfers);
            let _ = (aborting.iter()).try_for_each(|future| future.wait(ABORT_WAIT));
            transfers = self.transfers();
            transfers.futures.retain(|future| !future.has_ended());
        }
        if !transfers.futures.is_empty() {
            let text = "a transfer is still using the buffer: await it, or the buffer's idle()";
            return Err(Error::new(Status::INVALID, text));
        }
        transfers.filling = false;
        Ok(())
    }

    /// Follows a `check_free` that passed.
    pub fn record(&self, future: &RawFuture, filling: bool) {
        let mut transfers = self.transfers();
        transfers.filling = filling;
        let futures = &mut transfers.futures;
        if futures.len() == futures.capacity() {
            futures.retain(|future| !future.has_ended());
            futures.reserve(futures.len());
        }
        futures.push(future.clone());
    }

    fn begin_drop(&mut self, timeout: Duration) -> RawFuture {
        let raw = std::mem::replace(&mut self.raw, AnyThread::new(ptr::null_mut()));
        unsafe { RawFuture::new(sys::covey_buffer_drop(raw.get(), ffi::duration(timeout))) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.begin_drop(Duration::MAX);
    }
}

/// A dense tensor in registered memory. Ranges and offsets count elements.
///
/// Dropping it aborts its transfers and makes its handle stale. The memory is freed once nothing
/// can touch it.
pub struct Buffer<T, Mode = Private> {
    pub(crate) region: Region,
    len: usize,
    marker: PhantomData<(T, Mode)>,
}

/// The layout of a dense tensor, and its size in bytes.
pub(crate) fn layout_of<T: Element>(shape: &[usize]) -> Result<(sys::covey_layout, u64)> {
    let mut layout = sys::covey_layout {
        dtype: T::DTYPE,
        dims: shape.len().try_into().unwrap_or(u32::MAX),
        ..Default::default()
    };
    for (to, &length) in layout.shape.iter_mut().zip(shape) {
        *to = length.try_into().unwrap_or(i64::MAX);
    }
    let mut bytes = 0;
    check(unsafe { sys::covey_layout_bytes(&layout, &mut bytes) })?;
    Ok((layout, bytes))
}

impl Transport {
    /// Every buffer starts out private, so that no handle works before it has been shared.
    fn buffer<T>(&self, raw: *mut sys::covey_buffer, bytes: u64) -> Buffer<T> {
        // The value owns the buffer, and may outlive the actor whose handler made it.
        unsafe { sys::covey_buffer_disown(raw) };
        let region = Region {
            raw: AnyThread::new(raw),
            transfers: Mutex::default(),
            _transport: self.clone(),
        };
        Buffer {
            region,
            len: bytes as usize / size_of::<T>(),
            marker: PhantomData,
        }
    }

    fn alloc_on<T: Element>(&self, device: Device, shape: &[usize]) -> Result<Buffer<T>> {
        let (layout, bytes) = layout_of::<T>(shape)?;
        let options = options!(covey_buffer_options {
            device: device.to_raw(),
            layout: &layout,
            grants_only: true,
        });
        let raw = ffi::output(|made| unsafe {
            sys::covey_buffer_alloc(self.as_raw(), bytes, &options, made)
        })?;
        Ok(self.buffer(raw, bytes))
    }

    /// Allocates zeroed host memory, which peers reach fastest.
    pub fn alloc<T: Element>(&self, shape: &[usize]) -> Result<Buffer<T>> {
        self.alloc_on(Device::Host, shape)
    }

    /// Allocates zeroed memory on the GPU with this CUDA ordinal.
    pub fn alloc_gpu<T: Element>(
        &self,
        ordinal: u16,
        shape: &[usize],
    ) -> Result<Buffer<T, Shared>> {
        self.alloc_on(Device::Gpu(ordinal), shape)
            .map(Buffer::share)
    }

    /// Registers a vector where it lies. `shape` must account for all of it.
    pub fn register<T: Element>(&self, mut values: Vec<T>, shape: &[usize]) -> Result<Buffer<T>> {
        if layout_of::<T>(shape)?.1 != size_of_val(&values[..]) as u64 {
            let text = format!("{} elements do not make the shape {shape:?}", values.len());
            return Err(Error::new(Status::INVALID, text));
        }
        unsafe { self.register_private(values.as_mut_ptr(), shape, values) }
    }

    /// Registers host or GPU memory. `owner` is dropped, on a thread that it must not block for
    /// long, once nothing can touch the memory; or at once if this fails.
    ///
    /// # Safety
    /// `data` is an aligned tensor of this shape, and stays valid until `owner` is dropped. Until
    /// then there are no references to it, and other access does not race with transfers.
    pub unsafe fn register_raw<T: Element, O: Send + 'static>(
        &self,
        data: *mut T,
        shape: &[usize],
        owner: O,
    ) -> Result<Buffer<T, Shared>> {
        unsafe { self.register_private(data, shape, owner) }.map(Buffer::share)
    }

    /// # Safety
    /// As for `register_raw`. GPU memory must be shared at once, since it gives no slices.
    unsafe fn register_private<T: Element, O: Send + 'static>(
        &self,
        data: *mut T,
        shape: &[usize],
        owner: O,
    ) -> Result<Buffer<T>> {
        let (layout, bytes) = layout_of::<T>(shape)?;
        let owner = Box::into_raw(Box::new(self.executor.around(owner)));
        let options = options!(covey_buffer_options {
            layout: &layout,
            release: Some(ffi::drop_box::<Entered<O>>),
            release_arg: owner.cast(),
            grants_only: true,
        });
        let raw = ffi::output(|made| unsafe {
            sys::covey_buffer_register(self.as_raw(), data.cast(), bytes, &options, made)
        });
        if raw.is_err() {
            drop(unsafe { Box::from_raw(owner) });
        }
        Ok(self.buffer(raw?, bytes))
    }
}

impl<T: Element, Mode> Buffer<T, Mode> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// For the functions of [`sys`].
    pub fn as_raw(&self) -> *mut sys::covey_buffer {
        self.region.raw.get()
    }

    /// Its first element; a device address for GPU memory.
    pub fn as_ptr(&self) -> *mut T {
        match self.len {
            0 => ptr::NonNull::dangling().as_ptr(),
            _ => unsafe { sys::covey_buffer_data(self.as_raw()) }.cast(),
        }
    }

    /// Returns when the transfers that it has now have ended, however they do.
    pub async fn idle(&self) {
        let watch = |future: &RawFuture| Pending::shared(future, RawFuture::outcome);
        let running: Vec<_> = self.region.transfers().futures.iter().map(watch).collect();
        for transfer in running {
            let _ = transfer.await;
        }
    }

    /// Drops it, and ends once no byte can land. It fails, and names the peer, if a stalled one
    /// prevents that within `timeout`.
    pub fn close(mut self, timeout: Duration) -> Pending<()> {
        Pending::shared(&self.region.begin_drop(timeout), RawFuture::outcome)
    }

    pub(crate) fn view(&self, range: impl RangeBounds<usize>) -> Result<sys::covey_view> {
        let range = self.bounded(range)?;
        Ok(sys::covey_view {
            buffer: self.as_raw(),
            offset: (range.start * size_of::<T>()) as u64,
            bytes: (range.len() * size_of::<T>()) as u64,
            access: 0,
        })
    }

    fn bounded(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let text = format!(
                "{start}..{end} is no range of a buffer of {} elements",
                self.len
            );
            return Err(Error::new(Status::OUT_OF_BOUNDS, text));
        }
        Ok(start..end)
    }
}

impl<T: Element> Buffer<T, Private> {
    /// Its elements. It fails while a read that has lost its borrow is still filling them.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.region.check_free(false)?;
        // SAFETY: nothing is changing them, and to start that takes `&mut self` or `self`.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Its elements. It fails while a transfer that has lost its borrow is still using them.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.region.check_free(true)?;
        // SAFETY: nothing is using them, and to start that takes a borrow.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }

    /// Opens it, for good, to every peer that gets its handle.
    pub fn share(self) -> Buffer<T, Shared> {
        // It fails only for a buffer that has been dropped, or whose transport has ended.
        check(unsafe { sys::covey_buffer_share(self.as_raw()) }).expect("the buffer is open");
        Buffer {
            region: self.region,
            len: self.len,
            marker: PhantomData,
        }
    }
}

impl<T: Element> Buffer<T, Shared> {
    /// What peers write and read it by.
    pub fn handle(&self) -> Handle {
        Handle::from_raw(unsafe { &*sys::covey_buffer_handle(self.as_raw()) })
            .expect("a buffer's handle is well formed")
    }

    /// Copies elements out, from `offset`. Those that a peer is writing may be old, new or torn.
    pub fn copy_to(&self, offset: usize, values: &mut [T]) -> Result<()> {
        self.bounded(offset..offset.saturating_add(values.len()))?;
        self.region.check_free(false)?;
        let (from, bytes) = (
            self.as_ptr().wrapping_add(offset),
            size_of_val(values) as u64,
        );
        check(unsafe { sys::covey_cuda_copy(values.as_mut_ptr().cast(), from.cast(), bytes) })
    }

    /// Copies elements in, to `offset`.
    pub fn copy_from(&mut self, offset: usize, values: &[T]) -> Result<()> {
        self.bounded(offset..offset.saturating_add(values.len()))?;
        self.region.check_free(true)?;
        let (to, bytes) = (
            self.as_ptr().wrapping_add(offset),
            size_of_val(values) as u64,
        );
        check(unsafe { sys::covey_cuda_copy(to.cast(), values.as_ptr().cast(), bytes) })
    }
}
