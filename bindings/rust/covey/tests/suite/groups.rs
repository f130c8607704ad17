//! Groups of three procs. The ranks make the assertions, and a panic there fails the test's call.

use crate::meshes::job_with;
use crate::probe::{act, Act};
use crate::{assert_fails, drop_unfinished, TIMEOUT};
use covey::Reduction::{Max, Mean, Min, Sum};
use covey::{Actor, ActorContext, AsyncContext, Bf16, Context, Error, Group, GroupOptions, F16};
use covey::{Handlers, Mesh, Result, Runtime, Status};
use std::time::Duration;

/// With no timeout, so a member that is left waiting fails the test's call with `DEADLINE`.
fn patient() -> GroupOptions<'static> {
    GroupOptions {
        timeout: Some(Duration::MAX),
        ..Default::default()
    }
}

async fn join(ctx: &Context, name: &str) -> Result<Group> {
    let name = Some(name);
    ctx.join_group(&GroupOptions { name, ..patient() }).await
}

async fn collectives(ctx: &Context) -> Result<()> {
    let (group, me) = (join(ctx, "").await?, ctx.rank());
    assert_eq!((group.rank(), group.size()), (me, 3));
    assert_eq!(group.mesh_ranks(), [0, 1, 2]);
    group.barrier().await?;
    assert_eq!(group.broadcast(vec![me as u16; 2], 1).await?, [1, 1]);
    let gathered = group.all_gather(vec![me as i64, -1]).await?;
    assert_eq!(gathered, [0, -1, 1, -1, 2, -1]);
    assert_eq!(group.all_gather(Vec::<f64>::new()).await?, []);

    let n = me as u32;
    let blocks: Vec<u32> = (0..6).map(|i| 10 * n + i).collect();
    let swapped = group.all_to_all(blocks.clone()).await?;
    assert_eq!(swapped, [0, 1, 10, 11, 20, 21].map(|i| i + 2 * n));
    let own = group.reduce_scatter(blocks, Sum).await?;
    assert_eq!(own, [30 + 6 * n, 33 + 6 * n]);

    // All are open at once, and are awaited out of order.
    let sum = group.all_reduce(vec![me as f64 + 0.5; 100_000], Sum);
    let mean = group.all_reduce(vec![me as f32], Mean);
    let least = group.all_reduce(vec![1 - me as i8], Min);
    assert_eq!(group.all_reduce(vec![127 * me as u8], Max).await?, [254]);
    assert_eq!((least.await?, mean.await?), (vec![-1], vec![1.0]));
    assert!(sum.await? == [4.5; 100_000]);

    // Three ones make three.
    let half = group.all_reduce(vec![F16(0x3c00)], Sum).await?;
    let brain = group.all_reduce(vec![Bf16(0x3f80)], Sum).await?;
    assert_eq!((half[0], brain[0]), (F16(0x4200), Bf16(0x4040)));

    let newest = group.catch_up([0, 7, 6][me], &[n; 2]).await?;
    assert_eq!(newest, (7, vec![1, 1]));
    group.close().await
}

async fn options(ctx: &Context) -> Result<()> {
    let mut options = patient();
    options.along = Some("hosts");
    let alone = ctx.join_group(&options).await?;
    assert_eq!((alone.rank(), alone.mesh_ranks()), (0, vec![ctx.rank()]));
    options.along = Some("g\0");
    assert_fails(ctx.join_group(&options).await, Status::INVALID, "NUL");

    let mut options = patient();
    options.backend = Some("pigeon");
    let refusal = async { ctx.join_group(&options).await?.barrier().await };
    assert!(refusal.await.unwrap_err().message().contains("pigeon"));

    let own_name = ctx.rank().to_string();
    let options = GroupOptions {
        name: Some(&own_name),
        timeout: Some(Duration::from_millis(1)),
        ..Default::default()
    };
    let late = ctx.join_group(&options).await;
    assert_fails(late, Status::DEADLINE, "timed out");
    Ok(())
}

