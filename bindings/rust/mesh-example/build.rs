//! Compiles the C actor, against the headers that covey-sys found.

use std::path::PathBuf;
use std::{env, process::Command};

fn main() {
    let variable = |name| env::var_os(name).expect("cargo sets it");
    let out = PathBuf::from(variable("OUT_DIR"));
    let generate = |compiler: &str| {
        Command::new(compiler)
            .args(["-Isrc", "src/sync.proto", "--c_out"])
            .arg(&out)
            .status()
    };
    // protobuf-c 1.5 retires protoc-c, but Debian installs its plugin without protoc itself.
    let generated = generate("protoc").or_else(|_| generate("protoc-c"));
    assert!(generated.expect("cannot run protoc or protoc-c").success());
    cc::Build::new()
        .includes(env::split_paths(&variable("DEP_COVEY_INCLUDE")))
        .include(&out)
        .file("src/store.c")
        .file(out.join("sync.pb-c.c"))
        .compile("store");
    println!("cargo:rerun-if-changed=src/store.c");
    println!("cargo:rerun-if-changed=src/sync.proto");
}
