use crate::error::check;
use crate::executor::Ambient;
use crate::ffi::{self, options, AnyThread, OptionalText};
use crate::future::RawFuture;
use crate::pending::OnDrop;
use crate::{sys, Pending, Result};
use std::sync::Arc;
use std::time::Duration;

/// Names one transport, for as long as it lives.
pub type Peer = u64;

/// A transport's settings. `None` means the default.
#[derive(Clone, Copy, Default)]
pub struct TransportOptions<'a> {
    /// The address to listen on, port optional. Default: loopback.
    pub bind: Option<&'a str>,
    /// The address that peers dial. Default: `bind`.
    pub advertise: Option<&'a str>,
    /// Shared by a job. Default: a random one.
    pub secret: Option<&'a [u8; sys::COVEY_SECRET_BYTES as usize]>,
    /// Use only this backend. Default: the best that works, for each pair.
    pub backend: Option<&'a str>,
    /// Lets this process and its descendants write to registered memory where Yama forbids it.
    pub ptracer: Option<i32>,
}

/// Tells a target that a write is whole.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Notification {
    pub sender: Peer,
    pub payload: Vec<u8>,
}

/// Moves bytes between the buffers of different processes.
///
/// Clones and buffers share it. Dropping the last of them blocks until it has ended.
#[derive(Clone)]
pub struct Transport {
    raw: AnyThread<sys::covey_transport>,
    pub(crate) executor: Ambient,
    _owner: Arc<dyn Send + Sync>,
}

struct Standalone(AnyThread<sys::covey_transport>);

impl Drop for Standalone {
    fn drop(&mut self) {
        let raw = AnyThread::new(self.0.get());
        ffi::tear_down(move || unsafe { sys::covey_transport_destroy(raw.get()) });
    }
}

impl Transport {
    /// A transport outside any job. Inside one, use [`Context::transport`](crate::Context::transport).
    pub fn new(options: &TransportOptions) -> Result<Self> {
        let bind = OptionalText::new(options.bind)?;
        let advertise = OptionalText::new(options.advertise)?;
        let backend = OptionalText::new(options.backend)?;
        let options = options!(covey_transport_options {
            bind: bind.as_ptr(),
            advertise: advertise.as_ptr(),
            secret: options
                .secret
                .map_or(std::ptr::null(), |secret| secret.as_ptr()),
            backend: backend.as_ptr(),
            ptracer: options.ptracer.unwrap_or(0),
        });
        let raw = ffi::output(|made| unsafe { sys::covey_transport_create(&options, made) })?;
        let owner = Arc::new(Standalone(AnyThread::new(raw)));
        Ok(unsafe { Self::owned_by(raw, Ambient::default().or_current(), owner) })
    }

    /// # Safety
    /// `raw` lives as long as `owner`.
    pub(crate) unsafe fn owned_by(
        raw: *mut sys::covey_transport,
        executor: Ambient,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        Self {
            raw: AnyThread::new(raw),
            executor,
            _owner: owner,
        }
    }

    /// For the functions of [`sys`].
    pub fn as_raw(&self) -> *mut sys::covey_transport {
        self.raw.get()
    }

    /// What its peers know it as.
    pub fn id(&self) -> Peer {
        unsafe { sys::covey_transport_id(self.as_raw()) }
    }

    /// The bytes that a peer needs for [`connect`](Self::connect). They hold the secret, unless
    /// the transport is a job's.
    pub fn bind(&self) -> Result<Vec<u8>> {
        let (mut bytes, mut length) = ([0; sys::COVEY_BIND_BYTES as usize], 0);
        check(unsafe {
            sys::covey_transport_bind(self.as_raw(), bytes.as_mut_ptr(), &mut length)
        })?;
        Ok(bytes[..length].to_vec())
    }

    /// Connects to the transport that made `bytes`.
    pub fn connect(&self, bytes: &[u8], timeout: Duration) -> Pending<Peer> {
        let (data, timeout, mut peer) = (bytes.as_ptr().cast(), ffi::duration(timeout), 0);
        let future = unsafe {
            RawFuture::new(sys::covey_transport_connect(
                self.as_raw(),
                data,
                bytes.len(),
                timeout,
                &mut peer,
            ))
        };
        Pending::new(Ok(future), move |future| future.outcome().map(|()| peer))
    }

    /// Whether an authenticated connection to `peer` is up now.
    pub fn is_connected(&self, peer: Peer) -> bool {
        unsafe { sys::covey_transport_connected(self.as_raw(), peer) }
    }

    /// Claims `count` notifications of `tag`. If there are `writers`, only theirs count, each up to
    /// an equal share, and the wait fails if one is lost before it has sent that.
    ///
    /// If the result is dropped, the next wait gets its notifications. If it fails, those that it
    /// had claimed, and those that come too late for it, are *leftovers*: a later wait that finds any
    /// gives [`Status::STALE`](crate::Status::STALE), until
    /// [`discard_notifications`](Self::discard_notifications) or
    /// [`keep_notifications`](Self::keep_notifications).
    pub fn wait_for_write(
        &self,
        tag: u64,
        count: usize,
        writers: &[Peer],
        timeout: Duration,
    ) -> Pending<Vec<Notification>> {
        let (list, timeout) = (writers.as_ptr(), ffi::duration(timeout));
        let future = unsafe {
            RawFuture::new(sys::covey_wait_for_write(
                self.as_raw(),
                tag,
                count,
                list,
                writers.len(),
                timeout,
            ))
        };
        Pending::single(Ok(future), OnDrop::ReturnNotifications, |future| {
            future.outcome()?;
            let claimed = (0..).map_while(|index| unsafe {
                sys::covey_future_notification(future.get(), index).as_ref()
            });
            let copy = |raw: &sys::covey_notification| Notification {
                sender: raw.sender,
                payload: raw.payload[..raw.length as usize].to_vec(),
            };
            Ok(claimed.map(copy).collect())
        })
    }

    /// Throws away the tag's unclaimed notifications, leftovers or not, and returns how many.
    pub fn discard_notifications(&self, tag: u64) -> usize {
        unsafe { sys::covey_notifications_discard(self.as_raw(), tag) }
    }

    /// Lets waits claim the tag's leftovers, so that a wait that failed can be tried again.
    pub fn keep_notifications(&self, tag: u64) {
        unsafe { sys::covey_notifications_keep(self.as_raw(), tag) }
    }
}
