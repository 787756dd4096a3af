//! Running a case on a back end and a device, and checking that it leaks nothing.

use std::ffi::OsString;

use mlx5_emulator::{Emulator, LinkLayer, Nic, Objects};

use super::Rig;
use crate::{c, eventually, softroce};

/// The back end and the device that a case runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// The direct back end, on the emulator.
    Direct,
    /// The verbs back end, on the emulator.
    Verbs,
    /// The verbs back end, on Soft-RoCE.
    SoftRoce,
}

/// Two devices with Ethernet ports, which carry RoCE and raw frames alike.
pub fn ethernet() -> Emulator {
    Emulator::new().devices(2).link_layer(LinkLayer::Roce)
}

/// The emulator and the environment that a case runs in. On Soft-RoCE only the environment counts.
pub struct Setup {
    emulator: Emulator,
    env: Vec<(&'static str, OsString)>,
}

impl From<Emulator> for Setup {
    fn from(emulator: Emulator) -> Self {
        Self { emulator, env: Vec::new() }
    }
}

impl Setup {
    /// A system without `what`: a library by its soname, or `inline` support.
    pub fn lacking(what: &str) -> Self {
        let env = vec![("LD_PRELOAD", c::lacking().into()), ("LACKING", what.into())];
        Self { emulator: Emulator::new(), env }
    }

    /// A system whose verbs give one of the answers of `c/answers.c`.
    pub fn answering(answer: &str) -> Self {
        let env = vec![("LD_PRELOAD", c::answers().into()), ("ANSWER", answer.into())];
        Self { emulator: Emulator::new(), env }
    }

    pub fn on(self, emulator: Emulator) -> Self {
        Self { emulator, ..self }
    }

    pub fn env(name: &'static str, value: &str) -> Self {
        Self { emulator: Emulator::new(), env: vec![(name, value.into())] }
    }

    /// Runs `body` on the emulator with no device open.
    pub fn emulate(self, body: impl FnOnce(&Nic)) {
        // What the user has set for their own programs must not choose for a case.
        let emulator = self.emulator.env("MLX5_DIRECT_BACKEND", "").pedantic(true);
        self.env.into_iter().fold(emulator, |all, (name, value)| all.env(name, value)).test(body);
    }
}

impl Rig<'_> {
    /// Runs `case` as the variant `direct`, `verbs` or `softroce`. See [`cases!`](crate::cases).
    pub fn run(variant: &str, setup: impl Into<Setup>, case: fn(&Rig)) {
        run_variant(variant, setup.into(), case);
    }
}

fn run_variant(variant: &str, setup: Setup, case: fn(&Rig)) {
    match variant {
        "direct" => setup.emulate(|nic| run(Variant::Direct, Some(nic), case)),
        "verbs" => setup.emulate(|nic| run(Variant::Verbs, Some(nic), case)),
        "softroce" => softroce::test_with_env(&setup.env, || run(Variant::SoftRoce, None, case)),
        _ => panic!("there is no variant {variant}"),
    }
}

fn run(variant: Variant, nic: Option<&Nic>, case: fn(&Rig)) {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    let kept = nic.map_or_else(Objects::default, |nic| nic.stats().objects);
    let mut rig = Rig::new(variant, nic);
    rig.kept_contexts = kept.contexts;
    case(&rig);
    rig.assert_nothing_is_left(1);
    drop(rig);
    assert_eq!(descriptors(), before, "descriptors leaked");
    if let Some(nic) = nic {
        eventually(|| (nic.stats().objects == kept).then_some(()));
    }
}
