//! Raw bindings to the CUDA Toolkit's driver (`cuda.h`) and runtime (`cuda_runtime_api.h`).
//!
//! Functions have their linker names: where `cuda.h` defines `cuMemAlloc` as `cuMemAlloc_v2`, call
//! `cuMemAlloc_v2`. The runtime is linked statically, and the driver is `libcuda.so.1`.
#![allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    clippy::all
)]
// What older releases of bindgen write for bit fields.
#![allow(unknown_lints, unnecessary_transmutes)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
