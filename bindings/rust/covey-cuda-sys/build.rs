//! Finds the CUDA Toolkit, and binds its driver and runtime headers.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::exit;

const VARIABLES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT"];
const HEADERS: [&str; 2] = ["cuda.h", "cuda_runtime_api.h"];

struct Toolkit {
    include: PathBuf,
    lib: PathBuf,
}

/// Knows NVIDIA's layout, conda's and Debian's.
fn toolkit_at(root: &Path, arch: &str) -> Option<Toolkit> {
    let roots = [
        root.to_owned(),
        root.join(format!("targets/{arch}-linux")),
        root.join("targets/sbsa-linux"),
    ];
    roots.iter().find_map(|root| {
        let include = root.join("include");
        let lib = ["lib64", "lib", &format!("lib/{arch}-linux-gnu")]
            .iter()
            .map(|folder| root.join(folder))
            .find(|folder| folder.join("libcudart_static.a").exists())?;
        let complete = HEADERS.iter().all(|name| include.join(name).exists());
        complete.then_some(Toolkit { include, lib })
    })
}

/// Each place, with how to name it. A variable that is set rules the other places out.
fn places() -> Vec<(PathBuf, String)> {
    for name in VARIABLES {
        println!("cargo:rerun-if-env-changed={name}");
        if let Some(root) = env::var_os(name).filter(|root| !root.is_empty()) {
            let shown = format!("{} (from {name})", root.to_string_lossy());
            return vec![(root.into(), shown)];
        }
    }
    let of_nvcc = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find_map(|folder| folder.join("nvcc").canonicalize().ok())
        .and_then(|nvcc| Some(nvcc.parent()?.parent()?.to_owned()));
    of_nvcc
        .into_iter()
        .chain(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from))
        .map(|root| (root.clone(), root.display().to_string()))
        .collect()
}

fn find() -> Result<Toolkit, Box<dyn Error>> {
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    let (roots, shown): (Vec<_>, Vec<_>) = places().into_iter().unzip();
    let found = roots.iter().find_map(|root| toolkit_at(root, &arch));
    Ok(found.ok_or_else(|| {
        format!(
            "the CUDA Toolkit was not found in {}.\n\
             Install it, and set CUDA_HOME to the folder that has include/cuda.h, \
             include/cuda_runtime_api.h and lib64/libcudart_static.a.\n\
             The covey crate moves GPU memory without the toolkit's bindings.",
            shown.join(", ")
        )
    })?)
}

fn build() -> Result<(), Box<dyn Error>> {
    let Toolkit { include, lib } = find()?;
    println!(
        "cargo:rerun-if-changed={}",
        include.join("cuda.h").display()
    );
    // The stub stands in for the driver while linking, on a machine that has none.
    for folder in [&lib, &lib.join("stubs")] {
        println!("cargo:rustc-link-search=native={}", folder.display());
    }
    for library in ["static=cudart_static", "cuda", "dl", "rt", "pthread"] {
        println!("cargo:rustc-link-lib={library}");
    }
    let source = HEADERS.map(|name| format!("#include <{name}>\n")).concat();
    bindgen::builder()
        .header_contents("toolkit.h", &source)
        .clang_arg(format!("-I{}", include.display()))
        .allowlist_function("cu.*")
        .allowlist_type("CU.*|cu.*")
        .allowlist_var("CU.*|cuda.*")
        .prepend_enum_name(false)
        .size_t_is_usize(true)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .map_err(|error| format!("bindgen cannot read {}: {error}", include.display()))?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("bindings.rs"))?;
    Ok(())
}

fn main() {
    if let Err(error) = build() {
        eprintln!("covey-cuda-sys: {error}");
        exit(1);
    }
}
