//! Safe code tries to reach borrowed memory through handles that it has made up.
#![forbid(unsafe_code)]

use crate::buffers::{contents, pair};
use crate::TIMEOUT;
use covey::prost::Message;
use covey::{Access, Block, Buffer, Device, Direction, Handle, Publisher, Runtime};
use covey::{Subscriber, SyncOptions, Tensors, TransferOptions, Transport};

const SECRET: u32 = 0x5ec2e7;
const INTRUDER: u32 = 7;

/// Handles like `model` for every buffer and grant that its transport had made before it.
fn forgeries(model: &Handle) -> Vec<Handle> {
    let mut raw = model.to_raw().unwrap();
    raw.access = Access::ReadWrite as _;
    let mut made = Vec::new();
    let numbers = 0..=raw.id.max(raw.generation) + 1;
    let generations = |id| numbers.clone().map(move |generation| (id, generation));
    for (id, generation) in numbers.clone().flat_map(generations) {
        (raw.id, raw.generation) = (id, generation);
        if let Ok(handle) = Handle::from_raw(&raw) {
            made.push(Handle::decode(&handle.encode_to_vec()[..]).unwrap());
        }
    }
    made
}

/// Reads and writes 4 elements by every route, and returns how many of the writes succeeded.
fn attack(from: &Transport, handles: &[Handle]) -> usize {
    let plain = TransferOptions::new();
    let source = from.register(vec![INTRUDER; 4], &[4]).unwrap().share();
    let mut loot = from.alloc::<u32>(&[4]).unwrap().share();
    let by_plan = |local: &Buffer<u32, covey::Shared>, direction, handle: &Handle| {
        let ranges = [local.range(.., handle, 0)?];
        let by_range = (from.plan(direction, &ranges)).and_then(|plan| plan.run(plain).wait());
        let pages = from.paged_plan(direction, &[local.pages(.., handle, 0, 4)?]);
        by_range.or(pages.and_then(|plan| plan.run(&[0], &[0], plain).wait()))
    };
    let mut written = 0;
    for handle in handles {
        let _ = loot.read(handle).wait();
        assert!(!contents(&loot).contains(&SECRET), "read by {handle:?}");
        let _ = by_plan(&loot, Direction::Read, handle);
        assert!(!contents(&loot).contains(&SECRET), "run by {handle:?}");
        written += usize::from(source.write(handle).wait().is_ok());
        written += usize::from(by_plan(&source, Direction::Write, handle).is_ok());
    }
    written
}

/// One that Covey allocated, and one that it registered.
fn secrets(transport: &Transport) -> [Buffer<u32>; 2] {
    let mut allocated = transport.alloc(&[4]).unwrap();
    allocated.as_mut_slice().unwrap().fill(SECRET);
    let registered = transport.register(vec![SECRET; 4], &[4]).unwrap();
    [allocated, registered]
}

/// The handles are made from that of a shared buffer, which shows that they do reach their target.
fn assert_out_of_reach(owner: &Transport, attackers: &[&Transport], buffers: &mut [Buffer<u32>]) {
    let mut open = owner.alloc::<u32>(&[4]).unwrap().share();
    let handles = forgeries(&open.handle());
    assert!(handles.contains(&open.handle()));
    let slices: Vec<_> = (buffers.iter_mut())
        .map(|buffer| buffer.as_mut_slice().unwrap())
        .collect();
    for from in attackers {
        open.copy_from(0, &[0; 4]).unwrap();
        assert!(attack(from, &handles) >= 2);
        assert_eq!(contents(&open), [INTRUDER; 4]);
    }
    drop(slices);
    for buffer in buffers {
        assert_eq!(buffer.as_slice().unwrap(), [SECRET; 4]);
    }
}

#[test]
fn no_handle_reaches_a_private_buffer() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        assert_out_of_reach(&far, &[&near, &far], &mut secrets(&far));
    }
}

