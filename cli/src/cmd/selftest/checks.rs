//! Every check, by name.

use anyhow::Result;
use mlx5_direct::{Feature, Rc, Uc};

use self::Mode::{Both, Direct, Exhausting, Needs, Unobservable, Untried, Violation};
use super::rig::Rig;
use super::{
    chains, errors, ethernet, keys, memory, offloads, operations, probes, rings, setups, tags,
};

/// Returns what the check saw, in words that must be the same on every path.
type Body = fn(&Rig) -> Result<String>;

#[derive(Clone, Copy)]
pub(super) enum Mode {
    /// On both back ends, and from each to the other.
    Both(Body),
    Direct(Body),
    /// A direct check that violates a rule that the emulator enforces.
    Violation(Body),
    /// A direct check that takes all of a resource which other processes share.
    Exhausting(Body),
    /// The check needs something that the command cannot bring about.
    Needs(&'static str),
    Unobservable(&'static str),
    /// The rule could be observed, but no check does so.
    Untried(&'static str),
}

pub(super) struct Check {
    pub(super) name: &'static str,
    pub(super) mode: Mode,
    pub(super) needs: Option<Feature>,
}

impl Check {
    pub(super) fn is_raw_ethernet(&self) -> bool {
        use Feature::{ChecksumOffload, Ethernet, MultiPacketSend, Tso};
        matches!(self.needs, Some(Ethernet | ChecksumOffload | Tso | MultiPacketSend))
    }
}

const fn check(name: &'static str, mode: Mode) -> Check {
    Check { name, mode, needs: None }
}

const fn with(feature: Feature, name: &'static str, mode: Mode) -> Check {
    Check { name, mode, needs: Some(feature) }
}

pub(super) const GROUPS: &[(&str, &[Check])] = &[
    ("operations", OPERATIONS),
    ("rings", RINGS),
    ("errors", ERRORS),
    ("offloads", OFFLOADS),
    ("setups", SETUPS),
    ("rules", RULES),
];

pub(super) fn known(name: &str) -> Result<String, String> {
    let has = |(group, checks): &(&str, &[Check])| {
        *group == name || checks.iter().any(|check| check.name == name)
    };
    let groups: Vec<_> = GROUPS.iter().map(|(group, _)| *group).collect();
    let fix = || format!("use a check's name from the report, or one of {}", groups.join(", "));
    GROUPS.iter().any(has).then(|| name.to_owned()).ok_or_else(fix)
}

const OPERATIONS: &[Check] = &[
    check("rc-send", Both(operations::send::<Rc>)),
    check("rc-write", Both(operations::write::<Rc>)),
    check("rc-read", Both(operations::read)),
    check("rc-atomics", Both(operations::atomics)),
    check("uc-send", Both(operations::send::<Uc>)),
    check("uc-write", Both(operations::write::<Uc>)),
    check("ud-send", Both(operations::datagrams)),
    check("inline", Both(operations::inline)),
    check("lists", Both(operations::lists)),
    check("unsignalled", Both(operations::unsignalled)),
];

const RINGS: &[Check] = &[
    check("ring-wrap", Both(rings::wrap)),
    check("counter-wrap", Direct(rings::counter_wrap)),
    check("plain-doorbell", Direct(rings::plain_doorbell)),
    check("cqe-128", Direct(rings::wide_cqes)),
    check("srq", Both(rings::srq)),
    check("wake-up", Both(rings::wake_up)),
];

const ERRORS: &[Check] = &[
    check("bad-rkey", Both(errors::bad_rkey)),
    check("out-of-range", Both(errors::out_of_range)),
    check("bad-lkey", Both(errors::bad_lkey)),
    check("short-receive", Both(errors::short_receive)),
    check("no-receive", Both(errors::no_receive)),
    check("no-peer", Both(errors::no_peer)),
    check("reset", Both(errors::reset)),
];

const OFFLOADS: &[Check] = &[
    with(Feature::Dc, "dc", Direct(offloads::dc)),
    with(Feature::MaskedAtomics, "masked-atomics", Direct(offloads::masked_atomics)),
    with(Feature::Windows, "windows", Both(keys::windows)),
    with(Feature::IndirectKeys, "indirect-keys", Direct(keys::layouts)),
    with(Feature::Timestamps, "timestamps", Both(offloads::timestamps)),
    with(Feature::CqeCompression, "cqe-compression", Direct(rings::compression)),
    with(Feature::Ethernet, "raw-ethernet", Both(ethernet::frames)),
    with(Feature::ChecksumOffload, "checksum-offload", Both(ethernet::checksums)),
    with(Feature::Tso, "tso", Direct(ethernet::tso)),
    with(Feature::MultiPacketSend, "multi-packet-send", Direct(ethernet::multi_packet)),
    with(Feature::TagMatching, "tag-matching", Direct(tags::matching)),
    check("host-chains", Both(chains::on_the_host)),
    with(Feature::CrossChannel, "cross-channel", Direct(chains::on_the_nic)),
];

/// What the driver assumes of real hosts, kernels and cards, from reading their sources.
const SETUPS: &[Check] = &[
    with(Feature::Dc, "dc-target", Direct(offloads::dc_target)),
    check("dc-target/bond", Direct(offloads::dc_on_a_bond)),
    with(Feature::Dc, "dc-longest-read", Direct(offloads::dc_longest_read)),
    with(Feature::Dc, "dc-read-depth", Direct(offloads::dc_read_depth)),
    check("uar-pages", Exhausting(setups::uar_pages)),
    check("shared-register", Direct(setups::shared_register)),
    check("last-wqe", Direct(setups::last_wqe)),
    check("sq-sig-all", Both(setups::signal_all)),
    with(Feature::CqeCompression, "compressed-sends", Direct(rings::compressed_sends)),
    with(Feature::CqeCompression, "compressed-srq", Direct(rings::compressed_srq)),
    check("datagram-nop", Both(setups::datagram_nop)),
    check("qkey-controlled", Direct(setups::qkeys)),
    check("gid-family", Both(setups::ip_versions)),
    check("gid-family/scope", Needs("a second host, to try a link-local GID against a global one")),
    check("dc-source", Needs("a GID that moves to another index")),
    check("gid-index", Needs("the network interface to go down and up")),
    with(Feature::Ethernet, "ethernet-without-roce", Both(ethernet::without_roce)),
    with(Feature::Ethernet, "flow-rule", Both(ethernet::ports)),
    with(Feature::Ethernet, "flow-rule/priority", Both(ethernet::priorities)),
    check("data-order", Both(memory::data_order)),
    check("read-only", Both(memory::read_only)),
    check("iova", Both(memory::iova)),
    check("iova/large-pages", Both(memory::iova_on_large_pages)),
    check("dma-buf", Needs("a dma-buf from another driver, such as a GPU's")),
    with(Feature::OnDemandPaging, "mr-on-demand", Both(memory::on_demand)),
    check("dropped-region", Both(memory::dropped_region)),
    check("fork", Both(memory::fork)),
    check("hot-unplug", Needs("the card to be removed")),
    check("dead-card", Needs("the card to fail")),
];

/// The rules that no source confirms. Up to any slash, a name is one from
/// `docs/internals/hardware-rules.md`.
const RULES: &[Check] = &[
    check("doorbell-needed", Direct(probes::doorbell_needed)),
    check("doorbell-page", Violation(probes::doorbell_page)),
    check("blueflame-copy", Violation(probes::blueflame_copy)),
    check("blueflame-copy/pieces", Unobservable("whether a copy reaches the card in one piece")),
    check("blueflame-half", Violation(probes::blueflame_half)),
    check("blueflame-half/recycled", Direct(rings::recycled_register)),
    check(
        "blueflame-owner",
        Untried("a doorbell inside another's copy is a race, so a pass would prove nothing"),
    ),
    check("wqe-size", Violation(probes::wqe_size)),
    check("wqe-size/limit", Direct(operations::largest_wqe)),
    check("wqe-reserved", Violation(probes::wqe_reserved)),
    check("wqe-state", Direct(probes::wqe_state)),
    check("wqe-fence", Direct(operations::fence)),
    check("wqe-fence/others", Unobservable("whether an order is the fence's doing, or chance")),
    check("inline-reply", Direct(probes::inline_reply)),
    check("address-vector", Untried("the driver never uses the short form")),
    check("datagram-size", Direct(probes::datagram_size)),
    check("atomic-order", Direct(probes::atomic_order)),
    check("atomic-alignment", Direct(probes::atomic_alignment)),
    check("srq-link", Unobservable("when the card reads a link; the check srq relies on links")),
    check("srq-teardown", Direct(rings::srq_teardown)),
    check("cqe-owner", Unobservable("a missing barrier, except by luck in counter-wrap")),
    check("cqe-scatter", Direct(rings::scatter)),
    check("cq-overrun", Direct(probes::cq_overrun)),
    check("cq-arm/behind", Direct(probes::arm_behind)),
    check("cq-arm/stale", Direct(probes::arm_stale)),
    with(Feature::CqeCompression, "cqe-compression-reset", Direct(rings::compressed_reset)),
    check("cqe-timestamp", Untried("the driver never asks for real-time stamps")),
    with(Feature::Dc, "dc-vector", Direct(offloads::wrong_dc_key)),
    with(Feature::MaskedAtomics, "masked-operands", Direct(offloads::boundaries)),
    check("umr-fence", Unobservable("whether an unfenced WQE was safe, or only lucky")),
    with(Feature::IndirectKeys, "umr-list", Direct(keys::start_address)),
    with(Feature::Ethernet, "eth-loopback", Direct(ethernet::self_loopback)),
    check("eth-loopback/sniffer", Untried("a sniffer would copy all of the port's traffic")),
    check("cross-rights", Direct(probes::cross_rights)),
    with(Feature::CrossChannel, "cross-wait", Direct(chains::errors_count)),
    check("cross-wait/wrap", Untried("it takes 16 million CQEs")),
    with(Feature::CrossChannel, "cross-enable", Direct(chains::enable_in_blocks)),
    with(Feature::CrossChannel, "cross-calc", Direct(chains::calc::<2>)),
    with(Feature::CrossChannel, "cross-operand", Direct(chains::calc::<3>)),
    check("tm-match", Untried("the driver masks each tag itself, so either answer suits it")),
    with(Feature::TagMatching, "tm-phase", Direct(tags::phase)),
    with(Feature::TagMatching, "tm-failure", Direct(tags::too_long)),
    check("tm-spares", Unobservable("the reason for 33 entries; the driver never has fewer")),
];
