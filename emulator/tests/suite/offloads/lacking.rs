//! Devices that lack a feature: each says so, and refuses it and nothing else.

use mlx5_emulator::{Feature, Nic};
use mlx5_testkit::verbs::state;
use mlx5_testkit::verbs::status::SUCCESS;

use super::compression::HASH;
use super::dc::{DCI, DCT};
use super::ethernet::{ethernet, post_three_frames};
use super::{DRIVER, RAW_PACKET, masked};
use crate::pair::{DEFAULT, End, Setup, paused};

/// The features that this file can probe, each with those that go when it does.
const FEATURES: [(Feature, &[Feature]); 11] = [
    (Feature::Dc, &[]),
    (Feature::MaskedAtomics, &[]),
    (Feature::Windows, &[]),
    (Feature::IndirectKeys, &[]),
    (Feature::Devx, &[Feature::IndirectKeys]),
    (Feature::Timestamps, &[]),
    (Feature::CqeCompression, &[]),
    (Feature::RawEthernet, &[Feature::ChecksumOffload, Feature::Tso, Feature::MultiPacketSend]),
    (Feature::ChecksumOffload, &[]),
    (Feature::Tso, &[]),
    (Feature::MultiPacketSend, &[]),
];

/// What each way of asking for a feature, or of using it, says of its presence.
fn evidence(nic: &Nic, end: &mut End, feature: Feature) -> Vec<bool> {
    let (context, pd) = (end.context, end.pd);
    let [flags, clock, max_tso, max_run, dv_flags] = end.verbs.call("caps", &[context]);
    let works = |command, args: &[u64]| end.verbs.try_call(command, args).is_ok();
    // One bit of the firmware's capabilities, if DEVX is there to ask.
    let firmware = |group, bit: usize| {
        let bytes = end.verbs.try_call("hca_cap", &[context, group]).ok();
        Vec::from_iter(bytes.map(|bytes| bytes[bit / 8] << (bit % 8) & 0x80 != 0))
    };
    match feature {
        Feature::Dc => {
            let said = firmware(0, 0x21a);
            [said, [DCI, DCT].map(|kind| end.new_dv_qp(DRIVER, [kind, 0]).is_ok()).into()].concat()
        }
        Feature::MaskedAtomics => {
            let mut a = End::new(Setup { srq: false, ..end.setup });
            let mut b = End::new(a.setup);
            a.reconnect_dv(&mut b);
            masked::post(&a, masked::ADD, [4; 2], 0, &[1, 0]);
            [firmware(3, 0x9c), vec![a.outcome(nic) == SUCCESS]].concat()
        }
        Feature::Windows => vec![flags & 1 << 17 != 0, works("mw", &[pd, 2])],
        Feature::IndirectKeys => vec![works("mkey", &[pd, 4])],
        Feature::Devx => vec![works("hca_cap", &[context, 0])],
        Feature::Timestamps => {
            vec![clock != 0, works("cycles", &[context])]
        }
        Feature::CqeCompression => vec![max_run != 0, works("dv_cq", &[context, 1, 64, HASH, 0])],
        Feature::RawEthernet => {
            vec![flags & 1 << 29 != 0, works("dv_qp", &[pd, end.cq, 0, RAW_PACKET, 0, 0])]
        }
        Feature::ChecksumOffload => vec![flags & 1 << 26 != 0],
        Feature::Tso => vec![max_tso != 0],
        _ => vec![dv_flags & 1 << 3 != 0],
    }
}

#[test]
fn a_device_lacks_what_it_is_told_to_and_keeps_the_rest() {
    for (lacking, dependants) in FEATURES {
        ethernet().without(lacking).test(|nic| {
            let mut end = End::new(Setup { srq: true, gid: Some(1), ..DEFAULT });
            for (feature, _) in FEATURES {
                let present = feature != lacking && !dependants.contains(&feature);
                let evidence = evidence(nic, &mut end, feature);
                assert!(!evidence.contains(&!present), "{feature} without {lacking}: {evidence:?}");
            }
        });
    }
}

#[test]
fn a_wqe_that_needs_a_missing_ethernet_offload_fails() {
    for feature in [Feature::ChecksumOffload, Feature::MultiPacketSend] {
        ethernet().without(feature).test(|nic| {
            let end = End::raw_packet(0);
            post_three_frames(&end);
            assert_ne!(end.outcome(nic), SUCCESS);
            assert_eq!((end.state(), nic.stats().frames), (state::SQE, 0));
        });
    }
}

#[test]
fn infiniband_has_no_raw_ethernet() {
    paused().test(|nic| {
        assert_eq!(evidence(nic, &mut End::new(DEFAULT), Feature::RawEthernet), [false; 2]);
    });
    let refused = paused().pcap("unused").run(std::process::Command::new("true")).unwrap_err();
    assert!(refused.to_string().contains("the RoCE link layer"), "{refused}");
}
