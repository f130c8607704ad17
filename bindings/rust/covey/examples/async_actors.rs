//! Async handlers on tokio: trainers in two procs write their weights to this one.

use covey::{Actor, ActorContext, AsyncContext, Buffer, Context, Handle, Handlers};
use covey::{Result, Runtime, TransferOptions};
use std::time::Duration;

const COUNT: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(prost::Message)]
struct Step {
    #[prost(message, required, tag = "1")]
    target: Handle,
}

#[derive(prost::Message)]
struct Stepped {
    #[prost(uint32, tag = "1")]
    steps: u32,
}

covey::messages! {
    Step = "train.Step" => Stepped;
    Stepped = "train.Stepped";
}

struct Trainer {
    weights: Buffer<f32>,
    steps: u32,
}

impl Actor for Trainer {
    const NAME: &'static str = "trainer";
    type Init = ();

    fn start(ctx: &ActorContext<Self>, _: ()) -> Result<Self> {
        let weights = ctx.transport()?.alloc(&[COUNT])?;
        Ok(Self { weights, steps: 0 })
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on_async(Self::step);
    }
}

impl Trainer {
    async fn step(&mut self, ctx: &AsyncContext, step: Step) -> Result<Stepped> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        self.weights.as_mut_slice()?.fill(ctx.rank() as f32 + 0.5);
        let (offset, options) = (ctx.rank() * COUNT, TransferOptions::new());
        let write = self.weights.write_with(.., &step.target, offset, options);
        write.await?;
        self.steps += 1;
        Ok(Stepped { steps: self.steps })
    }
}

async fn drive(ctx: &Context) -> Result<()> {
    let procs = ctx.hosts()?.spawn(ctx, "gpus=2")?;
    let trainers = procs.spawn::<Trainer>(ctx, &())?;
    let gathered = ctx.transport()?.alloc::<f32>(&[2, COUNT])?.share();

    let target = gathered.handle();
    let mut results = trainers.call_unordered(ctx, &Step { target }, TIMEOUT)?;
    while let Some((rank, result)) = results.next().await {
        let (steps, mut last) = (result?.steps, [0.0]);
        gathered.copy_to((rank + 1) * COUNT - 1, &mut last)?;
        println!("rank {rank} wrote {} in step {steps}", last[0]);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let runtime = Runtime::builder().actor::<Trainer>().join()?;
    if runtime.is_proc() {
        return runtime.ended().await;
    }
    let result = drive(runtime.root()).await;
    runtime.shutdown_async().await.and(result)
}
