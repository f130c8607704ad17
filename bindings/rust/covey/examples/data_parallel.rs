//! A data-parallel trainer that survives a death. A small network learns what lies inside a circle.
//! `data_parallel 700` kills a rank in step 700, and ends with the same weights as without.
//! A second argument sets the number of steps.

use covey::{Actor, ActorContext, AsyncContext, Context, Error, Handlers, MeshOptions};
use covey::{Reduction, Result, Runtime, Status};
use std::time::Duration;

const WEIGHTS: usize = 4 * 32; // each hidden unit has two inputs, a bias and an output
const BATCH: usize = 64;
const SIGKILL: i32 = 9;

extern "C" {
    fn rand_r(seed: &mut u32) -> i32; // for the same points as in the C example
    fn raise(signal: i32) -> i32;
}

#[derive(prost::Message)]
struct Train {
    #[prost(uint64, tag = "1")]
    steps: u64,
    /// Rank 1 kills itself in this step, unless it is 0.
    #[prost(uint64, tag = "2")]
    crash_at: u64,
}

#[derive(prost::Message)]
struct Trained {
    #[prost(float, tag = "1")]
    accuracy: f32,
    #[prost(fixed32, tag = "2")]
    hash: u32,
}

covey::messages! {
    Train = "Train" => Trained;
    Trained = "Trained";
}

fn uniform(seed: &mut u32) -> f32 {
    2.0 * unsafe { rand_r(seed) } as f32 / i32::MAX as f32 - 1.0
}

/// Adds the gradient of the loss at a random point. Returns whether the answer was right.
fn learn(weights: &[f32], seed: &mut u32, gradient: &mut [f32]) -> bool {
    let (x, y) = (uniform(seed), uniform(seed));
    let inside = x * x + y * y < 0.6;
    let (mut hidden, mut logit) = ([0.0; WEIGHTS / 4], 0.0f32);
    for (i, unit) in weights.chunks(4).enumerate() {
        hidden[i] = (unit[0] * x + unit[1] * y + unit[2]).tanh();
        logit += unit[3] * hidden[i];
    }
    let error = (1.0 / (1.0 + (-logit).exp()) - f32::from(u8::from(inside))) / BATCH as f32;
    for (i, slopes) in gradient.chunks_mut(4).enumerate() {
        let back = error * weights[4 * i + 3] * (1.0 - hidden[i] * hidden[i]);
        slopes[0] += back * x;
        slopes[1] += back * y;
        slopes[2] += back;
        slopes[3] += error * hidden[i];
    }
    (logit > 0.0) == inside
}

struct Trainer {
    step: u64,
    weights: Vec<f32>,
}

impl Actor for Trainer {
    const NAME: &'static str = "trainer";
    type Init = ();

    fn start(_: &ActorContext<Self>, _: ()) -> Result<Self> {
        let mut seed = 1;
        let weights = (0..WEIGHTS).map(|_| uniform(&mut seed)).collect();
        Ok(Self { step: 0, weights })
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on_async(Self::train);
    }
}

impl Trainer {
    /// After a failure the controller calls this again, on the survivors and on the replacement.
    async fn train(&mut self, ctx: &AsyncContext, train: Train) -> Result<Trained> {
        let group = ctx.join_group(&Default::default()).await?;
        (self.step, self.weights) = group.catch_up(self.step, &self.weights).await?;

        let mut seed = 1;
        while self.step < train.steps {
            let mut gradient = vec![0.0; WEIGHTS];
            seed = (self.step as usize * group.size() + group.rank()) as u32;
            for _ in 0..BATCH {
                learn(&self.weights, &mut seed, &mut gradient);
            }
            if self.step + 1 == train.crash_at && ctx.rank() == 1 && ctx.restart_count() == 0 {
                unsafe { raise(SIGKILL) };
            }
            let mean = group.all_reduce(gradient, Reduction::Mean).await?;
            for (weight, slope) in self.weights.iter_mut().zip(mean) {
                *weight -= 0.5 * slope;
            }
            self.step += 1;
        }

        let right = (0..1000).filter(|_| learn(&self.weights, &mut seed, &mut [0.0; WEIGHTS]));
        let accuracy = right.count() as f32 / 1000.0;
        let bytes = self.weights.iter().flat_map(|weight| weight.to_ne_bytes());
        let hash = bytes.fold(0u32, |h, byte| h.wrapping_mul(31).wrapping_add(byte.into()));
        Ok(Trained { accuracy, hash })
    }
}

fn argument(place: usize, default: u64) -> Result<u64> {
    let text = std::env::args().nth(place);
    let number = text.map_or(Ok(default), |text| text.parse());
    number.map_err(|_| Error::new(Status::INVALID, "usage: data_parallel [CRASH_AT [STEPS]]"))
}

async fn drive(ctx: &Context) -> Result<()> {
    let (crash_at, steps) = (argument(1, 0)?, argument(2, 1500)?);
    let train = Train { steps, crash_at };
    let options = MeshOptions {
        restarts: 3,
        ..Default::default()
    };
    let procs = ctx.hosts()?.spawn(ctx, "procs=2")?;
    let trainers = procs.spawn_with::<Trainer>(ctx, &(), &options)?;
    let lost = [Status::PEER_LOST, Status::NOT_DELIVERED];
    let mut tries = 0;
    let Trained { accuracy, hash } = loop {
        tries += 1;
        match trainers.call_fail_fast(ctx, &train, Duration::MAX).await {
            Err(error) if lost.contains(&error.status()) && tries < 20 => {}
            replies => break replies?.remove(0),
        }
    };
    println!("accuracy {accuracy:.3}, weights {hash:08x}");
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
