//! Blocking waits in the handlers of a dedicated actor.

use crate::probe::{act, Act, Hold, Probe};
use crate::{assert_fails, TIMEOUT};
use covey::{Actor, ActorContext, ActorRef, Context, Handlers, Pending, Result, Runtime, Status};
use std::sync::mpsc::{channel, Receiver, Sender};
use std::time::Duration;

/// Blocks on something that never comes. It reports `None` before that, and then how it ended.
struct Sleeper {
    events: Sender<Option<Status>>,
}

impl Actor for Sleeper {
    const NAME: &'static str = "sleeper";
    const DEDICATED: bool = true;
    type Init = ();

    fn start(_: &ActorContext<Self>, _: ()) -> Result<Self> {
        unreachable!("it is in no mesh")
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on(|this, ctx, order: Act| {
            let other = ctx.spawn(Probe::default())?;
            match &order.what[..] {
                "call" => this.sleep(ctx.call(other, &Hold {}, Duration::MAX)),
                "monitor" => this.sleep(ctx.monitor(other)),
                "port" => this.sleep(ctx.port::<Hold>()?.next(Duration::MAX)),
                _ => {}
            }
            Ok(())
        });
    }
}

impl Sleeper {
    fn sleep<T>(&self, pending: Pending<T>) {
        self.events.send(None).unwrap();
        let error = pending.wait().err().expect("nothing ends it well");
        self.events.send(Some(error.status())).unwrap();
    }
}

fn spawn(ctx: &Context) -> (ActorRef, Receiver<Option<Status>>) {
    let (events, heard) = channel();
    (ctx.spawn(Sleeper { events }).unwrap(), heard)
}

#[test]
fn a_cancelled_call_wakes_its_handler_and_the_actor_goes_on() {
    let runtime = Runtime::builder().local().unwrap();
    let ctx = runtime.root();
    let (sleeper, heard) = spawn(ctx);
    for what in ["call", "monitor", "port"] {
        let call = ctx.call(sleeper, &act(what), Duration::MAX);
        assert_eq!(heard.recv_timeout(TIMEOUT), Ok(None), "{what}");
        drop(call);
        let ending = heard.recv_timeout(TIMEOUT);
        assert_eq!(ending, Ok(Some(Status::CANCELLED)), "{what}");
    }
    ctx.call(sleeper, &act("nothing"), TIMEOUT).wait().unwrap();
}

#[test]
fn a_kill_wakes_the_handler_of_a_send() {
    let runtime = Runtime::builder().local().unwrap();
    let ctx = runtime.root();
    for what in ["call", "monitor", "port"] {
        let (sleeper, heard) = spawn(ctx);
        let ended = ctx.monitor(sleeper);
        ctx.send(sleeper, &act(what)).unwrap();
        assert_eq!(heard.recv_timeout(TIMEOUT), Ok(None), "{what}");
        ctx.kill(sleeper).detach();
        let ending = heard.recv_timeout(TIMEOUT);
        assert_eq!(ending, Ok(Some(Status::CANCELLED)), "{what}");
        assert_fails(ended.wait(), Status::KILLED, "");
    }
}
