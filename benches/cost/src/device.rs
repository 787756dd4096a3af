//! What the benchmark runs on.

use anyhow::Result;
use mlx5_direct::{Backend, ProtectionDomain, RemoteRegion};
use mlx5_emulator::{Emulator, LinkLayer, Nic};

use crate::preload::{Variant, with_variable};

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub(crate) enum Device {
    #[serde(rename = "card")]
    Card,
    #[serde(rename = "running emulator")]
    Running,
    #[serde(rename = "paused emulator")]
    Paused,
}

impl Device {
    /// Takes the emulator that is there, or else a card if it may, or else starts the program
    /// again under a paused emulator.
    pub(crate) fn choose(may_use_card: bool) -> Result<Self> {
        let nic = if mlx5_emulator::is_emulated() {
            Nic::connect()?
        } else if may_use_card && open("direct").is_ok() {
            return Ok(Self::Card);
        } else {
            Emulator::new().link_layer(LinkLayer::Roce).paused(true).strict(false).enter()?
        };
        let pd = open("direct")?;
        let mut cq = pd.device().completion_queue(1)?;
        let mut qp = pd.rc(&cq).send_depth(1).recv_depth(0).build()?;
        qp.connect(&qp.address())?;
        qp.write(RemoteRegion::new(0, 0, 0)).signaled(0).empty()?;
        qp.ring();
        // A running emulator finishes its work before it answers.
        nic.stats();
        Ok(if cq.poll(drop) == 0 { Self::Paused } else { Self::Running })
    }

    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Card => "On a card: with real doorbells, and CQEs that the card wrote",
            Self::Running => "Emulated: a running emulator takes the doorbells and writes the CQEs",
            Self::Paused => {
                "Emulated: the doorbell page is ordinary memory, and the benchmark writes the CQEs"
            }
        }
    }
}

/// Opens a context for one path. Only `fallback` leaves the rings to libmlx5, and only the
/// `preload` paths get the preloaded library's verbs.
pub(crate) fn open(path: &str) -> Result<ProtectionDomain> {
    let backend = if path == "fallback" { Backend::Verbs } else { Backend::Direct };
    let verbs = if Variant::of(path).is_preloaded { "direct" } else { "verbs" };
    let open = || mlx5_direct::Device::options().backend(backend).open();
    Ok(with_variable("MLX5_DIRECT_BACKEND", verbs, open)?.protection_domain()?)
}
