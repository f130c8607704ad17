//! Raw bindings to libcovey. The headers in `include/covey` are their documentation.
#![allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    clippy::all
)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));

pub const COVEY_FOREVER: covey_duration = i64::MAX;
