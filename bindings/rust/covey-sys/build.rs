//! Finds libcovey with pkg-config, or else builds the checkout around this crate; then binds it.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{exit, Command};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const NEEDS: &str = "Install Covey and put covey.pc on PKG_CONFIG_PATH, or install what its build \
    needs: `scripts/install-packages build` in a checkout does that on Debian and Ubuntu.";

fn pkg_config() -> pkg_config::Config {
    let mut config = pkg_config::Config::new();
    config.range_version(env!("CARGO_PKG_VERSION").."0.3");
    config
}

fn run(command: &mut Command) -> Result<()> {
    let output = command
        .output()
        .map_err(|error| format!("cannot run {:?}: {error}\n{NEEDS}", command.get_program()))?;
    if output.status.success() {
        return Ok(());
    }
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    Err(format!("{command:?} failed:\n{out}{err}\n{NEEDS}").into())
}

/// Links statically, so that the program does not depend on cargo's target directory.
fn build_checkout(out: &Path) -> Result<pkg_config::Library> {
    let source = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("../../..");
    if !source.join("include/covey/covey.h").exists() {
        return Err(format!("libcovey is not installed, and this is no checkout.\n{NEEDS}").into());
    }
    for part in [
        "meson.build",
        "include",
        "proto",
        "runtime",
        "rdma",
        "actors",
    ] {
        println!("cargo:rerun-if-changed={}", source.join(part).display());
    }
    let build = out.join("build");
    if !build.join("build.ninja").exists() {
        let level = env::var("OPT_LEVEL")?.replace('z', "s");
        run(Command::new("meson")
            .args(["setup", "-Dtests=disabled"])
            .arg(format!("-Doptimization={level}"))
            .arg(format!("-Ddebug={}", env::var("DEBUG")? != "false"))
            .args([&build, &source]))?;
    }
    run(Command::new("ninja")
        .args(["-j", &env::var("NUM_JOBS")?, "packaging/libcovey.a"])
        .current_dir(&build))?;

    let mut path = vec![build.join("meson-uninstalled")];
    path.extend(
        env::var_os("PKG_CONFIG_PATH")
            .iter()
            .flat_map(env::split_paths),
    );
    env::set_var("PKG_CONFIG_PATH", env::join_paths(path)?);
    let library = pkg_config()
        .statik(true)
        .cargo_metadata(false)
        .probe("covey")?;
    for folder in library.link_paths.iter().chain([&build.join("packaging")]) {
        println!("cargo:rustc-link-search=native={}", folder.display());
    }
    for name in &library.libs {
        let kind = if name == "covey" { "static" } else { "dylib" };
        println!("cargo:rustc-link-lib={kind}={name}");
    }
    Ok(library)
}

fn bind(includes: &[PathBuf], out: &Path) -> Result<()> {
    println!("cargo:rerun-if-changed=covey.h");
    for folder in includes.iter().map(|folder| folder.join("covey")) {
        if folder.join("covey.h").exists() {
            println!("cargo:rerun-if-changed={}", folder.display());
        }
    }
    bindgen::builder()
        .header("covey.h")
        .clang_args(
            includes
                .iter()
                .map(|folder| format!("-I{}", folder.display())),
        )
        .allowlist_function("covey_.*")
        .allowlist_type("covey_.*|Covey__.*")
        .allowlist_var("covey_.*|COVEY_.*")
        .blocklist_item("COVEY_FOREVER")
        .size_t_is_usize(true)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .map_err(|error| format!("bindgen cannot read Covey's headers: {error}"))?
        .write_to_file(out.join("bindings.rs"))?;
    Ok(())
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let library = match pkg_config().probe("covey") {
        Ok(library) => library,
        Err(_) => build_checkout(&out)?,
    };
    // For the build scripts of crates with C actors: DEP_COVEY_INCLUDE and DEP_COVEY_PROTODIR.
    let includes = env::join_paths(&library.include_paths)?;
    println!("cargo:include={}", includes.to_string_lossy());
    println!(
        "cargo:protodir={}",
        pkg_config::get_variable("covey", "protodir")?
    );
    bind(&library.include_paths, &out)
}

fn main() {
    if let Err(error) = build() {
        eprintln!("covey-sys: {error}");
        exit(1);
    }
}
