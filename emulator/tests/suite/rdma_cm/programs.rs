//! Other people's programs that connect through the RDMA CM.

use mlx5_emulator::{Emulator, LinkLayer, Nic, Objects};
use mlx5_testkit::net::{free_port, is_listening};
use mlx5_testkit::process::{FI_PINGPONG, cm_listens, pair_when};

fn on_both_link_layers(body: impl Fn(&Nic)) {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Roce] {
        Emulator::new().link_layer(link_layer).test(&body);
    }
}

/// Runs a client once its server `is_ready`, and checks that the NIC ran at least `wqes` for them.
#[track_caller]
fn exchange_when(nic: &Nic, is_ready: impl Fn() -> bool, [server, client]: [&str; 2], wqes: u64) {
    let before = nic.stats().wqes;
    let [server, _] = pair_when(is_ready, [server, client]);
    server.says(&[]);
    let after = nic.stats();
    assert!(after.wqes - before >= wqes, "{client}: {after:?}");
    assert_eq!(after.objects, Objects::default(), "{client}");
}

#[track_caller]
fn exchange(nic: &Nic, server: &str, client: &str, wqes: u64) {
    exchange_when(nic, cm_listens, [server, client], wqes);
}

#[test]
#[ignore = "outside: rdmacm-utils"]
fn the_examples_of_librdmacm() {
    on_both_link_layers(|nic| {
        exchange(nic, "rping -s -V -C 10", "rping -c -V -C 10 -a 127.0.0.1", 60);
        exchange(nic, "ucmatose", "ucmatose -s 127.0.0.1", 20);
        exchange(nic, "udaddy", "udaddy -s 127.0.0.1", 20);
        exchange(nic, "rdma_server", "rdma_client -s 127.0.0.1", 2);
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_other_examples_of_librdmacm() {
    on_both_link_layers(|nic| {
        exchange(nic, "rping -s -V -C 3000 -q", "rping -c -V -C 3000 -q -a 127.0.0.1", 18_000);
        exchange(nic, "ucmatose -m -c 50", "ucmatose -m -c 50 -s 127.0.0.1", 1000);
        exchange(nic, "rdma_xserver", "rdma_xclient -s 127.0.0.1", 1);
        exchange(nic, "rdma_xserver -c x", "rdma_xclient -c x -s 127.0.0.1", 1);
        for program in ["rstream", "riostream"] {
            let server = format!("{program} -S 1000 -C 10 -I 10");
            exchange(nic, &server, &format!("{server} -s 127.0.0.1"), 200);
        }
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_perftest_and_fio() {
    on_both_link_layers(|nic| {
        exchange(nic, "ib_write_bw -R", "ib_write_bw -R 127.0.0.1", 5000);
        let fio = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=16m";
        let client = format!("{fio} --hostname=127.0.0.1 --verb=write --rw=write");
        exchange(nic, &format!("{fio} --rw=read --iodepth=16"), &client, 256);
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_qperf_and_libfabric() {
    on_both_link_layers(|nic| {
        let port = free_port();
        let server = format!("qperf -lp {port}");
        let client = format!("{server} 127.0.0.1 -cm1 -t 1 rc_lat rc_rdma_read_bw quit");
        exchange_when(nic, || is_listening(port), [&server, &client], 100);
        for endpoint in ["msg", "dgram", "rdm"] {
            let (port, program) = (free_port(), format!("{FI_PINGPONG} -e {endpoint}"));
            let ends = [format!("{program} -B {port}"), format!("{program} -P {port} 127.0.0.1")];
            exchange_when(nic, || is_listening(port), ends.each_ref().map(String::as_str), 80);
        }
    });
}
