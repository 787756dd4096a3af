//! The message layer's packets: any bytes through the parser, and corrupt packets from one peer amid
//! the correct traffic of others, which must still keep MPI's order.

#![no_main]

use mlx5_transport::messages::model;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    model::take_packets(data);
    model::run(data, true);
});
