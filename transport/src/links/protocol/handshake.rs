//! Opening and closing.
//!
//! Both sides run the same steps, so either or both may begin. A side accepts its peer only when a
//! hello names its own new endpoint, which a stale hello cannot do.
//!
//! ```text
//! Connecting      -- hello ---------------------->  Connecting
//! ReadyToReceive  <---------- hello, naming you --
//!                 -- hello, naming you; ready --->  Open
//! Open            <------------ acknowledgement --
//! ```

use super::congestion::CongestionWindow;
use super::{Connection, FIRST, Owed, State, Timer};
use crate::links::error::LinkError;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Header, Hello};

/// What the caller must do about a hello from the connection's peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HelloAction {
    /// Drop it: the hello belongs to an earlier connection.
    Stale,
    /// Only send the control packet that is owed.
    Answer,
    /// Make the link ready to receive, and then call [`Connection::accept_peer`].
    Accept,
    /// End the connection: the peer has abandoned it, and begun another.
    Replaced,
}

impl<P> Connection<P> {
    pub(crate) fn on_hello(&mut self, to: Endpoint, from: Endpoint, hello: &Hello) -> HelloAction {
        let epoch = hello.epoch.get();
        if epoch < self.remote_epoch {
            return HelloAction::Stale;
        }
        if self.state == State::Connecting {
            (self.remote, self.remote_epoch) = (from, epoch);
        } else if epoch > self.remote_epoch {
            return HelloAction::Replaced;
        } else if from != self.remote {
            return HelloAction::Stale;
        }
        self.owed.control = true;
        if to != self.local {
            return HelloAction::Answer;
        }
        self.timer.has_heard = true;
        match self.state {
            State::Connecting => return HelloAction::Accept,
            State::ReadyToReceive if hello.is_ready != 0 => self.state = State::Open,
            _ => {}
        }
        HelloAction::Answer
    }

    /// Accepts the peer that sent `hello`, with the smaller of the two windows.
    pub(crate) fn accept_peer(&mut self, hello: &Hello, lossy: bool) {
        (self.window, self.lossy) = (self.window.min(hello.window.get()), lossy);
        self.return_at = self.window / 2;
        self.congestion = CongestionWindow::new(self.window, FIRST);
        self.limit = FIRST.wrapping_add(self.window.into());
        self.state = if hello.is_ready == 0 { State::ReadyToReceive } else { State::Open };
    }

    /// Opens a connection that is its own peer, with no handshake.
    pub(crate) fn loop_back(&mut self) {
        (self.remote, self.state) = (self.local, State::Open);
        self.acknowledge_self();
    }

    /// Has a loopback connection acknowledge its own packets, and return their credits.
    pub(crate) fn acknowledge_self(&mut self) {
        (self.acked, self.limit) =
            (self.received, self.counts.consumed.wrapping_add(self.window.into()));
        (self.peer_consumed, self.reported) = (self.counts.consumed, self.counts.consumed);
        self.owed = Owed::default();
    }

    /// The packet that tells the peer of the connection's end. The packet acknowledges
    /// what has arrived, unless the `cause` may be that the last of that was refused.
    pub(crate) fn reset(&self, cause: LinkError) -> Header {
        let is_clean =
            matches!(cause, LinkError::Closed | LinkError::Aborted | LinkError::TimedOut);
        Header::reset(self.remote, self.local, cause, is_clean.then_some(self.received))
    }

    /// Returns whether a reset ends the connection. If this side began it, and the peer rejects
    /// only our guess at its endpoint, the handshake goes on.
    pub(crate) fn on_reset(&mut self, from: Endpoint, cause: LinkError, ours: bool) -> bool {
        if self.state != State::Connecting {
            return from == self.remote;
        }
        if cause == LinkError::Refused || !ours {
            return true;
        }
        if from == self.remote {
            self.remote = Endpoint::NONE;
        }
        false
    }

    /// Starts to send close packets, which repeat until the peer answers.
    pub(crate) fn close(&mut self) {
        (self.state, self.owed.probe) = (State::Closing, true);
        self.timer = Timer::new();
    }
}
