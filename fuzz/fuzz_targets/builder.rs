//! The builder and the rings behind it, against their model.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| mlx5_direct::tests::run(script));