#[test]
fn no_handle_reaches_a_buffer_that_has_been_lent_or_has_moved_bytes() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let theirs = near.register(vec![SECRET; 4], &[4]).unwrap().share();
        let mut returned = secrets(&far).map(|mut buffer| {
            // Each use leaves the peer with whatever keys and mappings it needed.
            buffer.read(&theirs.handle()).wait().unwrap();
            buffer.write(&theirs.handle()).wait().unwrap();
            let lent = buffer.lend(near.id(), Access::ReadWrite).unwrap();
            theirs.write(&lent.handle()).wait().unwrap();
            let buffer = lent.revoke(TIMEOUT).wait().unwrap();
            let lent = buffer.lend(far.id(), Access::ReadWrite).unwrap();
            secrets(&far)[1].write(&lent.handle()).wait().unwrap();
            lent.revoke(TIMEOUT).wait().unwrap()
        });
        assert_out_of_reach(&far, &[&near, &far], &mut returned);
    }
}

#[test]
fn a_grant_allows_only_its_peer_and_its_access() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let source = near.register(vec![INTRUDER; 4], &[4]).unwrap();
        for (peer, access) in [(near.id(), Access::Read), (far.id(), Access::Write)] {
            for buffer in secrets(&far) {
                let lent = buffer.lend(peer, access).unwrap();
                for handle in forgeries(&lent.handle()) {
                    assert!(source.write(&handle).wait().is_err(), "{handle:?}");
                }
                let buffer = lent.revoke(TIMEOUT).wait().unwrap();
                assert_eq!(buffer.as_slice().unwrap(), [SECRET; 4]);
            }
        }
    }
}

#[test]
fn a_handle_that_claims_more_bytes_reaches_no_further() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let open = far.register(vec![0u32; 4], &[4]).unwrap().share();
        let mut raw = open.handle().to_raw().unwrap();
        raw.bytes = 1 << 40;
        let (handle, plain) = (Handle::from_raw(&raw).unwrap(), TransferOptions::new());
        for from in [&near, &far] {
            let mut local = from.register(vec![INTRUDER; 4], &[4]).unwrap().share();
            for offset in [1, 4, 1 << 20] {
                assert!(local.write_with(.., &handle, offset, plain).wait().is_err());
                assert!(local.read_with(.., &handle, offset, plain).wait().is_err());
                let strided = [local.range(..1, &handle, 3).unwrap().repeat(2, 1, offset)];
                let plan = from.plan(Direction::Write, &strided);
                assert!(plan.and_then(|plan| plan.run(plain).wait()).is_err());
                let pages = [local.pages(.., &handle, 0, 4).unwrap()];
                let plan = from.paged_plan(Direction::Write, &pages).unwrap();
                assert!(plan.run(&[0], &[offset as u32], plain).wait().is_err());
            }
        }
        assert_eq!(contents(&open), [0; 4]);
        raw.layout.dims = u32::MAX;
        assert!(Handle::from_raw(&raw).map_or(true, |handle| handle.shape().len() <= 8));
    }
}

#[test]
fn a_weight_sync_opens_no_private_buffer() {
    let runtime = Runtime::builder().join().unwrap();
    let ctx = runtime.root();
    let (transport, hub) = (ctx.transport().unwrap(), ctx.spawn_weights_hub().unwrap());
    let mut buffers = secrets(&transport);
    let blocks = [Block::new::<u32>("w", &[4]).unwrap()];
    let set = || Tensors::new(&transport, &blocks, Device::Host).unwrap();
    let mut publisher = Publisher::new(ctx, hub, set(), Default::default()).unwrap();
    let mut subscriber = Subscriber::new(ctx, hub, set(), Default::default()).unwrap();
    let publish = publisher.publish(1, SyncOptions::new().subscribers(1).keep());
    assert_eq!(subscriber.update(1, SyncOptions::new()).wait(), Ok(1));
    publish.wait().unwrap();

    let served = subscriber.current().unwrap().1;
    let shape = served.shape(0).unwrap();
    assert_out_of_reach(&transport, &[&transport], &mut buffers);
    assert_eq!(shape, [4]);
}
