//! What a device says that it has is what it lets us set up, and a refusal names both.

use mlx5_direct::Feature::{self, *};
use mlx5_direct::{ErrorKind, PostError, RemoteRegion, Result};
use mlx5_emulator::Feature as Lacking;
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::Frame;

cases!([direct, verbs, softroce]:
    each_back_end_has_what_it_can_and_refuses_the_rest on ethernet(),
    a_qp_refuses_what_it_was_not_built_for,
);
cases!([direct, verbs]:
    an_infiniband_port_has_no_raw_ethernet,
    a_device_that_needs_inline_headers_has_no_multi_packet_send on ethernet().inline_headers(true),
    frames_go_without_the_offloads_that_a_device_lacks on ethernet().without(Lacking::ChecksumOffload),
);
cases!([direct]: a_trial_that_times_out_is_no_answer);

const DIRECT_ONLY: &[Feature] =
    &[Dc, MaskedAtomics, IndirectKeys, Tso, MultiPacketSend, CqeCompression];
const FRAMES: &[Feature] = &[Ethernet, ChecksumOffload, Tso, MultiPacketSend];
const OTHERS: &[Feature] = &[Windows, Ethernet, ChecksumOffload, Timestamps];

/// Each way to make an object that has `feature`.
fn set_ups(rig: &Rig, feature: Feature) -> Vec<Result<()>> {
    let (pd, cq) = (&rig.pd, &rig.cq(1024));
    match feature {
        Dc => {
            let srq = pd.srq(cq).build().unwrap();
            vec![pd.dc(cq).build().map(drop), pd.dc_target(&srq).build().map(drop)]
        }
        MaskedAtomics => vec![pd.rc(cq).masked_atomics().build().map(drop)],
        IndirectKeys => {
            vec![pd.indirect_key(4).map(drop), pd.rc(cq).indirect_keys(4).build().map(drop)]
        }
        Windows => vec![pd.window().map(drop), pd.rc(cq).windows().build().map(drop)],
        Ethernet => vec![pd.ethernet(cq).build().map(drop)],
        Tso => vec![pd.ethernet(cq).tso().build().map(drop)],
        MultiPacketSend => vec![pd.ethernet(cq).multi_packet().build().map(drop)],
        CqeCompression => vec![rig.device.cq_builder().compressed().build(8).map(drop)],
        Timestamps => vec![rig.device.cq_builder().timestamps().build(8).map(drop)],
        _ => vec![],
    }
}

#[track_caller]
fn assert_lacks_only(rig: &Rig, lacking: &[Feature]) {
    for &feature in DIRECT_ONLY.iter().chain(OTHERS) {
        let is_there = !lacking.contains(&feature)
            && (rig.variant == Variant::Direct || !DIRECT_ONLY.contains(&feature));
        assert_eq!(
            rig.device.has(feature),
            is_there,
            "{feature}: {:?}",
            rig.device.require(feature)
        );
        // Without raw Ethernet, a refusal may name that as the cause.
        let has_no_frames = lacking.contains(&Ethernet) && FRAMES.contains(&feature);
        for result in set_ups(rig, feature).into_iter().chain([rig.device.require(feature)]) {
            if is_there {
                result.unwrap();
                continue;
            }
            let is_ethernet =
                result.as_ref().is_err_and(|error| error.to_string().contains("raw Ethernet"));
            let named = if has_no_frames && is_ethernet { Ethernet } else { feature };
            assert_error(
                result,
                ErrorKind::Unsupported,
                &[&named.to_string(), &rig.device.info().name],
            );
        }
    }
}

fn each_back_end_has_what_it_can_and_refuses_the_rest(rig: &Rig) {
    let soft_roce_lacks = &[FRAMES, &[Timestamps]].concat();
    assert_lacks_only(rig, if rig.variant == Variant::SoftRoce { soft_roce_lacks } else { &[] });
}

fn an_infiniband_port_has_no_raw_ethernet(rig: &Rig) {
    assert_lacks_only(rig, FRAMES);
}

fn a_device_that_needs_inline_headers_has_no_multi_packet_send(rig: &Rig) {
    assert_lacks_only(rig, &[MultiPacketSend]);
}

fn a_trial_that_times_out_is_no_answer(rig: &Rig) {
    rig.nic().pause();
    let parts = ["masked atomics", "timed out"];
    assert_error(rig.device.require(MaskedAtomics), ErrorKind::Unsupported, &parts);
    rig.nic().resume();
    rig.device.require(MaskedAtomics).unwrap();
}

macro_rules! without {
    ($($name:ident: $lacking:ident => $features:expr;)+) => {$(
        mod $name {
            use super::*;

            cases!([direct, verbs]: is_refused on ethernet().without(Lacking::$lacking));

            fn is_refused(rig: &Rig) {
                assert_lacks_only(rig, $features);
            }
        }
    )+};
}

without! {
    without_dc: Dc => &[Dc];
    without_masked_atomics: MaskedAtomics => &[MaskedAtomics];
    without_windows: Windows => &[Windows];
    without_indirect_keys: IndirectKeys => &[IndirectKeys];
    without_devx: Devx => &[IndirectKeys];
    without_timestamps: Timestamps => &[Timestamps];
    without_compression: CqeCompression => &[CqeCompression];
    without_raw_ethernet: RawEthernet => FRAMES;
    without_tso: Tso => &[Tso];
    without_multi_packet_send: MultiPacketSend => &[MultiPacketSend];
}

#[track_caller]
fn assert_unsupported(error: PostError, fix: &str) {
    assert!(matches!(error, PostError::Unsupported(why) if why.contains(fix)), "{error}");
}

fn a_qp_refuses_what_it_was_not_built_for(rig: &Rig) {
    let ((mut a, mut b), region) = (rig.rc(|qp| qp), super::private(rig, &[0; 8]));
    let refused = a.swap(RemoteRegion::new(0, 8, 0), 1u64).into_buffer(rig.buffer(8)).unwrap_err();
    assert_unsupported(refused.error(), "masked_atomics()");
    let (mut window, piece) = (rig.pd.window().unwrap(), region.piece(..).unwrap());
    let access = mlx5_direct::Access::REMOTE_READ;
    assert_unsupported(a.bind(&mut window, piece, access).post().unwrap_err(), "windows()");
    assert_unsupported(a.invalidate(&mut window).post().unwrap_err(), "windows()");
    if let Ok(mut key) = rig.pd.indirect_key(1) {
        let layout = mlx5_direct::Layout::alias(piece, 0);
        assert_unsupported(a.map(&mut key, layout, access).post().unwrap_err(), "indirect_keys()");
    }
    a.assert_reaches(&mut b);
}

fn frames_go_without_the_offloads_that_a_device_lacks(rig: &Rig) {
    assert!(!rig.device.has(ChecksumOffload));
    let (mut a, frame) = (rig.end::<mlx5_direct::Ethernet>(|qp| qp), Frame::TCP.with(b"x"));
    assert_unsupported(a.send_frame().checksums().inline(&frame).unwrap_err(), "checksum offload");
    assert_unsupported(a.send_frames().inline(&[&frame]).unwrap_err(), "multi_packet()");
    let refused = a.send_segmented(&frame[..54], 1).buffer(rig.filled(b"x")).unwrap_err();
    assert_unsupported(refused.error(), "tso()");
    a.send_frame().inline(&frame).unwrap();
    a.finish();
    assert_eq!(rig.nic().stats().frames, 1);
}
