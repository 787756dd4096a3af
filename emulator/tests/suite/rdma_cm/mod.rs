//! The RDMA CM, beneath upstream librdmacm.

mod programs;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::c;

/// Runs a case of `cases.c` on two devices of each link layer, and does what it asks.
fn case(name: &str, emulator: Emulator) {
    let program = c::program(&["emulator/tests/suite/rdma_cm/cases.c", "-lrdmacm", "-pthread"]);
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Roce] {
        emulator.clone().link_layer(link_layer).devices(2).test(|nic| {
            let mut command = Command::new(&program);
            command.arg(name).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = command.spawn().unwrap();
            for action in BufReader::new(child.stdout.take().unwrap()).lines() {
                match action.unwrap().as_str() {
                    "1 second" => nic.advance(Duration::from_secs(1)),
                    "70 seconds" => nic.advance(Duration::from_secs(70)),
                    "link down" => nic.link_down(1),
                    "unplug" => nic.unplug(1),
                    other => panic!("{other}"),
                }
                child.stdin.as_ref().unwrap().write_all(b".").unwrap();
            }
            assert!(child.wait().unwrap().success(), "{name} on {link_layer:?}");
        });
    }
}

#[test]
fn an_address_of_the_host_leads_to_the_first_device_and_that_of_a_port_to_the_port() {
    case("addresses", Emulator::new().ports(2));
}

#[test]
fn ports_are_taken_shared_and_matched_as_in_linux() {
    case("ports", Emulator::new());
}

#[test]
fn each_end_gets_the_private_data_and_the_attributes_that_the_other_offered() {
    case("negotiation", Emulator::new().device_mtu(1, 1024));
}

#[test]
fn a_datagram_service_is_found_refused_or_absent() {
    case("datagrams", Emulator::new());
}

#[test]
fn a_gid_is_an_address_too() {
    case("gids", Emulator::new());
}

#[test]
fn a_channel_is_readable_while_it_has_events_and_its_closing_disconnects() {
    case("channels", Emulator::new());
}

#[test]
fn bad_commands_fail_and_other_descriptors_are_left_alone() {
    case("descriptors", Emulator::new());
}

#[test]
fn a_signal_interrupts_or_restarts_the_wait_for_an_event() {
    case("signals", Emulator::new());
}

#[test]
fn lost_messages_are_sent_again_until_their_time_runs_out() {
    case("timers", Emulator::new().paused(true));
}

#[test]
fn an_unplug_ends_the_ids_of_that_device_alone() {
    case("removal", Emulator::new());
}
