//! The emulator's uverbs commands, valid and corrupted.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| mlx5_emulator::fuzzing::commands(data));
