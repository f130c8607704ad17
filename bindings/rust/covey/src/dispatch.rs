//! An [`Actor`] as C sees it.
//!
//! The C state is one `Option<Box<A>>`: zero until the actor has started. The C type has one
//! handler, for `covey.Raw`, and its `data` leads to the Rust handlers.

use crate::error::check;
use crate::ffi::{self, options};
use crate::message::{raw_descriptor, Encoded};
use crate::runtime::Core;
use crate::{sys, Actor, ActorContext, Context, Error, Failure, Handlers, Result, Status};
use std::any::Any;
use std::ffi::{c_void, CString};
use std::marker::PhantomData;
use std::os::raw::c_char;
use std::sync::{Arc, Weak};

struct Table<A> {
    name: CString,
    rows: [sys::covey_handler; 2],
    handlers: Handlers<A>,
    core: Weak<Core>,
}

/// A C type, with all that it points to. None of it moves or changes.
pub(crate) struct ActorType {
    raw: Arc<sys::covey_actor_type>,
    _table: Arc<dyn Any>,
}

// SAFETY: the handlers are Send and Sync, and the pointers lead to constants.
unsafe impl Send for ActorType {}

impl ActorType {
    // A Box would invalidate pointers each time it moved.
    #[allow(unknown_lints, clippy::arc_with_non_send_sync)]
    pub fn new<A: Actor>(core: Weak<Core>) -> Result<Self> {
        let mut handlers = Handlers(Vec::new());
        A::handlers(&mut handlers);
        handlers.0.sort_by_key(|(name, _)| *name);
        if let Some(pair) = handlers.0.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            let text = format!("{} has two handlers for {}", A::NAME, pair[0].0);
            return Err(Error::new(Status::INVALID, text));
        }
        let row = |name: &'static str, run| {
            options!(covey_handler {
                name: name.as_ptr().cast(),
                descriptor: raw_descriptor(),
                run
            })
        };
        let table = Arc::new(Table {
            name: ffi::c_string(A::NAME)?,
            rows: [
                row("start\0", Some(on_start::<A>)),
                row("handler\0", Some(on_message::<A>)),
            ],
            handlers,
            core,
        });
        let raw = Arc::new(options!(covey_actor_type {
            name: table.name.as_ptr(),
            state_size: std::mem::size_of::<Option<Box<A>>>(),
            init: &table.rows[0],
            handlers: &table.rows[1],
            handler_count: 1,
            cleanup: Some(on_cleanup::<A>),
            on_failure: Some(on_failure::<A>),
            data: Arc::as_ptr(&table) as *mut _,
            dedicated: A::DEDICATED,
        }));
        Ok(Self { raw, _table: table })
    }

    pub fn as_raw(&self) -> *const sys::covey_actor_type {
        Arc::as_ptr(&self.raw)
    }
}

/// Runs the actor's code. A panic ends the actor, even in a call, where an error would not.
///
/// # Safety
/// Covey has called with `raw` and `state`, for an actor of the type made from `A`.
unsafe fn enter<A: Actor>(
    raw: *mut sys::covey_ctx,
    state: *mut c_void,
    body: impl FnOnce(&mut Option<Box<A>>, &ActorContext<A>, &Table<A>) -> Result<()>,
) -> sys::covey_status {
    let table = unsafe { &*(*sys::covey_type(raw)).data.cast::<Table<A>>() };
    let ctx = ActorContext {
        context: unsafe { Context::new(raw, &table.core) },
        actor: PhantomData,
    };
    match ffi::callback(|| body(unsafe { &mut *state.cast() }, &ctx, table)) {
        Ok(Ok(())) => ffi::OK,
        Ok(Err(error)) => error.raise(),
        Err(panic) => {
            ctx.exit(Err(panic.clone()));
            panic.raise()
        }
    }
}

fn started<A: Actor>(state: &mut Option<Box<A>>) -> Result<&mut A> {
    let absent = || Error::new(Status::FAILED, format!("{} did not start", A::NAME));
    state.as_deref_mut().ok_or_else(absent)
}

