//! Actors, meshes and one-sided tensor transfers: the safe layer over libcovey.
//!
//! A [`Runtime`] runs [`Actor`]s, in this process and in a [`Mesh`] of others. A [`Transport`]
//! moves [`Buffer`]s between processes, with or without a runtime. A [`Publisher`] syncs
//! [`Tensors`] to [`Subscriber`]s. Whatever takes time gives a [`Pending`], which any executor can
//! await, and which is safe to drop in `select!`.
//!
//! A timeout of `Duration::MAX` is none, and one of zero passes at once. Later versions may add
//! fields to option structs, so end each with `..Default::default()`.
#![deny(missing_docs, unsafe_op_in_unsafe_fn)]

mod actor;
mod buffer;
mod context;
mod dispatch;
mod error;
mod ffi;
mod future;
mod handle;
mod kept;
mod lent;
mod mesh;
mod message;
#[cfg(doctest)]
mod misuse;
mod pending;
mod plan;
mod port;
mod runtime;
mod tensors;
mod transfer;
mod transport;
mod weights;
mod weights_hub;

pub use actor::{Actor, ActorContext, Failure, Handlers, Token};
pub use buffer::{Buffer, Element, Private, Shared};
pub use context::Context;
pub use covey_sys as sys;
pub use error::{Error, Result, Status};
pub use handle::{Access, Handle};
pub use lent::{LendError, Lent};
pub use mesh::{Actors, Hosts, Mesh, MeshOptions, MeshRef, Procs, ProcsOptions, Reduction};
pub use message::{ActorRef, Message, Raw, Undelivered, Values, Written};
pub use pending::Pending;
pub use plan::{Direction, PagedPlan, Pages, Plan, Range};
pub use port::Port;
pub use prost;
pub use runtime::{Builder, Runtime};
pub use tensors::{Block, Device, Tensors};
pub use transfer::{Transfer, TransferOptions};
pub use transport::{Notification, Peer, Transport, TransportOptions};
pub use weights::{Publisher, PublisherOptions, Subscriber, SubscriberOptions, SyncOptions};
pub use weights_hub::{CatalogEntry, WeightsHub};
