//! Rust trainers write their weights to C stores in other processes, which call back to check them.

use covey::{Actor, ActorContext, Actors, Buffer, Context, Error, Handle, Handlers};
use covey::{Mesh, MeshOptions, MeshRef, Result, Runtime, Status, Token};
use std::time::Duration;

const COUNT: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

extern "C" {
    static store: covey::sys::covey_actor_type;
}

#[derive(prost::Message)]
struct Open {
    #[prost(uint64, tag = "1")]
    count: u64,
}

#[derive(prost::Message)]
struct Verify {}

#[derive(prost::Message)]
struct Checksum {
    #[prost(double, tag = "1")]
    value: f64,
}

#[derive(prost::Message)]
struct Push {
    #[prost(message, repeated, tag = "1")]
    targets: Vec<Handle>,
}

covey::messages! {
    Open = "sync.Open" => Handle;
    Verify = "sync.Verify" => Checksum;
    Checksum = "sync.Checksum" => Checksum;
    Push = "sync.Push" => Checksum;
}

struct Trainer {
    weights: Buffer<f32>,
    stores: Mesh<Actors>,
}

impl Actor for Trainer {
    const NAME: &'static str = "trainer";
    type Init = MeshRef;

    fn start(ctx: &ActorContext<Self>, stores: MeshRef) -> Result<Self> {
        let mut weights = ctx.transport()?.alloc(&[COUNT as usize])?;
        for (i, weight) in weights.as_mut_slice()?.iter_mut().enumerate() {
            *weight = (i % 251 + ctx.rank()) as f32;
        }
        let stores = Mesh::from_message(ctx, &stores)?;
        Ok(Self { weights, stores })
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on_deferred(Self::push).on(Self::compare);
    }
}

impl Trainer {
    fn push(&mut self, ctx: &ActorContext<Self>, push: Push, token: Token<Checksum>) -> Result<()> {
        let write = self.weights.write(&push.targets[ctx.rank()]);
        ctx.then(write.into_pending(), |this, ctx, written| {
            match written {
                Ok(_) => token.forward(this.stores.call_one(ctx, ctx.rank(), &Verify {}, TIMEOUT)),
                Err(error) => token.reply(Err(error)),
            }
            Ok(())
        })
    }

    fn compare(&mut self, _: &ActorContext<Self>, theirs: Checksum) -> Result<Checksum> {
        let weights = self.weights.as_slice()?.iter().enumerate();
        let ours: f64 = weights.map(|(i, &w)| i as f64 * f64::from(w)).sum();
        if ours != theirs.value {
            return Err(Error::new(Status::CORRUPT, "the store has other weights"));
        }
        Ok(theirs)
    }
}

async fn drive(ctx: &Context) -> Result<()> {
    let procs = ctx.hosts()?.spawn(ctx, "role=2,gpus=2")?;
    let options = MeshOptions::default();
    let stores = procs
        .slice("role=0")?
        .spawn_named(ctx, "store", &(), &options)?;
    let trainers = procs
        .slice("role=1")?
        .spawn::<Trainer>(ctx, &stores.to_message()?)?;

    let targets = stores.call(ctx, &Open { count: COUNT }, TIMEOUT).await?;
    let checksums = trainers.call(ctx, &Push { targets }, TIMEOUT).await?;
    for (rank, checksum) in checksums.iter().enumerate() {
        println!(
            "store {rank} holds its trainer's weights: {}",
            checksum.value
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    // SAFETY: store.c defines the type with COVEY_ACTOR.
    let builder = unsafe { Runtime::builder().c_actor(&store) };
    let runtime = builder.actor::<Trainer>().join()?;
    if runtime.is_proc() {
        return runtime.ended().await;
    }
    let result = drive(runtime.root()).await;
    runtime.shutdown().and(result)
}
