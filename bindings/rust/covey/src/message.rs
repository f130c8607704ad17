//! Messages, which cross into C as a `covey.Raw`: a type's name and its encoding.

use crate::{ffi, sys, Error, Result, Status};
use std::ffi::{CStr, CString};
use std::ptr;

/// A prost message with its protobuf name. [`messages!`](crate::messages) implements it.
pub trait Message: prost::Message + Default + Send + 'static {
    /// The full name, with the package: `"train.Step"`.
    const NAME: &'static str;
    /// What a call with this message gives. `()` takes any reply.
    type Reply: Message;
}

/// Names prost messages, and gives the reply of each that has one.
///
/// ```
/// #[derive(prost::Message)]
/// struct Step {}
/// #[derive(prost::Message)]
/// struct Loss {}
///
/// covey::messages! {
///     Step = "train.Step" => Loss;
///     Loss = "train.Loss";
/// }
/// ```
#[macro_export]
macro_rules! messages {
    (@reply) => { () };
    (@reply $reply:ty) => { $reply };
    ($($type:ty = $name:literal $(=> $reply:ty)?;)*) => {
        $(impl $crate::Message for $type {
            const NAME: &'static str = $name;
            type Reply = $crate::messages!(@reply $($reply)?);
        })*
    };
}

messages! {
    () = "";
    ActorRef = "covey.Ref";
    Undelivered = "covey.Undelivered";
    Values = "covey.Values";
    Written = "covey.Written";
}

/// Names one life of one actor or port, in any process. It can be a field of a message.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct ActorRef {
    #[prost(fixed64, tag = "1")]
    pub(crate) process: u64,
    #[prost(fixed64, tag = "2")]
    actor: u64,
    #[prost(fixed64, tag = "3")]
    host_high: u64,
    #[prost(fixed64, tag = "4")]
    host_low: u64,
    #[prost(uint32, tag = "5")]
    port: u32,
}

impl From<sys::covey_ref> for ActorRef {
    fn from(actor: sys::covey_ref) -> Self {
        let mut message = sys::Covey__Ref::default();
        // SAFETY: it only fills in the message.
        unsafe { sys::covey_ref_to_message(actor, &mut message) };
        Self {
            process: message.process,
            actor: message.actor,
            host_high: message.host_high,
            host_low: message.host_low,
            port: message.port,
        }
    }
}

impl From<ActorRef> for sys::covey_ref {
    fn from(actor: ActorRef) -> Self {
        let message = sys::Covey__Ref {
            base: Default::default(),
            process: actor.process,
            actor: actor.actor,
            host_high: actor.host_high,
            host_low: actor.host_low,
            port: actor.port,
        };
        // SAFETY: it only reads the fields above.
        unsafe { sys::covey_ref_from_message(&message) }
    }
}

/// A message of any type, inside an [`Undelivered`].
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Raw {
    /// Its full protobuf name.
    #[prost(string, tag = "1")]
    pub r#type: String,
    /// Its encoding.
    #[prost(bytes = "vec", tag = "2")]
    pub data: Vec<u8>,
}

/// Comes back to an actor that handles it, when one of its sends has failed.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Undelivered {
    /// The receiver.
    #[prost(message, optional, tag = "1")]
    pub to: Option<ActorRef>,
    #[prost(int32, tag = "2")]
    status: i32,
    /// The cause.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// Absent when a lost peer leaves all earlier messages to it in doubt.
    #[prost(message, optional, tag = "4")]
    pub message: Option<Raw>,
}

impl Undelivered {
    /// Whether the receiver certainly did not handle the message.
    pub fn is_certain(&self) -> bool {
        self.status == Status::NOT_DELIVERED.0
    }
}

/// Replies that [`Mesh::reduce`](crate::Mesh::reduce) combines, element by element.
#[derive(Clone, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Values {
    #[prost(sint64, repeated, tag = "1")]
    pub integers: Vec<i64>,
    #[prost(double, repeated, tag = "2")]
    pub reals: Vec<f64>,
}

/// A write's notification, for an actor that called
/// [`receive_writes`](crate::ActorContext::receive_writes).
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
#[allow(missing_docs)]
pub struct Written {
    #[prost(uint64, tag = "1")]
    pub tag: u64,
    #[prost(fixed64, tag = "2")]
    pub sender: crate::Peer,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

pub(crate) fn raw_descriptor() -> *const sys::ProtobufCMessageDescriptor {
    // SAFETY: it is a constant.
    unsafe { &sys::covey__raw__descriptor }
}

/// Lends `message` to a C function. The empty message `()` is NULL.
pub(crate) fn lend<M: Message, R>(
    message: &M,
    call: impl FnOnce(*const sys::ProtobufCMessage) -> R,
) -> R {
    lend_encoded(M::NAME, &message.encode_to_vec(), call)
}

pub(crate) fn lend_encoded<R>(
    name: &str,
    data: &[u8],
    call: impl FnOnce(*const sys::ProtobufCMessage) -> R,
) -> R {
    if name.is_empty() {
        return call(ptr::null());
    }
    let name = CString::new(name).expect("a message's name holds no NUL");
    let raw = sys::Covey__Raw {
        base: sys::ProtobufCMessage {
            descriptor: raw_descriptor(),
            ..Default::default()
        },
        type_: name.as_ptr() as *mut _,
        data: ffi::binary(data),
    };
    call(ptr::addr_of!(raw).cast())
}

/// A message that C has lent.
#[derive(Clone, Copy)]
pub(crate) struct Encoded<'a> {
    pub name: &'a [u8],
    data: &'a [u8],
}

impl Encoded<'_> {
    /// # Safety
    /// `raw` is a `Covey__Raw` that outlives the result.
    pub unsafe fn from_raw(raw: *const std::ffi::c_void) -> Self {
        unsafe {
            let raw = &*raw.cast::<sys::Covey__Raw>();
            Self {
                name: CStr::from_ptr(raw.type_).to_bytes(),
                data: ffi::bytes(&raw.data),
            }
        }
    }

    /// As in C, an empty message stands for the default of any type.
    pub fn decode<M: Message>(self) -> Result<M> {
        if !self.name.is_empty() && self.name != M::NAME.as_bytes() {
            if M::NAME.is_empty() {
                return Ok(M::default());
            }
            let found = String::from_utf8_lossy(self.name);
            let text = format!("expected a {}, and got a {found}", M::NAME);
            return Err(Error::new(Status::INVALID, text));
        }
        M::decode(self.data).map_err(|error| {
            Error::new(
                Status::CORRUPT,
                format!("the {} is malformed: {error}", M::NAME),
            )
        })
    }
}