unsafe extern "C" fn on_start<A: Actor>(
    raw: *mut sys::covey_ctx,
    state: *mut c_void,
    message: *const c_void,
) -> sys::covey_status {
    unsafe {
        enter::<A>(raw, state, |state, ctx, _| {
            if state.is_none() {
                *state = Some(Box::new(A::start(
                    ctx,
                    Encoded::from_raw(message).decode()?,
                )?));
            }
            Ok(())
        })
    }
}

/// `NOT_IMPLEMENTED` declines a message: Covey returns it to its sender, and the actor goes on.
fn deliver<A: Actor>(
    actor: &mut A,
    ctx: &ActorContext<A>,
    table: &Table<A>,
    message: Encoded,
) -> Result<()> {
    let handlers = &table.handlers.0;
    let found = handlers.binary_search_by_key(&message.name, |(name, _)| name.as_bytes());
    let (_, handler) = &handlers[found.map_err(|_| {
        let name = String::from_utf8_lossy(message.name);
        Error::new(
            Status::NOT_IMPLEMENTED,
            format!("{} has no handler for {name}", A::NAME),
        )
    })?];
    let (error, handled) = match handler(actor, ctx, message) {
        Ok(Err(error)) if error.status() == Status::NOT_IMPLEMENTED => (error, true),
        Ok(result) => return result,
        Err(malformed) => (malformed, false),
    };
    let token = ctx.keep::<()>();
    if token.is_of_call() {
        token.reply(Err(error));
    } else if handled {
        ctx.exit(Err(error));
    } else {
        return Err(Error::new(Status::NOT_IMPLEMENTED, error));
    }
    Ok(())
}

unsafe extern "C" fn on_message<A: Actor>(
    raw: *mut sys::covey_ctx,
    state: *mut c_void,
    message: *const c_void,
) -> sys::covey_status {
    unsafe {
        enter::<A>(raw, state, |state, ctx, table| {
            deliver(started(state)?, ctx, table, Encoded::from_raw(message))
        })
    }
}

unsafe extern "C" fn on_failure<A: Actor>(
    raw: *mut sys::covey_ctx,
    state: *mut c_void,
    failure: *const sys::covey_failure,
) -> sys::covey_status {
    unsafe {
        enter::<A>(raw, state, |state, ctx, _| {
            let failure = Failure::from_raw(failure);
            let handled = started(state)?.on_failure(ctx, &failure);
            handled.then_some(()).ok_or(failure.error)
        })
    }
}

unsafe extern "C" fn on_cleanup<A: Actor>(
    raw: *mut sys::covey_ctx,
    state: *mut c_void,
    status: sys::covey_status,
    cause: *const c_char,
) {
    unsafe {
        enter::<A>(raw, state, |state, ctx, _| {
            let outcome = match status {
                ffi::OK => Ok(()),
                _ => Err(Error::new(Status(status), ffi::text(cause))),
            };
            if let Some(actor) = state.take() {
                actor.stopped(ctx, outcome);
            }
            Ok(())
        })
    };
}

/// # Safety
/// The caller gives up a reference to `future`.
pub(crate) unsafe fn continue_with<A, F>(
    ctx: &ActorContext<A>,
    future: *mut sys::covey_future,
    next: F,
) -> Result<()>
where
    A: Actor,
    F: FnOnce(&mut A, &ActorContext<A>) -> Result<()> + Send + 'static,
{
    unsafe extern "C" fn run<A: Actor, F: FnOnce(&mut A, &ActorContext<A>) -> Result<()>>(
        raw: *mut sys::covey_ctx,
        state: *mut c_void,
        _: *mut sys::covey_future,
        next: *mut c_void,
    ) -> sys::covey_status {
        unsafe {
            enter::<A>(raw, state, |state, ctx, _| {
                Box::from_raw(next.cast::<F>())(started(state)?, ctx)
            })
        }
    }

    let next = Box::into_raw(Box::new(next));
    let options = options!(covey_then_options {
        discard: Some(ffi::drop_box::<F>)
    });
    // SAFETY: on success, exactly one of `run` and `discard` takes the box.
    let queued = check(unsafe {
        sys::covey_then(
            ctx.as_raw(),
            future,
            Some(run::<A, F>),
            next.cast(),
            &options,
        )
    });
    if queued.is_err() {
        drop(unsafe { Box::from_raw(next) });
    }
    queued
}
