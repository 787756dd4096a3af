//! What `MLX5_DIRECT_REPORT=1` prints at exit.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, io, process};

/// Why a queue is left to its provider.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    OtherDevice,
    Bundled,
    OldCpu,
    Variable(&'static str),
    UnknownLayout,
    Xrc,
    Dc,
    RawPacket,
    TagMatching,
    MadeByMlx5dv,
    Exported,
    Shares,
    NoMemory,
}

impl Reason {
    fn text(self) -> String {
        let text = match self {
            Self::OtherDevice => "the device is not an mlx5 device",
            Self::Bundled => "the program uses its own bundled libibverbs",
            Self::OldCpu => "the CPU lacks SSSE3 or MOVBE",
            Self::Variable(name) => return format!("{name} is set"),
            Self::UnknownLayout => "the library cannot work with the queues of this libmlx5",
            Self::Xrc => "XRC",
            Self::Dc => "DC",
            Self::RawPacket => "raw packets",
            Self::TagMatching => "tag matching",
            Self::MadeByMlx5dv => "the QP or its CQ was made with options of mlx5dv",
            Self::Exported => "the QP, its CQ or its SRQ was exported with mlx5dv_init_obj",
            Self::Shares => "the QP shares a CQ or an SRQ with a queue that was left",
            Self::NoMemory => "there was no memory for the queue's wr_ids",
        };
        text.to_owned()
    }
}

/// The most QP numbers that are printed for one reason.
const EXAMPLES: usize = 8;

#[derive(Default)]
struct Left {
    count: u64,
    qpns: Vec<u32>,
}

struct Counts {
    made: u64,
    left: BTreeMap<Reason, Left>,
}

impl Counts {
    const NONE: Self = Self { made: 0, left: BTreeMap::new() };
}

static COUNTS: Mutex<Counts> = Mutex::new(Counts::NONE);
/// The process that the counts belong to. A forked child does not report its parent's QPs.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(crate) fn is_on() -> bool {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| {
        env::var_os("MLX5_DIRECT_REPORT").is_some_and(|value| !value.is_empty() && value != "0")
    });
    *IS_ON
}

fn count(change: impl FnOnce(&mut Counts)) {
    if is_on() {
        let counts = &mut *COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
        if OWNER.swap(process::id(), Relaxed) != process::id() {
            *counts = Counts::NONE;
        }
        change(counts);
    }
}

pub(crate) fn opened_device() {
    count(|_| {});
}

pub(crate) fn made_qp() {
    count(|counts| counts.made += 1);
}

pub(crate) fn left_qp(qpn: u32, reason: Reason) {
    count(|counts| {
        let left = counts.left.entry(reason).or_default();
        left.count += 1;
        if left.qpns.len() < EXAMPLES {
            left.qpns.push(qpn);
        }
    });
}

/// Whether this process has a report. The shells and launchers that inherit the variable have none.
fn has_report() -> bool {
    // SAFETY: the name is a C string, and nothing is loaded.
    let verbs = || unsafe {
        libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
    };
    match OWNER.load(Relaxed) {
        0 => is_on() && !verbs().is_null(),
        owner => owner == process::id(),
    }
}

extern "C" fn print() {
    if !has_report() {
        return;
    }
    let Counts { made, left } = &*COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    let taken = made.saturating_sub(left.values().map(|left| left.count).sum());
    let prefix = format!("mlx5-direct[{}]:", process::id());
    let mut text = format!("{prefix} accelerated {taken} of {made} QPs\n");
    for (reason, Left { count, qpns }) in left {
        let qpns: Vec<_> = qpns.iter().map(|qpn| format!("{qpn:#x}")).collect();
        let more = if *count > EXAMPLES as u64 { ", ..." } else { "" };
        text += &format!("{prefix} left {count} ({}{more}): {}\n", qpns.join(", "), reason.text());
    }
    // The program may have closed its standard error. One write keeps a job's reports apart.
    _ = io::stderr().write_all(text.as_bytes());
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = print;
