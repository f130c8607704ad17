//! Allocates GPU memory with the CUDA runtime and with the driver, and writes each into another
//! process's GPU memory, where every byte is checked.

use covey::Status;
use covey::{Actor, ActorContext, Buffer, Error, Handle, Handlers, Result, Runtime, Shared};
use covey_cuda_sys as cuda;
use std::time::Duration;

const COUNT: usize = 16 << 20;
const BYTES: usize = COUNT * 4;
const TIMEOUT: Duration = Duration::from_secs(60);

fn pattern(seed: u64) -> Vec<u32> {
    (0..COUNT as u64)
        .map(|i| ((i + 1) * (2 * seed + 2654435761)) as u32)
        .collect()
}

fn check(call: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::new(
            Status::IO,
            format!("{call} gave CUDA error {code}"),
        )),
    }
}

/// GPU memory, by its address.
enum Memory {
    Runtime(usize),
    Driver(usize),
}

impl Memory {
    fn from_runtime() -> Result<Self> {
        let mut data = std::ptr::null_mut();
        check("cudaMalloc", unsafe { cuda::cudaMalloc(&mut data, BYTES) })?;
        Ok(Self::Runtime(data as usize))
    }

    fn from_driver() -> Result<Self> {
        let mut data = 0;
        check("cudaSetDevice", unsafe { cuda::cudaSetDevice(0) })?;
        check("cuMemAlloc", unsafe {
            cuda::cuMemAlloc_v2(&mut data, BYTES)
        })?;
        Ok(Self::Driver(data as usize))
    }

    fn data(&self) -> *mut u32 {
        let (Self::Runtime(address) | Self::Driver(address)) = *self;
        address as _
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // Covey drops it on a thread that has no current context.
        unsafe {
            cuda::cudaSetDevice(0);
            match *self {
                Self::Runtime(address) => cuda::cudaFree(address as _),
                Self::Driver(address) => cuda::cuMemFree_v2(address as _),
            };
        }
    }
}

#[derive(prost::Message)]
struct Describe {}

#[derive(prost::Message)]
struct Expect {
    #[prost(uint64, tag = "1")]
    seed: u64,
}

covey::messages! {
    Describe = "gpu.Describe" => Handle;
    Expect = "gpu.Expect";
}

struct Receiver(Buffer<u32, Shared>);

impl Actor for Receiver {
    const NAME: &'static str = "receiver";
    const DEDICATED: bool = true;
    type Init = ();

    fn start(ctx: &ActorContext<Self>, _: ()) -> Result<Self> {
        let memory = Memory::from_runtime()?;
        // SAFETY: the allocation has this size, and lives as long as `memory`.
        unsafe {
            ctx.transport()?
                .register_raw(memory.data(), &[COUNT], memory)
        }
        .map(Self)
    }

    fn handlers(handlers: &mut Handlers<Self>) {
        handlers.on(|this, _, _: Describe| Ok(this.0.handle()));
        handlers.on(|this, _, expect: Expect| {
            let mut values = vec![0; COUNT];
            this.0.copy_to(0, &mut values)?;
            let wrong = || Error::new(Status::CORRUPT, "other bytes arrived");
            (values == pattern(expect.seed))
                .then_some(())
                .ok_or_else(wrong)
        });
    }
}

fn main() -> Result<()> {
    let runtime = Runtime::builder().actor::<Receiver>().join()?;
    if runtime.is_proc() {
        return runtime.ended().wait();
    }
    let ctx = runtime.root();
    let receiver = ctx
        .hosts()?
        .spawn(ctx, "procs=1")?
        .spawn::<Receiver>(ctx, &())?;
    let target = receiver.call_one(ctx, 0, &Describe {}, TIMEOUT).wait()?;

    let memories = [
        ("cudaMalloc", Memory::from_runtime()?),
        ("cuMemAlloc", Memory::from_driver()?),
    ];
    for (seed, (name, memory)) in (0..).zip(memories) {
        let (values, stream) = (pattern(seed), std::ptr::null_mut());
        check("cuMemcpyHtoDAsync", unsafe {
            cuda::cuMemcpyHtoDAsync_v2(memory.data() as _, values.as_ptr().cast(), BYTES, stream)
        })?;
        // SAFETY: as for the receiver; and a write follows the copy in the default stream.
        let source = unsafe {
            ctx.transport()?
                .register_raw(memory.data(), &[COUNT], memory)
        }?;
        let backend = source.write(&target).wait()?;
        receiver.call(ctx, &Expect { seed }, TIMEOUT).wait()?;
        println!("{BYTES} bytes from {name} arrived whole, over {backend}");
        source.close(TIMEOUT).wait()?;
    }
    runtime.shutdown()
}
