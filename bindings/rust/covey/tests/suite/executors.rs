use crate::async_handlers::counts;
use crate::waiter::{wait, Waiter};
use crate::{assert_fails, block_on, TIMEOUT};
use covey::{Actor, ActorContext, Handlers, Result, Runtime, Status, Task};
use std::sync::mpsc::{channel, Sender};
use std::sync::Mutex;
use std::time::Duration;

#[test]
fn async_handlers_need_an_executor() {
    let words = "waiter has async handlers, and the runtime has no executor";
    assert_fails(
        Runtime::builder().actor::<Waiter>().local(),
        Status::INVALID,
        words,
    );
    let runtime = Runtime::builder().local().unwrap();
    assert_fails(
        runtime.root().spawn(Waiter::new().0),
        Status::INVALID,
        words,
    );
}

#[test]
fn a_closure_is_an_executor_and_may_drop_its_tasks() {
    let (tasks, spawned) = channel();
    let tasks = Mutex::new(tasks);
    let executor = move |task: Task| drop(tasks.lock().unwrap().send(task));
    let runtime = Runtime::builder().executor(executor).local().unwrap();
    let ctx = runtime.root();
    let (waiter, director) = Waiter::spawn(ctx);
    let call = || ctx.call(waiter, &wait(""), TIMEOUT);

    director.permit(1);
    let polled = call();
    block_on(spawned.recv().unwrap());
    assert_eq!(polled.wait().unwrap().integers, [1, 1]);

    let dropped = call();
    drop(spawned.recv().unwrap());
    assert_fails(dropped.wait(), Status::UNAVAILABLE, "dropped its task");
    assert_eq!(block_on(counts(ctx, waiter)), [1, 1]);
}

#[test]
fn tokio_may_shut_down_first() {
    let tokio = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let runtime = Runtime::builder()
        .executor(tokio.handle().clone())
        .local()
        .unwrap();
    let ctx = runtime.root();
    let (waiter, mut director) = Waiter::spawn(ctx);
    let calls = [(); 2].map(|()| ctx.call(waiter, &wait(""), TIMEOUT));
    tokio.block_on(director.expect(&["entered"]));
    drop(tokio);
    for call in calls {
        assert_fails(call.wait(), Status::UNAVAILABLE, "dropped its task");
    }
    assert_eq!(block_on(counts(ctx, waiter)), [1, 0]);
    assert_eq!(runtime.shutdown(), Ok(()));
}

#[tokio::test]
async fn a_shutdown_that_blocks_the_only_thread_ends_the_handlers() {
    let runtime = Runtime::builder().local().unwrap();
    let (waiter, mut director) = Waiter::spawn(runtime.root());
    let call = runtime.root().call(waiter, &wait(""), TIMEOUT);
    runtime.root().send(waiter, &wait("")).unwrap();
    director.expect(&["entered"]).await;
    assert_fails(runtime.shutdown(), Status::UNAVAILABLE, "shutdown_async");
    assert_fails(call.await, Status::UNAVAILABLE, "test.Wait did not finish");
    director.expect(&["left", "stopped"]).await;
    director.expect_end().await;
}

#[tokio::test]
async fn an_async_shutdown_lets_them_finish() {
    let runtime = Runtime::builder().local().unwrap();
    let (waiter, director) = Waiter::spawn(runtime.root());
    director.permit(1);
    let call = runtime.root().call(waiter, &wait("sleep"), TIMEOUT);
    assert_eq!(runtime.shutdown_async().await, Ok(()));
    assert_eq!(call.await.unwrap().integers, [1, 1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_blocking_shutdown_waits_for_other_threads_until_its_timeout() {
    for (permits, timeout) in [(1, TIMEOUT), (0, Duration::from_millis(10))] {
        let runtime = Runtime::builder()
            .shutdown_timeout(timeout)
            .local()
            .unwrap();
        let (waiter, director) = Waiter::spawn(runtime.root());
        director.permit(permits);
        runtime.root().send(waiter, &wait("sleep")).unwrap();
        assert_eq!(runtime.shutdown().is_ok(), permits == 1);
    }
}

/// Says from a tokio task that it was dropped.
struct Spawns(&'static str, Mutex<Sender<&'static str>>);

impl Spawns {
    fn another(&self, place: &'static str) -> Self {
        Self(place, Mutex::new(self.1.lock().unwrap().clone()))
    }
}

impl Drop for Spawns {
    fn drop(&mut self) {
        let (place, places) = (self.0, self.1.lock().unwrap().clone());
        tokio::spawn(async move { places.send(place) });
    }
}

impl Actor for Spawns {
    const NAME: &'static str = "spawns";
    type Init = ();

    fn start(_: &ActorContext<Self>, _: ()) -> Result<Self> {
        unreachable!("no mesh spawns it")
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on(|this, ctx, _: covey::Values| {
            drop(this.another("handler"));
            let (me, discarded) = (ctx.actor_ref(), this.another("discarded continuation"));
            ctx.then(ctx.monitor(me), move |_, _, _| {
                panic!("{} ran", discarded.0)
            })?;
            ctx.then(ctx.room(me), |this, _, _| {
                drop(this.another("continuation"));
                Err(covey::Error::new(Status::FAILED, "it is over"))
            })
        });
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn all_code_on_covey_s_threads_can_use_tokio() {
    let (places, heard) = channel();
    let actor = Spawns("state", Mutex::new(places));
    let hook = actor.another("dropped hook");
    let builder = Runtime::builder().on_failure(move |_| {
        drop(hook.another("hook"));
        true
    });
    let runtime = builder.local().unwrap();
    let actor = runtime.root().spawn(actor).unwrap();
    runtime
        .root()
        .send(actor, &covey::Values::default())
        .unwrap();
    let next = |_| heard.recv_timeout(TIMEOUT).unwrap();
    let mut places = [(); 5].map(next);
    places.sort_unstable();
    assert_eq!(
        places,
        [
            "continuation",
            "discarded continuation",
            "handler",
            "hook",
            "state"
        ]
    );
    std::thread::spawn(|| drop(runtime)).join().unwrap();
    assert_eq!(next(()), "dropped hook");
}
