//! Failures that nobody handles, and what becomes of a failed actor's memory.

use crate::actors::{add, spawn};
use crate::buffers::contents;
use crate::probe::{act, Hold};
use crate::{assert_fails, block_on, TIMEOUT};
use covey::{Access, Actor, ActorContext, Block, Buffer, Builder, Device, Handle, Handlers, Lent};
use covey::{Result, Runtime, Shared, Status, Tensors};
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::sync::mpsc::{channel, Sender};

fn with_failure(builder: Builder) -> Runtime {
    let runtime = builder.local().unwrap();
    let (probe, _) = spawn(runtime.root(), "");
    let ended = runtime.root().monitor(probe);
    runtime.root().send(probe, &act("panic")).unwrap();
    assert_fails(ended.wait(), Status::FAILED, "in a handler");
    runtime
}

fn unhelpful() -> [Builder; 3] {
    [
        Runtime::builder(),
        Runtime::builder().on_failure(|_| false),
        Runtime::builder().on_failure(|_| panic!("in the hook")),
    ]
}

const CAUSE: &str = "probe failed: panicked: in a handler";

#[test]
fn an_unhandled_failure_ends_ended_and_no_other_actor() {
    for builder in unhelpful() {
        let runtime = with_failure(builder);
        assert_fails(block_on(runtime.ended()), Status::FAILED, CAUSE);
        assert_fails(runtime.ended().wait(), Status::FAILED, CAUSE);
        let (bystander, events) = spawn(runtime.root(), "");
        assert_eq!(add(runtime.root(), bystander, 1), 1);

        drop(runtime);
        assert_eq!(events.try_iter().collect::<Vec<_>>(), ["stopped: Ok(())"]);
    }
}

#[test]
fn shutdown_gives_an_unhandled_failure() {
    for builder in unhelpful() {
        assert_fails(with_failure(builder).shutdown(), Status::FAILED, CAUSE);
    }
    let handled = Runtime::builder().on_failure(|_| true);
    assert_eq!(with_failure(handled).shutdown(), Ok(()));

    let runtime = Runtime::builder().local().unwrap();
    spawn(runtime.root(), "stopped");
    assert_fails(runtime.shutdown(), Status::FAILED, "in stopped");
}

#[test]
fn a_drop_panics_with_a_failure_that_the_program_has_not_seen() {
    for builder in unhelpful() {
        let runtime = with_failure(builder);
        drop(runtime.ended());
        let panic = catch_unwind(AssertUnwindSafe(|| drop(runtime))).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains(CAUSE));
    }

    // A second panic would abort the process.
    let runtime = with_failure(Runtime::builder());
    let unwinding = AssertUnwindSafe(move || {
        let _runtime = runtime;
        panic!("the first");
    });
    let panic = catch_unwind(unwinding).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"the first"));
}

#[test]
fn a_drop_after_a_failure_waits_for_the_actors_though_a_transport_lives_on() {
    let runtime = Runtime::builder().join().unwrap();
    let (ctx, _transport) = (runtime.root(), runtime.root().transport().unwrap());
    let (_, events) = spawn(ctx, "");
    ctx.send(spawn(ctx, "").0, &act("panic")).unwrap();
    assert_fails(runtime.ended().wait(), Status::FAILED, CAUSE);
    drop(runtime);
    assert_eq!(events.try_iter().collect::<Vec<_>>(), ["stopped: Ok(())"]);
}

struct MovedOut {
    private: Buffer<u32>,
    shared: Buffer<u32, Shared>,
    lent: Lent<u32>,
    tensors: Tensors,
    left_behind: [Handle; 2],
}

/// Gives some memory away, keeps some, and panics.
struct Maker(Sender<MovedOut>, Option<(Buffer<u32, Shared>, Lent<u32>)>);

impl Actor for Maker {
    const NAME: &'static str = "maker";
    type Init = ();

    fn start(_: &ActorContext<Self>, _: ()) -> Result<Self> {
        unreachable!("it is spawned with its state")
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on(|this, ctx, _: Hold| {
            let transport = ctx.transport()?;
            let shared = || transport.alloc(&[2]).map(Buffer::share);
            let lent =
                || -> Result<_> { Ok(transport.alloc(&[2])?.lend(transport.id(), Access::Write)?) };
            let kept = this.1.insert((shared()?, lent()?));
            let mut tensors =
                Tensors::new(&transport, &[Block::new::<u32>("w", &[2])?], Device::Host)?;
            tensors.copy_from(0, &[5u32, 6])?;
            let moved = MovedOut {
                private: transport.register(vec![1, 2], &[2])?,
                shared: shared()?,
                lent: lent()?,
                tensors,
                left_behind: [kept.0.handle(), kept.1.handle()],
            };
            assert!(this.0.send(moved).is_ok());
            panic!("after making them");
        });
    }
}

#[test]
fn memory_outlives_its_actor_only_if_it_was_moved_out() {
    let (failures, heard) = channel();
    let hook = move |failure: &covey::Failure| failures.send(failure.error.clone()).is_ok();
    let runtime = Runtime::builder().on_failure(hook).join().unwrap();
    let (ctx, (sender, receiver)) = (runtime.root(), channel());
    let maker = ctx.spawn(Maker(sender, None)).unwrap();
    let ended = ctx.monitor(maker);
    ctx.send(maker, &Hold {}).unwrap();
    assert_fails(ended.wait(), Status::FAILED, "after making them");
    heard.recv_timeout(TIMEOUT).unwrap();

    let moved = receiver.recv_timeout(TIMEOUT).unwrap();
    for handle in &moved.left_behind {
        assert_fails(moved.private.write(handle).wait(), Status::STALE, "");
    }
    assert_eq!(moved.private.as_slice().unwrap(), [1, 2]);
    moved.private.write(&moved.shared.handle()).wait().unwrap();
    assert_eq!(contents(&moved.shared), [1, 2]);
    moved.private.write(&moved.lent.handle()).wait().unwrap();
    let returned = moved.lent.revoke(TIMEOUT).wait().unwrap();
    assert_eq!(returned.as_slice().unwrap(), [1, 2]);
    let mut values = [0u32; 2];
    moved.tensors.copy_to(0, &mut values).unwrap();
    assert_eq!(values, [5, 6]);
}
