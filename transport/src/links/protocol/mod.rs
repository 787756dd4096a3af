//! One connection's protocol, as a state machine that does no I/O and reads no clock.
//!
//! Every link has the handshake, the credits and the keep-alive. Only UD, which is *lossy*, also
//! keeps, acknowledges, reorders and retransmits packets.
//!
//! The caller feeds in packets and the time, and then sends what the connection [owes](Owed).

mod congestion;
pub(super) mod retransmit;

pub(super) mod stream;
pub(super) mod timer;

pub(super) mod handshake;

use std::collections::VecDeque;

use self::congestion::{CongestionWindow, RoundTrip};
use self::retransmit::List;
use super::wire::id::Endpoint;
use super::wire::packet::{BaseHeader, Counts, Header, Sack, kind};

/// Nanoseconds since any start.
pub(super) type Time = u64;

/// The first sequence number. It is close to the wrap, so that even short runs exercise that.
const FIRST: u32 = 0u32.wrapping_sub(256);

/// The credits beyond the window that only replies may use. A paused receiver may hold a whole
/// window of messages, and its own gets must still complete.
pub(super) const REPLY_CREDITS: i32 = 8;

/// How far `a` is after `b`.
#[inline(always)]
pub(super) fn distance(a: u32, b: u32) -> i32 {
    a.wrapping_sub(b) as i32
}

#[derive(Default)]
struct Timer {
    /// A packet has come since the last tick.
    has_heard: bool,
    /// A probe has been sent since the peer was last heard.
    has_probed: bool,
    /// When the first such probe was sent, or else the tick after the peer was last heard.
    since: Time,
    /// When to retransmit or probe; 0 while nothing is awaited.
    due: Time,
    /// Changes whenever the peer has made progress.
    progress: u32,
    backoff: u8,
}

impl Timer {
    fn new() -> Self {
        Self { has_heard: true, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    Connecting,
    /// This side can receive, but the peer may not be able to yet.
    ReadyToReceive,
    Open,
    /// All of this side's packets have arrived, and it waits for the peer's close.
    Closing,
}

/// What has to be sent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Owed {
    /// A hello, an acknowledgement or a close, depending on the state.
    control: bool,
    /// The acknowledgement must ask for one in return.
    probe: bool,
    /// Some unacknowledged packets are marked as lost.
    resend: bool,
}

/// A control packet that is due.
pub(super) enum OwedControl {
    /// The caller supplies the body.
    Hello(Header),
    Ack(Header, Sack),
}

/// One side of a connection, which receives packets of type `P`.
pub(super) struct Connection<P> {
    local: Endpoint,
    /// Only a guess until the state is past [`State::Connecting`].
    remote: Endpoint,
    remote_epoch: u64,
    state: State,
    lossy: bool,
    window: u16,
    owed: Owed,

    counts: Counts,
    /// `counts.consumed` as it was last sent to the peer.
    reported: u32,
    /// How many free credits are worth a packet of their own.
    return_at: u16,

    /// The first sequence number that has not been acknowledged.
    acked: u32,
    /// How many packets the peer has consumed, counted from the first sequence number.
    peer_consumed: u32,
    /// The first sequence number that has no credit, or lies beyond the congestion window.
    limit: u32,
    unacked: List,
    /// Some lost packets lie beyond the congestion window, and have not been sent again.
    has_deferred: bool,
    congestion: CongestionWindow,
    round_trip: RoundTrip,

    /// The number of the next packet to arrive.
    received: u32,
    /// `received` as it was last sent to the peer.
    reported_received: u32,
    /// The packets from `received` on, while there is a gap. Boxed, because gaps are rare.
    #[allow(clippy::box_collection)]
    early: Option<Box<VecDeque<Option<P>>>>,

    timer: Timer,
}

impl<P> Connection<P> {
    /// A connection that owes its first hello, in which it offers `window`.
    pub(super) fn new(local: Endpoint, window: u16) -> Self {
        let counts = Counts { next: FIRST, consumed: FIRST };
        Self {
            local,
            remote: Endpoint::NONE,
            remote_epoch: 0,
            state: State::Connecting,
            lossy: false,
            window,
            owed: Owed { control: true, ..Owed::default() },
            counts,
            reported: FIRST,
            return_at: 0,
            acked: FIRST,
            limit: FIRST,
            peer_consumed: FIRST,
            unacked: List::EMPTY,
            has_deferred: false,
            congestion: CongestionWindow::new(window, FIRST),
            round_trip: RoundTrip::default(),
            received: FIRST,
            reported_received: FIRST,
            early: None,
            timer: Timer::new(),
        }
    }

    #[inline(always)]
    pub(super) fn local(&self) -> Endpoint {
        self.local
    }

    pub(super) fn window(&self) -> u16 {
        self.window
    }

    pub(super) fn remote(&self) -> Endpoint {
        self.remote
    }

    #[inline(always)]
    pub(super) fn state(&self) -> State {
        self.state
    }

    /// Whether [`take_control`](Self::take_control) or [`resend`](Self::resend) has anything to send.
    #[inline]
    pub(super) fn owes(&self) -> bool {
        self.owed != Owed::default() || self.owes_credit()
    }

    /// Takes the control packet that is due, if one is.
    pub(super) fn take_control(&mut self) -> Option<OwedControl> {
        if !(self.owed.control || self.owed.probe || self.owes_credit()) {
            return None;
        }
        // A peer that has run out of credits likely has more to send. If that went unreported, its next
        // burst would run out again.
        let has_run_out = distance(self.received, self.reported) >= self.window.into();
        self.return_at = if has_run_out { 1 } else { self.window / 2 };
        let probe = std::mem::take(&mut self.owed.probe);
        (self.owed.control, self.reported_received, self.reported) =
            (false, self.received, self.counts.consumed);
        let kind = match self.state {
            State::Connecting | State::ReadyToReceive => {
                return Some(OwedControl::Hello(Header::hello(self.remote, self.local)));
            }
            // The answer to a close must not be a close, or the two sides would never stop.
            State::Closing if probe => kind::CLOSE,
            _ if probe => kind::PROBE,
            _ => kind::ACK,
        };
        Some(OwedControl::Ack(self.header(BaseHeader::new(kind, self.local.bits())), self.sack()))
    }

    /// Arranges to ask the peer for an acknowledgement.
    pub(super) fn probe(&mut self) {
        self.owed.probe = true;
    }

    /// Arranges to acknowledge the packets that have arrived, unless that has been done.
    pub(super) fn acknowledge(&mut self) {
        let reported = self.received == self.reported_received || self.received == self.reported;
        self.owed.control |= self.lossy && !reported;
    }
}
