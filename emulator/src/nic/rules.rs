//! The rules that the emulator checks. `docs/internals/hardware-rules.md` states each under the
//! same name.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! rules {
    ($($variant:ident = $name:literal, $text:literal;)+) => {
        /// A hardware rule that the emulator checks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Rule {
            $(#[doc = concat!("`", $name, "`: ", $text, ".")] $variant,)+
        }

        impl Rule {
            /// All the rules that the emulator checks.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Returns the rule's name, as the emulator's reports print it.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            const fn text(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }
        }
    };
}

rules! {
    WqeIndex = "wqe-index", "a WQE carries the 16-bit producer count at its first block";
    WqeQpn = "wqe-qpn", "a WQE carries the number of its own QP";
    WqeSize = "wqe-size", "ds counts exactly the segments of a WQE, within the device's limit";
    WqeReserved = "wqe-reserved", "the unused bytes of a control segment are zero";
    DataLength = "data-length", "a data segment is never empty, since length 0 means 2 GiB";
    SqOverrun = "sq-overrun", "a send ring holds no more blocks than CQEs have freed";
    WqeLive = "wqe-live", "a published WQE does not change until a CQE retires it";
    UmrFence = "umr-fence", "the WQE after a UMR that has yet to complete has a fence";
    EthInline = "eth-inline", "the first 18 bytes of a frame are inline, on a device that needs them";
    DoorbellRecord = "doorbell-record", "the doorbell record ends at a WQE's end, and is written before the doorbell";
    DoorbellValue = "doorbell-value", "a doorbell is the first 8 bytes of a published WQE";
    DoorbellPage = "doorbell-page", "a doorbell goes to the UAR page that its queue was created on";
    BlueFlameCopy = "blueflame-copy", "a BlueFlame copy equals the WQE in the ring";
    BlueFlameHalf = "blueflame-half", "successive doorbells use alternate halves of a register";
    BlueFlamePage = "blueflame-page", "a page without write-combining takes 8-byte doorbells only";
    RqOverrun = "rq-overrun", "a receive queue holds no more entries than it has";
    SrqLink = "srq-link", "the link of a posted SRQ entry leads to an entry that is not posted";
    CqConsumer = "cq-consumer", "a CQ's consumer index never passes the last CQE written";
    CqArm = "cq-arm", "arming writes the doorbell record first, and counts the events received";
}

impl Rule {
    /// Returns whether a published source shows that a card minds a violation of this rule. Only
    /// such a rule stops a program by default.
    pub(crate) const fn is_confirmed(self) -> bool {
        matches!(
            self,
            Self::WqeIndex
                | Self::WqeQpn
                | Self::WqeSize
                | Self::DataLength
                | Self::SqOverrun
                | Self::WqeLive
                | Self::EthInline
                | Self::RqOverrun
                | Self::SrqLink
        )
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The result of a check: the rule that was broken, and how.
pub(crate) type Checked = Result<(), (Rule, String)>;

/// Returns a failed [`Checked`], with a formatted detail, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $rule:expr, $($detail:tt)+) => {
        if !$condition {
            return Err(($rule, format!($($detail)+)));
        }
    };
}

pub(super) use ensure;

/// A violation of a [`Rule`]. It prints as a report that names the queue and decodes the WQE.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[doc(alias = "violation")]
pub struct Breach {
    rule: Rule,
    queue: String,
    detail: String,
}

impl Breach {
    #[cold]
    pub(crate) fn new(rule: Rule, kind: &str, number: u32, detail: String) -> Self {
        Self { rule, queue: format!("{kind} {number:#x}"), detail }
    }

    /// Returns the rule that was broken.
    pub fn rule(&self) -> Rule {
        self.rule
    }

    pub(crate) fn queue(&self) -> &str {
        &self.queue
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, queue, detail } = self;
        write!(f, "{queue} broke rule {rule} ({}): {detail}", rule.text())
    }
}

impl std::error::Error for Breach {}
