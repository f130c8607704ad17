use crate::{assert_fails, block_on, TIMEOUT};
use covey::{
    Access, Buffer, Runtime, Shared, Status, TransferOptions, Transport, TransportOptions,
};
use std::future::Future;
use std::sync::mpsc::{channel, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::time::Duration;

pub const COUNT: usize = 1 << 20;

pub fn pair(backend: &str) -> (Transport, Transport) {
    let options = TransportOptions {
        backend: Some(backend),
        ..Default::default()
    };
    let [near, far] = [(); 2].map(|()| Transport::new(&options).unwrap());
    let peer = block_on(near.connect(&far.bind().unwrap(), TIMEOUT)).unwrap();
    assert!(peer == far.id() && near.is_connected(peer));
    (near, far)
}

pub fn counting() -> Vec<u32> {
    (0..COUNT as u32).collect()
}

pub fn contents(buffer: &Buffer<u32, Shared>) -> Vec<u32> {
    let mut values = vec![0; buffer.len()];
    buffer.copy_to(0, &mut values).unwrap();
    values
}

/// A handle whose owner accepts connections and says nothing, so that transfers stay open.
pub fn stalled(transport: &Transport) -> (covey::Handle, std::net::TcpListener) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let model = transport.alloc::<u32>(&[COUNT]).unwrap().share();
    let mut raw = model.handle().to_raw().unwrap();
    raw.owner ^= 1;
    raw.port = listener.local_addr().unwrap().port().into();
    (covey::Handle::from_raw(&raw).unwrap(), listener)
}

#[test]
fn writes_reads_and_notifies() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let mut local = near.register(counting(), &[1024, 1024]).unwrap();
        let mut remote = far.alloc::<u32>(&[1024, 1024]).unwrap().share();
        let handle = remote.handle();
        assert_eq!(
            (handle.shape(), handle.owner()),
            (&[1024, 1024][..], far.id())
        );
        assert_eq!(block_on(local.write(&handle)).unwrap(), backend);
        assert!(contents(&remote) == counting());

        let notify = TransferOptions::new().notify(9, b"step 3");
        block_on(local.write_with(7..=8, &handle, 1, notify)).unwrap();
        let heard = block_on(far.wait_for_write(9, 1, &[near.id()], TIMEOUT)).unwrap();
        assert_eq!(
            (heard.len(), heard[0].sender, &heard[0].payload[..]),
            (1, near.id(), &b"step 3"[..])
        );

        remote.copy_from(3, &[99]).unwrap();
        block_on(local.read_with(1..5, &handle, 0, TransferOptions::new())).unwrap();
        assert_eq!(local.as_slice().unwrap()[..6], [0, 0, 7, 8, 99, 5]);

        remote.close(TIMEOUT).wait().unwrap();
        assert_fails(local.write(&handle).wait(), Status::STALE, "");
    }
}

#[test]
fn a_lent_buffer_comes_back_out_of_reach() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let source = near.register(counting(), &[COUNT]).unwrap();
        let lent = far
            .alloc::<u32>(&[COUNT])
            .unwrap()
            .lend(near.id(), Access::Write)
            .unwrap();
        let handle = lent.handle();
        source.write(&handle).wait().unwrap();
        let tensor = block_on(lent.revoke(TIMEOUT)).unwrap();
        assert_fails(
            source
                .write_with(1.., &handle, 0, TransferOptions::new())
                .wait(),
            Status::STALE,
            "",
        );
        assert!(tensor.as_slice().unwrap() == counting());
    }
}

#[test]
fn a_forgotten_transfer_keeps_its_buffer_locked() {
    let (near, _far) = pair("tcp");
    let (handle, listener) = stalled(&near);
    let [mut filled, mut sent] = [(); 2].map(|()| near.alloc::<u32>(&[COUNT]).unwrap());
    std::mem::forget(filled.read(&handle));
    std::mem::forget(sent.write(&handle));

    let busy = "still using the buffer";
    assert_fails(filled.as_slice(), Status::INVALID, busy);
    assert_fails(filled.write(&handle).wait(), Status::INVALID, busy);
    assert_fails(sent.as_mut_slice(), Status::INVALID, busy);
    assert_fails(sent.read(&handle).wait(), Status::INVALID, busy);
    assert_eq!(sent.as_slice().unwrap().len(), COUNT);
    let refusal = sent.lend(near.id(), Access::Write).err().unwrap();
    assert!(refusal.message().contains(busy));
    assert_eq!(refusal.into_buffer().as_slice().unwrap().len(), COUNT);

    drop(listener);
    block_on(filled.idle());
    assert_eq!(filled.as_mut_slice().unwrap().len(), COUNT);
}

