//! An actor with async handlers, which tells the test how far each has got.

use crate::probe::{act, Add, Probe};
use crate::TIMEOUT;
use covey::{Actor, ActorContext, ActorRef, AsyncContext, Context, Error, Failure, Handlers};
use covey::{Result, Status, Values};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::{unbounded_channel, UnboundedReceiver, UnboundedSender};
use tokio::sync::Semaphore;

/// Waits for the test's permit, and then does `then`.
#[derive(prost::Message)]
pub struct Wait {
    #[prost(string, tag = "1")]
    pub then: String,
    #[prost(bytes = "vec", tag = "2")]
    pub ballast: Vec<u8>,
}

/// Waits for a permit while the actor takes other mail.
#[derive(prost::Message)]
pub struct Aside {}

#[derive(prost::Message)]
pub struct Look {}

covey::messages! {
    Wait = "test.Wait" => Values;
    Aside = "test.Aside";
    Look = "test.Look" => Values;
}

pub fn wait(then: &str) -> Wait {
    Wait {
        then: then.into(),
        ballast: Vec::new(),
    }
}

#[derive(Clone)]
pub struct Stage {
    permits: Arc<Semaphore>,
    events: UnboundedSender<&'static str>,
}

impl Stage {
    fn tell(&self, event: &'static str) {
        let _ = self.events.send(event);
    }

    async fn wait(&self) {
        struct Leaves<'a>(&'a Stage);
        impl Drop for Leaves<'_> {
            fn drop(&mut self) {
                self.0.tell("left");
            }
        }
        let _leaves = Leaves(self);
        self.tell("entered");
        self.permits.acquire().await.unwrap().forget();
    }
}

/// The test's side of a `Stage`.
pub struct Director {
    permits: Arc<Semaphore>,
    events: UnboundedReceiver<&'static str>,
}

impl Director {
    pub fn permit(&self, count: usize) {
        self.permits.add_permits(count);
    }

    pub async fn expect(&mut self, events: &[&str]) {
        for event in events {
            let next = tokio::time::timeout(TIMEOUT, self.events.recv()).await;
            assert_eq!(next, Ok(Some(*event)));
        }
    }

    /// The actor's state and all its futures have been dropped.
    pub async fn expect_end(&mut self) {
        let next = tokio::time::timeout(TIMEOUT, self.events.recv()).await;
        assert_eq!(next, Ok(None));
    }
}

pub struct Waiter {
    stage: Stage,
    begun: i64,
    finished: i64,
    pub handles_failures: bool,
}

impl Actor for Waiter {
    const NAME: &'static str = "waiter";
    type Init = ();

    /// Only rank 2 of a mesh has a permit.
    fn start(ctx: &ActorContext<Self>, _: ()) -> Result<Self> {
        let (this, director) = Self::new();
        director.permit(usize::from(ctx.rank() == 2));
        Ok(this)
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on_async(Self::wait);
        handlers.on_concurrent(2, |this| this.stage.clone(), aside);
        handlers.on(|this, _, _: Look| Ok(this.counts()));
    }

    fn on_failure(&mut self, _: &ActorContext<Self>, _: &Failure) -> bool {
        self.stage.tell("heard");
        self.handles_failures
    }

    fn stopped(self, _: &Context, _: Result<()>) {
        self.stage.tell("stopped");
    }
}

async fn aside(stage: Stage, _: &AsyncContext, _: Aside) -> Result<()> {
    stage.wait().await;
    Ok(())
}

impl Waiter {
    pub fn new() -> (Self, Director) {
        let (permits, (events, heard)) = (Arc::new(Semaphore::new(0)), unbounded_channel());
        let director = Director {
            permits: permits.clone(),
            events: heard,
        };
        let this = Self {
            stage: Stage { permits, events },
            begun: 0,
            finished: 0,
            handles_failures: true,
        };
        (this, director)
    }

    pub fn spawn(ctx: &Context) -> (ActorRef, Director) {
        let (this, director) = Self::new();
        (ctx.spawn(this).unwrap(), director)
    }

    fn counts(&self) -> Values {
        Values {
            integers: vec![self.begun, self.finished],
            reals: vec![],
        }
    }

    async fn wait(&mut self, ctx: &AsyncContext, order: Wait) -> Result<Values> {
        self.begun += 1;
        self.stage.wait().await;
        match &order.then[..] {
            "" => {}
            "sleep" => tokio::time::sleep(Duration::from_millis(1)).await,
            "refuse" => return Err(Error::new(Status::DENIED, "refused")),
            "panic" => panic!("in an async handler"),
            "lose a child" => {
                let child = ctx.spawn(Probe::default())?;
                let ended = ctx.monitor(child);
                ctx.send(child, &act("panic"))?;
                assert!(ended.await.is_err());
                self.stage.tell("lost");
            }
            "stream" => {
                for amount in 0..2 {
                    ctx.send(ctx.sender(), &Add { amount })?;
                    self.stage.wait().await;
                }
                return Err(Error::new(Status::STOPPED, "no more"));
            }
            other => unreachable!("{other}"),
        }
        self.finished += 1;
        Ok(self.counts())
    }
}
