//! Publishes and updates that `select!` drops.

use crate::{amid_drops, assert_fails, drop_unfinished, TIMEOUT};
use covey::{ActorRef, Block, Device, Publisher, Runtime, Status, Subscriber, SubscriberOptions};
use covey::{SyncOptions, Tensors};
use std::time::Duration;

const COUNT: usize = 1 << 18;

struct Model(Runtime, ActorRef);

impl Model {
    fn new() -> Self {
        let runtime = Runtime::builder().join().unwrap();
        let hub = runtime.root().spawn_weights_hub().unwrap();
        Self(runtime, hub)
    }

    fn set(&self) -> Tensors {
        let blocks = [Block::new::<u64>("w", &[COUNT]).unwrap()];
        Tensors::new(&self.0.root().transport().unwrap(), &blocks, Device::Host).unwrap()
    }

    fn publisher(&self) -> Publisher {
        Publisher::new(self.0.root(), self.1, self.set(), Default::default()).unwrap()
    }

    fn subscriber(&self, options: SubscriberOptions) -> Subscriber {
        Subscriber::new(self.0.root(), self.1, self.set(), options).unwrap()
    }

    fn ends(&self, spare: bool) -> (Publisher, Subscriber) {
        let options = SubscriberOptions {
            spare: spare.then(|| self.set()),
            ..Default::default()
        };
        (self.publisher(), self.subscriber(options))
    }
}

fn to(subscribers: usize) -> SyncOptions {
    SyncOptions::new().subscribers(subscribers).timeout(TIMEOUT)
}

fn plain() -> SyncOptions {
    SyncOptions::new().timeout(TIMEOUT)
}

fn train(publisher: &mut Publisher, version: u64) {
    publisher.copy_from(0, &vec![version; COUNT]).unwrap();
}

#[track_caller]
fn assert_serves(subscriber: &Subscriber, version: u64) {
    let (served, set) = subscriber.current().unwrap();
    let mut values = vec![0u64; COUNT];
    set.copy_to(0, &mut values).unwrap();
    assert!(served == version && values == vec![version; COUNT]);
}

#[tokio::test]
async fn every_version_arrives_whole() {
    for spare in [false, true] {
        let model = Model::new();
        let (mut publisher, mut subscriber) = model.ends(spare);
        for version in 1..=10 {
            train(&mut publisher, version);
            let (published, updated) = tokio::join!(
                amid_drops(|| publisher.publish(version, to(1))),
                amid_drops(|| subscriber.update(version, plain())),
            );
            assert_eq!((published, updated), (Ok(()), Ok(version)));
            assert_serves(&subscriber, version);
        }
    }
}

#[tokio::test]
async fn a_timeout_that_is_worked_out_at_each_turn_restarts_nothing() {
    let model = Model::new();
    let (mut publisher, mut subscriber) = model.ends(false);
    let deadline = std::time::Instant::now() + TIMEOUT;
    let left = || SyncOptions::new().timeout(deadline - std::time::Instant::now());
    train(&mut publisher, 1);
    let publish = publisher.publish(1, to(1));
    assert_eq!(amid_drops(|| subscriber.update(1, left())).await, Ok(1));
    publish.await.unwrap();
    assert_serves(&subscriber, 1);
}

#[tokio::test]
async fn a_version_that_reached_a_dropped_update_goes_to_the_next() {
    let model = Model::new();
    let (mut publisher, mut subscriber) = model.ends(false);
    drop_unfinished(subscriber.update(0, plain())).await;
    train(&mut publisher, 1);
    publisher.publish(1, to(1)).await.unwrap();
    train(&mut publisher, 2);
    let second = publisher.publish(2, to(1));
    assert_eq!(subscriber.update(0, plain()).await, Ok(1));
    assert_serves(&subscriber, 1);
    assert_eq!(subscriber.update(2, plain()).await, Ok(2));
    second.await.unwrap();
}

#[tokio::test]
async fn nothing_is_served_while_a_dropped_update_may_write() {
    for spare in [false, true] {
        let model = Model::new();
        let (mut publisher, mut subscriber) = model.ends(spare);
        train(&mut publisher, 1);
        let publish = publisher.publish(1, to(1));
        assert_eq!(subscriber.update(1, plain()).await, Ok(1));
        publish.await.unwrap();

        drop_unfinished(subscriber.update(2, plain())).await;
        assert!(subscriber.current().is_none());
        let mut update = subscriber.update(2, plain());
        update.cancel();
        assert_fails(update.await, Status::CANCELLED, "");
        assert_serves(&subscriber, 1);

        // Other arguments replace a dropped update, however long that would have waited.
        drop_unfinished(subscriber.update(2, plain())).await;
        assert_eq!(subscriber.update(0, plain()).await, Ok(1));
        drop_unfinished(subscriber.update(2, plain().timeout(Duration::MAX))).await;
        let hasty = subscriber.update(2, plain().timeout(Duration::ZERO));
        assert_fails(hasty.await, Status::DEADLINE, "");
        assert_serves(&subscriber, 1);
    }
}

#[tokio::test]
async fn a_group_stays_in_step_when_one_rank_drops_its_updates() {
    let model = Model::new();
    let mut publisher = model.publisher();
    let [mut first, mut second] = [0, 1].map(|rank| {
        model.subscriber(SubscriberOptions {
            group: Some("pair"),
            place: Some((rank, 2)),
            ..Default::default()
        })
    });
    for version in 1..=5 {
        train(&mut publisher, version);
        let results = tokio::join!(
            publisher.publish(version, to(2)),
            amid_drops(|| first.update(version, plain())),
            second.update(version, plain()),
        );
        assert_eq!(results, (Ok(()), Ok(version), Ok(version)));
        assert_serves(&first, version);
        assert_serves(&second, version);
    }
}

#[tokio::test]
async fn a_new_version_replaces_a_dropped_publish_without_being_polled() {
    let model = Model::new();
    let (mut publisher, mut subscriber) = model.ends(false);
    for version in (2..=20).step_by(2) {
        drop_unfinished(publisher.publish(version - 1, to(1))).await;
        train(&mut publisher, version);
        let publish = publisher.publish(version, to(1));
        assert_eq!(subscriber.update(version, plain()).await, Ok(version));
        publish.await.unwrap();
        assert_serves(&subscriber, version);
    }
}

#[tokio::test]
async fn a_dropped_publish_does_not_vouch_for_values_that_changed() {
    let model = Model::new();
    let (mut publisher, mut subscriber) = model.ends(false);
    train(&mut publisher, 1);
    drop_unfinished(publisher.publish(1, to(1))).await;
    assert_eq!(subscriber.update(1, plain()).await, Ok(1));
    train(&mut publisher, 2);
    assert_fails(
        publisher.publish(1, to(1)).await,
        Status::INVALID,
        "version",
    );
    assert_serves(&subscriber, 1);
}
