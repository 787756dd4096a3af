//! `info`, held against `ibv_devinfo`.

use mlx5_emulator::{Atomics, Emulator, Feature, LinkLayer};
use mlx5_testkit::process::run;
use serde_json::{Value, json};

fn report(settings: &str) -> Value {
    let outcome = run(&format!("{settings} mlx5-direct info --json")).says(&[]);
    serde_json::from_str(&outcome.stdout).unwrap()
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn it_agrees_with_ibv_devinfo() {
    Emulator::new().pedantic(true).test(|_| {
        let devinfo = run("ibv_devinfo -v").says(&[]).stdout;
        let text = |key: &str| {
            let value =
                devinfo.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(':'));
            value.unwrap().split_whitespace().next().unwrap()
        };
        let number = |key| match text(key).strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).unwrap(),
            None => text(key).parse().unwrap(),
        };
        let device = json!({
            "name": text("hca_id"),
            "guid": text("node_guid"),
            "firmware": text("fw_ver"),
            "vendor_id": number("vendor_id"),
            "part_id": number("vendor_part_id"),
            "backend": "direct",
            "backend_reason": "libmlx5 drives this device",
            "atomics": true,
            "limits": {
                "qps": number("max_qp"),
                "depth": number("max_qp_wr"),
                "sges": number("max_sge"),
                "read_sges": number("max_sge_rd"),
                "cq_entries": number("max_cqe"),
                "srq_depth": number("max_srq_wr"),
                "srq_sges": number("max_srq_sge"),
                "read_depth": number("max_qp_init_rd_atom"),
                "responder_depth": number("max_qp_rd_atom"),
                "region_bytes": number("max_mr_size"),
            },
            "ports": [{
                "number": number("port"),
                "state": "active",
                "link_layer": text("link_layer"),
                "lid": number("port_lid"),
                "active_mtu": number("active_mtu"),
                "max_mtu": number("max_mtu"),
                "max_message": number("max_msg_sz"),
                "rdma": true,
                "needs_grh": false,
                "gids": [{
                    "index": 0,
                    "gid": text("GID[  0]").parse::<std::net::Ipv6Addr>().unwrap().to_string(),
                    "kind": "InfiniBand",
                    "default": true,
                }],
            }],
        });
        let mut report = report("");
        crate::stored::assert_keeps_its_keys("info", &report);
        // It knows nothing of them.
        report["devices"][0].as_object_mut().unwrap().remove("features").unwrap();
        assert_eq!(
            report,
            json!({"format": 1, "emulated": true, "devices": [device], "errors": []})
        );
    });
}

#[test]
fn it_shows_every_device_and_why_it_takes_its_path() {
    let fabric =
        Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).devices(2).device_mtu(1, 512);
    fabric.atomics(Atomics::Absent).test(|nic| {
        nic.link_down(0);
        run("mlx5-direct info").says(&[
            "mlx5_0 (emulated)",
            "down, Ethernet",
            "active, Ethernet, MTU 512",
            "GID 3  ::ffff:192.0.2.2 (RoCE v2, default)",
            "atomics  no",
        ]);
        assert!(!run("mlx5-direct info -d mlx5_1").says(&["mlx5_1"]).stdout.contains("mlx5_0"));
        let device = &report("MLX5_DIRECT_BACKEND=verbs")["devices"][1];
        assert_eq!(device["backend"], "verbs");
        assert_eq!(device["backend_reason"], "MLX5_DIRECT_BACKEND asks for verbs");
        assert_eq!(device["ports"][0]["lid"], Value::Null);
    });
}

/// The names of the first device's features, with a space between.
fn features(settings: &str, available: bool) -> String {
    let report = report(settings);
    let all = report["devices"][0]["features"].as_array().unwrap();
    assert!(all.iter().all(|feature| feature["available"] == feature["reason"].is_null()));
    let chosen = all.iter().filter(|feature| feature["available"] == available);
    chosen.map(|feature| feature["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn it_lists_the_features_and_why_one_is_missing() {
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).without(Feature::Tso).test(|_| {
        assert_eq!(
            features("", true),
            "dc masked_atomics indirect_keys windows ethernet checksum_offload \
             multi_packet_send cqe_compression timestamps on_demand_paging multicast"
        );
        assert_eq!(features("", false), "tso cross_channel tag_matching");
        let on_verbs = features("MLX5_DIRECT_BACKEND=verbs", true);
        assert_eq!(
            on_verbs,
            "windows ethernet checksum_offload timestamps on_demand_paging multicast"
        );
        run("MLX5_DIRECT_BACKEND=verbs mlx5-direct info")
            .says(&["DC                     no: it needs the direct path"]);
    });
    Emulator::new().pedantic(true).cross_channel(true).test(|_| {
        assert_eq!(features("", false), "ethernet checksum_offload tso multi_packet_send");
        run("mlx5-direct info").says(&[
            "tag matching           yes",
            "raw Ethernet           no: it has no Ethernet port",
        ]);
    });
}

#[test]
fn a_failure_still_prints_json() {
    let outcome = run("mlx5-direct info --json -d no_such_0").refuses(1, "no_such_0");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(report["devices"], json!([]));
    assert!(report["errors"][0].as_str().unwrap().contains("no_such_0"));
}

#[test]
fn it_says_what_a_port_without_roce_or_a_bond_cannot_do() {
    let roce = || Emulator::new().pedantic(true).link_layer(LinkLayer::Roce);
    roce().without_roce(0).test(|_| {
        assert_eq!(
            features("", true),
            "ethernet checksum_offload tso multi_packet_send cqe_compression timestamps"
        );
        assert_eq!(report("")["devices"][0]["ports"][0]["rdma"], false);
        run("mlx5-direct info").says(&["atomics  no", "RoCE is off", "no RC, UC, UD or DC"]);
    });
    roce().bond(true).test(|_| {
        run("mlx5-direct info").says(&["DC                     no: ", "bonded"]);
    });
}
