use crate::probe::{act, Add, Hold, Probe};
use crate::{assert_fails, block_on, TIMEOUT};
use covey::{ActorRef, Context, Failure, Runtime, Status, Values};
use std::sync::mpsc::{channel, Receiver};
use std::time::Duration;

pub fn supervised() -> (Runtime, Receiver<Failure>) {
    let (failures, heard) = channel();
    let builder = Runtime::builder().on_failure(move |failure| {
        let _ = failures.send(failure.clone());
        true
    });
    (builder.local().unwrap(), heard)
}

pub fn spawn(ctx: &Context, panics_in: &str) -> (ActorRef, Receiver<String>) {
    let (probe, events) = Probe::watched(panics_in);
    (ctx.spawn(probe).unwrap(), events)
}

pub fn add(ctx: &Context, probe: ActorRef, amount: i64) -> i64 {
    block_on(ctx.call(probe, &Add { amount }, TIMEOUT))
        .unwrap()
        .integers[0]
}

#[test]
fn sends_and_calls_keep_their_order() {
    let (runtime, _) = supervised();
    let ctx = runtime.root();
    let (probe, _) = spawn(ctx, "");
    for round in 1..=2000 {
        ctx.send(probe, &Add { amount: 2 }).unwrap();
        assert_eq!(add(ctx, probe, -1), round);
    }
}

#[test]
fn an_error_ends_a_call_and_fails_the_receiver_of_a_send() {
    let (runtime, failures) = supervised();
    let ctx = runtime.root();
    for (what, status, words) in [
        ("refuse", Status::DENIED, "100% \\0 refused %s"),
        ("lack", Status::NOT_IMPLEMENTED, "it lacks that"),
        ("block", Status::INVALID, "covey_then"),
    ] {
        let (probe, _) = spawn(ctx, "");
        assert_fails(ctx.call(probe, &act(what), TIMEOUT).wait(), status, words);
        assert_eq!(add(ctx, probe, 1), 1);
        ctx.send(probe, &act(what)).unwrap();
        assert_fails::<()>(
            Err(failures.recv_timeout(TIMEOUT).unwrap().error),
            status,
            words,
        );
    }
}

#[test]
fn a_panic_anywhere_fails_only_its_actor() {
    let (runtime, failures) = supervised();
    let ctx = runtime.root();
    let (bystander, _) = spawn(ctx, "");
    for (count, (hook, what, words)) in (1..).zip([
        ("", "panic", "panicked: in a handler"),
        ("", "bomb", "panicked: (no message)"),
        ("", "panic later", "panicked: in a continuation"),
        ("on_failure", "child", "panicked: in on_failure"),
        ("stopped", "drop", "panicked: in stopped"),
    ]) {
        let (probe, _) = spawn(ctx, hook);
        let ended = ctx.monitor(probe);
        ctx.send(probe, &act(what)).unwrap();
        if hook == "stopped" {
            ctx.stop(probe).detach();
        }
        assert_fails(block_on(ended), Status::FAILED, words);
        let failure = failures.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((failure.actor, &failure.name[..]), (probe, "probe"));
        assert_eq!(add(ctx, bystander, 1), count);
    }
}

#[test]
fn a_panic_in_a_call_reaches_the_caller_and_ends_the_actor() {
    let (runtime, _failures) = supervised();
    let ctx = runtime.root();
    let (probe, events) = spawn(ctx, "");
    assert_fails(
        ctx.call(probe, &act("panic"), TIMEOUT).wait(),
        Status::FAILED,
        "in a handler",
    );
    assert_eq!(events.iter().collect::<Vec<_>>(), ["stopped: Err(failed)"]);
}

#[test]
fn an_owner_handles_its_child_s_panic() {
    let (runtime, failures) = supervised();
    let ctx = runtime.root();
    let (probe, events) = spawn(ctx, "");
    ctx.send(probe, &act("child")).unwrap();
    assert_eq!(
        events.recv_timeout(TIMEOUT).unwrap(),
        "child: panicked: in a handler"
    );
    assert_eq!(add(ctx, probe, 1), 1);
    drop(runtime);
    assert_eq!(failures.iter().count(), 0);
}