async fn wrong_lengths(ctx: &Context) -> Result<()> {
    let wrong = ctx.rank() == 1;
    let sync = join(ctx, "sync").await?;
    for kind in ["all-to-all", "reduce-scatter", "all-reduce"] {
        let group = join(ctx, kind).await?;
        let earlier = group.all_reduce(vec![1], Sum);
        let data = vec![0.0f32; if wrong { 7 } else { 6 }];
        let (mistake, words) = match kind {
            "all-to-all" => (group.all_to_all(data), "3 members, but its length is 7"),
            "reduce-scatter" => (group.reduce_scatter(data, Sum), "its length is 7"),
            _ => (group.all_reduce(data, Sum), "28 bytes"),
        };
        let words = if wrong { words } else { kind };
        assert_fails(mistake.await, Status::INVALID, words);
        assert_eq!(earlier.await?, [3]);
        // Rank 1 leaves its group alone until here, so only its mistake can have woken the others.
        sync.barrier().await?;
        assert_fails(group.barrier().await, Status::INVALID, kind);
    }
    Ok(())
}

/// `sync` holds the others back, so rank 0 lets go of each collective before its memory is used.
async fn abandoned(ctx: &Context) -> Result<()> {
    const LEN: usize = 1 << 18;
    let (group, sync) = (join(ctx, "").await?, join(ctx, "sync").await?);
    let start = || group.all_reduce(vec![1u32; LEN], Sum);
    if ctx.rank() == 0 {
        start().detach();
        std::mem::forget(start());
        // This would get the memory of the first, had that been freed.
        let neighbour = vec![9u32; LEN];
        sync.barrier().await?;
        group.barrier().await?;
        assert!(neighbour.iter().all(|&value| value == 9));
        drop_unfinished(start()).await;
        sync.barrier().await?;
        assert_fails(group.barrier().await, Status::CANCELLED, "cancelled");
    } else {
        sync.barrier().await?;
        assert!(start().await? == vec![3; LEN] && start().await? == vec![3; LEN]);
        group.barrier().await?;
        sync.barrier().await?;
        let lost = start().await.and(group.barrier().await);
        assert_fails(lost, Status::PEER_LOST, "rank 0");
    }
    sync.barrier().await
}

async fn leaving(ctx: &Context) -> Result<()> {
    let (group, sync) = (join(ctx, "").await?, join(ctx, "sync").await?);
    if ctx.rank() == 2 {
        let open = group.all_gather(vec![0u8; 8]);
        drop(group);
        assert_fails(open.await, Status::STOPPED, "closed");
        sync.barrier().await?;
    } else {
        sync.barrier().await?;
        // Rank 2 may have sent its block before it left, so only the barrier is sure to fail.
        let gathered = group.all_gather(vec![0u8; 8]).await;
        let lost = gathered.and(group.barrier().await);
        assert_fails(lost, Status::PEER_LOST, "rank 2");
    }
    Ok(())
}

async fn death(ctx: &Context) -> Result<()> {
    let group = join(ctx, "").await?;
    let met = group.barrier().await; // which the death may overtake on the others
    if ctx.rank() == 1 {
        std::process::exit(7);
    }
    let lost = met.and(group.all_reduce(vec![1], Sum).await);
    assert_fails(lost, Status::PEER_LOST, "rank 1");
    let mut options = patient();
    options.survivors = true;
    let group = ctx.join_group(&options).await?;
    assert_eq!(group.mesh_ranks(), [0, 2]);
    assert_eq!(group.all_reduce(vec![1], Sum).await?, [2]);
    Ok(())
}

struct Member;

impl Actor for Member {
    const NAME: &'static str = "member";
    type Init = ();

    fn start(_: &ActorContext<Self>, _: ()) -> Result<Self> {
        Ok(Self)
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on_async(Self::play);
    }
}

