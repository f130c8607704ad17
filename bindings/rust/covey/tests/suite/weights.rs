use crate::{assert_fails, block_on};
use covey::{Block, Device, Publisher, PublisherOptions, Runtime, Status, Subscriber};
use covey::{SubscriberOptions, SyncOptions, Tensors, Transport, WeightsHub};
use std::time::Duration;

/// One of `ranks` parts of a 2 x 4 tensor.
fn part(transport: &Transport, dimension: u32, rank: usize, ranks: usize) -> Tensors {
    let whole = Block::new::<i32>("w", &[2, 4]).unwrap();
    let block = whole.shard(dimension, rank, ranks).unwrap();
    Tensors::new(transport, &[block], Device::Host).unwrap()
}

fn four(tensors: &Tensors) -> [i32; 4] {
    let mut values = [0; 4];
    tensors.copy_to(0, &mut values).unwrap();
    values
}

#[test]
fn a_checkpoint_comes_back_whole_or_in_shards() {
    let transport = Transport::new(&Default::default()).unwrap();
    let path = format!(
        "{}/{}.safetensors",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let mut model = part(&transport, 0, 0, 1);
    model.copy_from(0, &[0, 1, 2, 3, 4, 5, 6, 7]).unwrap();
    model.save(&path).unwrap();

    let loaded = Tensors::load(&transport, &path, Device::Host).unwrap();
    assert_eq!((loaded.count(), loaded.find("w").unwrap()), (1, 0));
    assert_eq!(loaded.shape(0).unwrap(), [2, 4]);
    assert_eq!(loaded.hash().unwrap(), model.hash().unwrap());
    let mut columns = part(&transport, 1, 1, 2);
    columns.fill(&path).unwrap();
    assert_eq!(four(&columns), [2, 3, 6, 7]);
    std::fs::remove_file(&path).unwrap();

    columns.copy_to(0, &mut [0u8; 16]).unwrap();
    assert_fails(
        columns.copy_to(0, &mut [0f32; 4]),
        Status::INVALID,
        "\"w\" is I32, not f32",
    );
    assert_fails(
        columns.copy_from(1, &[0]),
        Status::OUT_OF_BOUNDS,
        "no block 1",
    );
    assert!(columns.copy_to(0, &mut [0; 3]).is_err());
}

#[test]
fn saved_rows_load_as_columns() {
    let transport = Transport::new(&Default::default()).unwrap();
    let (parent, process) = (env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let directory = format!("{parent}/{process}.shards");
    let mut columns = part(&transport, 1, 1, 2);
    for (rank, row) in [[0, 1, 2, 3], [4, 5, 6, 7]].iter().enumerate() {
        assert!(columns.fill(&directory).is_err());
        let mut rows = part(&transport, 0, rank, 2);
        rows.copy_from(0, row).unwrap();
        rows.save_shard(&directory, rank, 2, 1).unwrap();
    }
    columns.fill(&directory).unwrap();
    assert_eq!(four(&columns), [2, 3, 6, 7]);
    std::fs::remove_dir_all(&directory).unwrap();
}

#[test]
fn rows_reach_a_subscriber_as_columns() {
    let runtime = Runtime::builder().join().unwrap();
    let (ctx, plain) = (runtime.root(), SyncOptions::new());
    let (transport, hub) = (ctx.transport().unwrap(), ctx.spawn_weights_hub().unwrap());
    let mut publishers = [0, 1].map(|rank| {
        let place = Some((rank, 2));
        Publisher::new(
            ctx,
            hub,
            part(&transport, 0, rank, 2),
            PublisherOptions { place },
        )
        .unwrap()
    });
    let options = SubscriberOptions {
        spare: Some(part(&transport, 1, 1, 2)),
        ..Default::default()
    };
    let mut subscriber = Subscriber::new(ctx, hub, part(&transport, 1, 1, 2), options).unwrap();
    let hasty = subscriber.update(0, plain.timeout(Duration::ZERO));
    assert_fails(hasty.wait(), Status::DEADLINE, "");
    assert!(subscriber.current().is_none());

    for version in 1..=2 {
        let mut publishing = Vec::new();
        for (publisher, first) in publishers.iter_mut().zip([0, 4]) {
            let row = [0, 1, 2, 3].map(|column| version * (first + column));
            publisher.copy_from(0, &row).unwrap();
            publishing.push(publisher.publish(version as u64, plain.subscribers(1)));
        }
        publishing
            .into_iter()
            .for_each(|publish| publish.wait().unwrap());
        assert_eq!(block_on(subscriber.update(0, plain)), Ok(version as u64));
        let (served, set) = subscriber.current().unwrap();
        assert_eq!(served, version as u64);
        assert_eq!(four(set), [2, 3, 6, 7].map(|value| version * value));
    }

    drop((runtime, transport));
    assert!(publishers[0].publish(3, plain).wait().is_err());
    assert!(subscriber.current().is_none());
    assert_eq!(four(publishers[1].tensors()), [8, 10, 12, 14]);
}

#[test]
fn a_rank_has_one_publisher_until_that_is_dropped() {
    let runtime = Runtime::builder().join().unwrap();
    let (ctx, ready) = (runtime.root(), SyncOptions::new().no_stream());
    let (transport, hub) = (ctx.transport().unwrap(), ctx.spawn_weights_hub().unwrap());
    let publisher = || Publisher::new(ctx, hub, part(&transport, 0, 0, 1), Default::default());
    let options = SubscriberOptions::default();
    let mut subscriber = Subscriber::new(ctx, hub, part(&transport, 0, 1, 2), options).unwrap();
    for version in 1..=20 {
        let mut only = publisher().unwrap();
        assert_fails(publisher().map(drop), Status::INVALID, "publisher");
        only.copy_from(0, &[version as i32; 8]).unwrap();
        let publish = only.publish(version, ready.subscribers(1));
        assert_eq!(subscriber.update(version, ready).wait(), Ok(version));
        publish.wait().unwrap();
        assert_eq!(four(subscriber.current().unwrap().1), [version as i32; 4]);
    }
}

#[test]
fn a_named_model_is_listed_widened_verified_and_rolled_back() {
    let runtime = Runtime::builder().join().unwrap();
    let (ctx, plain) = (runtime.root(), SyncOptions::new());
    let transport = ctx.transport().unwrap();
    let successor = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = successor.local_addr().unwrap().to_string();
    let hub = WeightsHub::from(ctx.spawn_weights_hub().unwrap());
    let hub = hub.model("policy").delta(true).reconnect(&address, "hub");
    let blocks = ["w", "value_head"].map(|name| Block::new::<f32>(name, &[4]).unwrap());
    let trained = Tensors::new(&transport, &blocks, Device::Host).unwrap();
    let wide = [Block::new::<f64>("w", &[4]).unwrap()];
    let served = Tensors::new(&transport, &wide, Device::Host).unwrap();
    let mut publisher = Publisher::new(ctx, hub, trained, Default::default()).unwrap();

    let catalog = ctx.weights_catalog(hub, Duration::from_secs(60));
    let catalog = catalog.wait().unwrap();
    let listed: Vec<_> = catalog.iter().map(|t| (&*t.name, &*t.shape)).collect();
    assert_eq!(listed, [("w", &[4][..]), ("value_head", &[4][..])]);

    let mut subscriber = Subscriber::new(ctx, hub, served, Default::default()).unwrap();
    for (version, value) in [(9, 0.5), (3, 0.25)] {
        publisher.copy_from(0, &[value as f32; 4]).unwrap();
        let publish = publisher.roll_back(version, plain.subscribers(1));
        while subscriber.update(0, plain).wait().unwrap() != version {}
        publish.wait().unwrap();
        subscriber.verify(plain).wait().unwrap();
        let mut values = [0f64; 4];
        let (_, set) = subscriber.current().unwrap();
        set.copy_to(0, &mut values).unwrap();
        assert_eq!(values, [value; 4]);
    }
    assert_eq!(publisher.untaken(), [1]);
}
