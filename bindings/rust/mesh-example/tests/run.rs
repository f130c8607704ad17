use std::process::Command;

#[test]
fn rust_and_c_actors_call_each_other_and_write_a_tensor() {
    let run = Command::new(env!("CARGO_BIN_EXE_mesh-example"))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&run.stderr), "");
    assert!(run.status.success());
    let line = |rank: u64| {
        let checksum: u64 = (0..1 << 20).map(|i| i * (i % 251 + rank)).sum();
        format!("store {rank} holds its trainer's weights: {checksum}\n")
    };
    assert_eq!(String::from_utf8_lossy(&run.stdout), line(0) + &line(1));
}