impl Member {
    async fn play(&mut self, ctx: &AsyncContext, order: Act) -> Result<()> {
        match &order.what[..] {
            "collectives" => collectives(ctx).await,
            "options" => options(ctx).await,
            "wrong lengths" => wrong_lengths(ctx).await,
            "abandoned" => abandoned(ctx).await,
            "leaving" => leaving(ctx).await,
            "death" => death(ctx).await,
            other => unreachable!("{other}"),
        }
    }
}

struct Blocker;

impl Actor for Blocker {
    const NAME: &'static str = "blocker";
    const DEDICATED: bool = true;
    type Init = ();

    fn start(_: &ActorContext<Self>, _: ()) -> Result<Self> {
        Ok(Self)
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on(|_, ctx, order: Act| {
            let group = ctx.join_group(&patient()).wait()?;
            assert_eq!(group.all_reduce(vec![ctx.rank() as u64], Sum).wait()?, [3]);
            if order.what != "stall" {
                return group.close().wait();
            }
            if ctx.rank() == 2 {
                std::mem::forget(group); // so that the others' barrier stays open
                return Err(Error::new(Status::DENIED, "it will not"));
            }
            group.barrier().wait()
        });
    }
}

/// Runs `body` on a mesh of three, unless this process is one of its procs.
fn with_mesh<A: Actor<Init = ()>>(test: &str, body: impl FnOnce(&Context, &Mesh)) {
    let mut tokio = tokio::runtime::Builder::new_multi_thread();
    let tokio = tokio.worker_threads(1).build().unwrap();
    let _entered = tokio.enter();
    let (builder, test) = (Runtime::builder().actor::<A>(), format!("groups::{test}"));
    if let Some((runtime, procs, _failures)) = job_with(builder, &test, "gpus=3") {
        let mesh = procs.spawn::<A>(runtime.root(), &()).unwrap();
        body(runtime.root(), &mesh);
        runtime.shutdown().unwrap();
    }
}

fn play(ctx: &Context, mesh: &Mesh, what: &str) -> Vec<Result<()>> {
    mesh.call_each(ctx, &act(what), TIMEOUT).wait().unwrap()
}

const ALL_WELL: [Result<()>; 3] = [Ok(()), Ok(()), Ok(())];

macro_rules! scenarios {
    ($($test:ident: $what:literal,)*) => {
        $(#[test]
        fn $test() {
            with_mesh::<Member>(stringify!($test), |ctx, mesh| {
                assert_eq!(play(ctx, mesh, $what), ALL_WELL);
            });
        })*
    };
}

scenarios! {
    every_collective_gives_its_result: "collectives",
    options_reach_the_join: "options",
    one_member_s_wrong_length_fails_all_at_once: "wrong lengths",
    memory_outlives_a_detached_forgotten_or_dropped_collective: "abandoned",
    dropping_a_group_leaves_it: "leaving",
}

#[test]
fn survivors_hear_of_a_death_and_join_again() {
    with_mesh::<Member>("survivors_hear_of_a_death_and_join_again", |ctx, mesh| {
        let mut results = play(ctx, mesh, "death");
        assert_fails(results.remove(1), Status::PEER_LOST, "");
        assert_eq!(results, [Ok(()), Ok(())]);
    });
}

#[test]
fn a_call_that_fails_fast_wakes_blocked_ranks() {
    with_mesh::<Blocker>("a_call_that_fails_fast_wakes_blocked_ranks", |ctx, mesh| {
        let stalled = mesh.call_fail_fast(ctx, &act("stall"), TIMEOUT).wait();
        assert_fails(stalled, Status::DENIED, "it will not");
        let replies = mesh.call_fail_fast(ctx, &act("finish"), TIMEOUT).wait();
        assert_eq!(replies.unwrap().len(), 3);
    });
}

#[test]
fn an_actor_in_no_mesh_cannot_join() {
    let runtime = Runtime::builder().local().unwrap();
    let outsider = runtime.root().join_group(&patient()).wait();
    assert_fails(outsider, Status::NOT_FOUND, "no mesh");
}