#[test]
fn unknown_and_malformed_messages_go_back() {
    #[derive(prost::Message)]
    struct NotAnAdd {
        #[prost(string, tag = "1")]
        amount: String,
    }
    covey::messages! { NotAnAdd = "test.Add"; }

    let (runtime, _) = supervised();
    let ctx = runtime.root();
    let (probe, events) = spawn(ctx, "");
    let unknown = ctx.call(probe, &Values::default(), TIMEOUT).wait();
    assert_fails(
        unknown,
        Status::NOT_IMPLEMENTED,
        "probe has no handler for covey.Values",
    );
    let malformed = NotAnAdd { amount: "1".into() };
    assert_fails(
        ctx.call(probe, &malformed, TIMEOUT).wait(),
        Status::CORRUPT,
        "test.Add",
    );
    ctx.send(probe, &act("stray")).unwrap();
    assert_eq!(
        events.recv_timeout(TIMEOUT).unwrap(),
        "bounced: probe has no handler for covey.Values"
    );
    ctx.send(probe, &malformed).unwrap();
    assert_eq!(add(ctx, probe, 1), 1);
}

#[test]
fn a_kept_call_ends_in_every_way() {
    let (runtime, _) = supervised();
    let ctx = runtime.root();
    let (probe, _) = spawn(ctx, "");
    let hold = |timeout| ctx.call(probe, &Hold {}, timeout);
    let tell = |what| ctx.call(probe, &act(what), TIMEOUT).wait().unwrap();

    let answered = hold(Duration::MAX);
    add(ctx, probe, 5);
    tell("answer");
    assert_eq!(block_on(answered).unwrap().integers, [5]);

    drop(hold(TIMEOUT));
    tell("cancelled");
    assert_fails(block_on(hold(Duration::ZERO)), Status::DEADLINE, "");

    let dropped = hold(TIMEOUT);
    tell("drop");
    assert_fails(block_on(dropped), Status::NO_REPLY, "token");

    let outlives = hold(TIMEOUT);
    drop(runtime);
    assert_fails(block_on(outlives), Status::PEER_LOST, "probe has stopped");
}

#[test]
fn timers_and_continuations_run_through_the_mailbox() {
    let (runtime, _) = supervised();
    let ctx = runtime.root();
    let (probe, events) = spawn(ctx, "");
    for (what, event) in [("tick", "ticked"), ("bad name", "\"\\0\" holds a NUL")] {
        ctx.send(probe, &act(what)).unwrap();
        assert_eq!(events.recv_timeout(TIMEOUT).unwrap(), event);
    }
}

#[test]
fn dropping_the_runtime_drops_states_and_continuations() {
    let (runtime, _) = supervised();
    let (probe, events) = spawn(runtime.root(), "");
    runtime
        .root()
        .call(probe, &act("never"), TIMEOUT)
        .wait()
        .unwrap();
    drop(runtime);
    // This ends only when every sender has been dropped.
    assert_eq!(events.iter().collect::<Vec<_>>(), ["stopped: Ok(())"]);
}

#[test]
fn ports_give_streams_and_check_types() {
    let (runtime, _) = supervised();
    let ctx = runtime.root();
    let (probe, _) = spawn(ctx, "");
    let stream = ctx
        .call_stream::<_, Add>(probe, &act("stream"), TIMEOUT)
        .unwrap();
    for amount in 0..3 {
        assert_eq!(block_on(stream.next(TIMEOUT)).unwrap().amount, amount);
    }
    assert_fails(block_on(stream.next(TIMEOUT)), Status::STOPPED, "");

    let port = ctx.port::<Add>().unwrap();
    ctx.send(port.actor_ref(), &Hold {}).unwrap();
    assert_fails(
        port.next(TIMEOUT).wait(),
        Status::INVALID,
        "expected a test.Add, and got a test.Hold",
    );
    drop(runtime);
    assert_fails(port.next(TIMEOUT).wait(), Status::STOPPED, "");
}
