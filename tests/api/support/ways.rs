//! Running a case each of three ways.

use std::ffi::OsString;

use mlx5_emulator::{Emulator, Nic, Objects};

use super::{Rig, eventually, fixtures, softroce};

/// Makes a test of each listed case, for each listed way.
///
/// `NAME = FUNCTION` runs a function under another name, and `on SETUP` gives it a [`Setup`] or an
/// [`Emulator`]. On Soft-RoCE only the environment of a set-up counts.
macro_rules! cases {
    ($ways:tt: $($name:ident $(= $case:ident)? $(on $setup:expr)?),+ $(,)?) => {
        $(cases!(@case $ways $name [$($case)? $name] [$($setup,)? mlx5_emulator::Emulator::new()]);)+
    };
    (@case [$($way:ident),+] $name:ident [$case:ident $($_:ident)?] [$setup:expr $(, $default:expr)?]) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            $(
                #[test]
                fn $way() {
                    $crate::support::Setup::from($setup).$way(super::$case);
                }
            )+
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Direct,
    Verbs,
    SoftRoce,
}

/// The device and the environment that a case runs in.
pub(crate) struct Setup {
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
    pub(crate) fn lacking(what: &str) -> Self {
        let env = vec![("LD_PRELOAD", fixtures::lacking().into()), ("LACKING", what.into())];
        Self { emulator: Emulator::new(), env }
    }

    pub(crate) fn env(name: &'static str, value: &str) -> Self {
        Self { emulator: Emulator::new(), env: vec![(name, value.into())] }
    }

    pub(crate) fn direct(self, case: fn(&Rig)) {
        self.emulate(|nic| run(Way::Direct, Some(nic), case));
    }

    pub(crate) fn verbs(self, case: fn(&Rig)) {
        self.emulate(|nic| run(Way::Verbs, Some(nic), case));
    }

    pub(crate) fn softroce(self, case: fn(&Rig)) {
        softroce::test(&self.env, || run(Way::SoftRoce, None, case));
    }

    /// Runs `body` on the emulator with no device open.
    pub(crate) fn emulate(self, body: impl FnOnce(&Nic)) {
        // What the user has set for their own programs must not choose for a case.
        let emulator = self.emulator.env("MLX5_DIRECT_BACKEND", "");
        self.env.into_iter().fold(emulator, |all, (name, value)| all.env(name, value)).test(body);
    }
}

fn run(way: Way, nic: Option<&Nic>, case: fn(&Rig)) {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    let rig = Rig::new(way, nic);
    case(&rig);
    rig.assert_nothing_is_left(1);
    drop(rig);
    assert_eq!(descriptors(), before, "descriptors leaked");
    if let Some(nic) = nic {
        eventually(|| (nic.stats().objects == Objects::default()).then_some(()));
    }
}