#[test]
fn a_dropped_transfer_aborts_and_then_touches_nothing() {
    let (near, far) = pair("tcp");
    let (handle, _listener) = stalled(&near);
    let source = far.register(counting(), &[COUNT]).unwrap().share();
    let mut local = near.alloc::<u32>(&[COUNT]).unwrap();
    for handle in [handle, source.handle(), source.handle(), source.handle()] {
        drop(local.read_with(
            ..,
            &handle,
            0,
            TransferOptions::new().timeout(Duration::MAX),
        ));
        block_on(local.idle());
        local.as_mut_slice().unwrap().fill(7);
        near.alloc::<u32>(&[COUNT])
            .unwrap()
            .read(&source.handle())
            .wait()
            .unwrap();
        assert!(local.as_slice().unwrap().iter().all(|&value| value == 7));
    }
}

#[test]
fn memory_is_released_only_after_its_transfers() {
    struct Owner(Vec<u32>, Sender<()>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.fill(u32::MAX);
            self.1.send(()).unwrap();
        }
    }
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let target = far.alloc::<u32>(&[COUNT]).unwrap().share();
        let (released, heard) = channel();
        let mut owner = Owner(counting(), released);
        let source = unsafe { near.register_raw(owner.0.as_mut_ptr(), &[COUNT], owner) }.unwrap();
        source.write(&target.handle()).wait().unwrap();
        (0..8).for_each(|_| std::mem::forget(source.write(&target.handle())));
        drop(source);
        heard.recv_timeout(TIMEOUT).unwrap();
        assert!(contents(&target) == counting());
    }
}

#[test]
fn a_buffer_outlives_its_runtime_and_transport() {
    let runtime = Runtime::builder().join().unwrap();
    let transport = runtime.root().transport().unwrap();
    let mut buffer = transport.alloc::<u32>(&[COUNT]).unwrap();
    let values = buffer.as_mut_slice().unwrap();
    drop((runtime, transport));
    values.copy_from_slice(&counting());
    assert!(buffer.as_slice().unwrap() == counting());
}

#[test]
fn a_waker_may_panic_and_drop_the_transport_that_woke_it() {
    struct Task(Mutex<Option<(Transport, Sender<()>)>>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            let (transport, woken) = self.0.lock().unwrap().take().unwrap();
            drop(transport);
            woken.send(()).unwrap();
            panic!("in a waker");
        }
    }
    let (near, far) = pair("tcp");
    let mut wait = Box::pin(far.wait_for_write(1, 1, &[near.id()], TIMEOUT));
    block_on(far.connect(&near.bind().unwrap(), TIMEOUT)).unwrap();
    let (woken, heard) = channel();
    let waker = Arc::new(Task(Mutex::new(Some((far, woken))))).into();
    assert!(wait
        .as_mut()
        .poll(&mut Context::from_waker(&waker))
        .is_pending());
    drop(near);
    heard.recv_timeout(TIMEOUT).unwrap();
    assert_fails(block_on(wait), Status::PEER_LOST, "");
}

#[test]
fn bad_input_is_refused() {
    let (near, far) = pair("shm");
    let mut target = far.alloc::<u32>(&[4]).unwrap().share();
    let (source, handle) = (near.alloc::<u32>(&[4]).unwrap(), target.handle());
    let plain = TransferOptions::new();
    let outside = Status::OUT_OF_BOUNDS;
    assert_fails(
        source.write_with(..5, &handle, 0, plain).wait(),
        outside,
        "0..5",
    );
    assert_fails(
        source.write_with(..=usize::MAX, &handle, 0, plain).wait(),
        outside,
        "",
    );
    assert_fails(source.write_with(.., &handle, 1, plain).wait(), outside, "");
    assert_fails(
        source.write_with(.., &handle, 1 << 62, plain).wait(),
        outside,
        "",
    );
    assert_fails(
        source
            .write_with(.., &handle, 0, plain.notify(1, &[0; 65]))
            .wait(),
        Status::LIMIT,
        "64",
    );
    assert_fails(target.copy_to(usize::MAX, &mut [0]), outside, "");
    assert_fails(target.copy_from(4, &[0]), outside, "4..5");
    assert_fails(
        near.register(vec![0u8; 3], &[4]),
        Status::INVALID,
        "3 elements",
    );
    assert!(source.write(&covey::Handle::default()).wait().is_err());
    assert!(near.alloc::<u32>(&[usize::MAX, 2]).is_err());
    assert!(near.alloc::<u32>(&[1; 9]).is_err());

    let empty = near.alloc::<u32>(&[0, 3]).unwrap();
    assert!(empty.as_slice().unwrap().is_empty());
    empty.write(&handle).wait().unwrap();
}
