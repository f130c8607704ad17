//! An actor that does as it is told, and tells the test what befalls it.

use crate::TIMEOUT;
use covey::{Actor, ActorContext, Context, Error, Failure, Handlers, Result, Status, Token};
use covey::{Reduction, Undelivered, Values};
use std::sync::mpsc::{channel, Receiver, Sender};
use std::time::Duration;

#[derive(prost::Message)]
pub struct Add {
    #[prost(sint64, tag = "1")]
    pub amount: i64,
}

#[derive(prost::Message)]
pub struct Act {
    #[prost(string, tag = "1")]
    pub what: String,
}

/// Its call stays open.
#[derive(prost::Message)]
pub struct Hold {}

covey::messages! {
    Add = "test.Add" => Values;
    Act = "test.Act";
    Hold = "test.Hold" => Values;
}

pub fn act(what: &str) -> Act {
    Act { what: what.into() }
}

#[derive(Default)]
pub struct Probe {
    total: i64,
    tokens: Vec<Token<Values>>,
    events: Option<Sender<String>>,
    panics_in: String,
}

impl Actor for Probe {
    const NAME: &'static str = "probe";
    type Init = Add;

    fn start(ctx: &ActorContext<Self>, init: Add) -> Result<Self> {
        assert!(init.amount >= 0, "a negative start");
        let total = init.amount + ctx.rank() as i64;
        Ok(Self {
            total,
            ..Self::default()
        })
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on(Self::act).on(|this, _, add: Add| {
            this.total += add.amount;
            Ok(this.values())
        });
        handlers.on_deferred(|this, _, _: Hold, token| {
            this.tokens.push(token);
            Ok(())
        });
        handlers
            .on(|this, _, bounce: Undelivered| this.tell(format!("bounced: {}", bounce.reason)));
    }

    fn on_failure(&mut self, _: &ActorContext<Self>, failure: &Failure) -> bool {
        assert!(self.panics_in != "on_failure", "in on_failure");
        self.tell(format!("child: {}", failure.error)).is_ok()
    }

    fn stopped(self, _: &Context, outcome: Result<()>) {
        assert!(self.panics_in != "stopped", "in stopped");
        let _ = self.tell(format!(
            "stopped: {:?}",
            outcome.map_err(|error| error.status())
        ));
    }
}

/// A panic's payload that panics as it is dropped.
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("in a payload");
    }
}

impl Probe {
    pub fn watched(panics_in: &str) -> (Self, Receiver<String>) {
        let (events, heard) = channel();
        let (events, panics_in) = (Some(events), panics_in.into());
        (
            Self {
                events,
                panics_in,
                ..Self::default()
            },
            heard,
        )
    }

    fn values(&self) -> Values {
        Values {
            integers: vec![self.total],
            reals: vec![],
        }
    }

    fn tell(&self, event: String) -> Result<()> {
        let _ = self.events.as_ref().map(|events| events.send(event));
        Ok(())
    }

    fn act(&mut self, ctx: &ActorContext<Self>, order: Act) -> Result<()> {
        let me = ctx.actor_ref();
        match &order.what[..] {
            "refuse" => return Err(Error::new(Status::DENIED, "100% \0 refused %s")),
            "lack" => return Err(Error::new(Status::NOT_IMPLEMENTED, "it lacks that")),
            "panic" => panic!("in a handler"),
            "bomb" => std::panic::panic_any(Bomb),
            "panic later" => ctx.then(ctx.room(me), |_, _, _| panic!("in a continuation"))?,
            "child" => ctx.send(ctx.spawn(Self::default())?, &act("panic"))?,
            "answer" => {
                let (token, values) = (self.tokens.remove(0), self.values());
                std::thread::spawn(move || token.reply(Ok(values)));
            }
            "drop" => self.tokens.clear(),
            "cancelled" => assert!(self.tokens[0].is_cancelled()),
            "block" => drop(ctx.call(me, &Hold {}, TIMEOUT).wait()?),
            "stray" => ctx.send(me, &Values::default())?,
            "tick" => ctx.timer(&act("ticked"), Duration::ZERO, None).detach(),
            "ticked" => self.tell("ticked".into())?,
            "bad name" => ctx.then(ctx.lookup(me, "\0", TIMEOUT), |this, _, found| {
                this.tell(found.unwrap_err().to_string())
            })?,
            "never" => {
                let events = self.events.clone();
                ctx.then(ctx.monitor(me), move |_, _, _| {
                    panic!("it ran, with {events:?}")
                })?;
            }
            "stream" => (0..3).try_for_each(|amount| ctx.send(ctx.sender(), &Add { amount }))?,
            "greet" => {
                let (all, token) = (ctx.own_mesh()?, self.tokens.remove(0));
                let sent = all.send_when_room(ctx, &Add { amount: 100 });
                ctx.then(sent, move |_, ctx, sent| {
                    sent?;
                    let look = Add { amount: 0 };
                    token.forward(all.reduce(ctx, &look, Reduction::Sum, TIMEOUT));
                    Ok(())
                })?;
            }
            "abort" => std::process::exit(7),
            other => unreachable!("{other}"),
        }
        Ok(())
    }
}
