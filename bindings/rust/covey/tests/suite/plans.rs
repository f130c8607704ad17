use crate::assert_fails;
use crate::buffers::{contents, pair};
use covey::{Buffer, Direction, Shared, Status, TransferOptions, Transport};

fn counting(transport: &Transport, len: u32) -> Buffer<u32, Shared> {
    let values = (0..len).collect();
    transport.register(values, &[len as usize]).unwrap().share()
}

#[test]
fn a_plan_moves_strided_ranges() {
    for backend in ["shm", "tcp"] {
        let (near, far) = pair(backend);
        let (local, remote) = (counting(&near, 100), far.alloc(&[10]).unwrap().share());
        let corner = local.range(1..3, &remote.handle(), 0).unwrap();
        let last = local.range(99.., &remote.handle(), 9).unwrap();
        let ranges = [corner.repeat(2, 10, 2).repeat(2, 50, 4), last];
        let (plan, plain) = (
            near.plan(Direction::Write, &ranges).unwrap(),
            TransferOptions::new(),
        );

        plan.prepare(plain).wait().unwrap();
        plan.run_some(&[1], plain).wait().unwrap();
        assert_eq!(contents(&remote), [0, 0, 0, 0, 0, 0, 0, 0, 0, 99]);
        plan.run(plain).wait().unwrap();
        assert_eq!(contents(&remote), [1, 2, 11, 12, 51, 52, 61, 62, 0, 99]);

        assert_fails(
            far.plan(Direction::Write, &ranges),
            Status::INVALID,
            "another transport",
        );
        drop(ranges);
        drop(local);
        assert_fails(plan.run(plain).wait(), Status::STALE, "");
    }
}

#[test]
fn a_paged_plan_moves_pages_by_number() {
    let (near, far) = pair("shm");
    let (local, remote) = (near.alloc(&[7]).unwrap().share(), counting(&far, 100));
    let pages = local.pages(1.., &remote.handle(), 5, 2).unwrap();
    let plan = near
        .paged_plan(Direction::Read, &[pages.strides(2, 10)])
        .unwrap();
    let run = |here: &[u32], there: &[u32]| plan.run(here, there, TransferOptions::new()).wait();
    run(&[2, 0], &[3, 9]).unwrap();
    assert_eq!(contents(&local), [0, 95, 96, 0, 0, 35, 36]);
    assert_fails(run(&[0, 1], &[0]), Status::INVALID, "2 local pages");
    assert_fails(run(&[3], &[0]), Status::OUT_OF_BOUNDS, "");
}
