//! Deadlines, and the loop that blocks until a result is ready.

use std::hint;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::links::Progress;

/// How long a wait polls with no event before it sleeps, by default.
pub(crate) const SPIN: Duration = Duration::from_micros(50);

/// A time-out and its start. Storing the end instead would overflow for a long time-out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    start: Instant,
    pub(crate) timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    /// The time that is left, if there is any.
    pub(crate) fn left(self) -> Option<Duration> {
        self.timeout.checked_sub(self.start.elapsed()).filter(|left| !left.is_zero())
    }

    pub(crate) fn extended(self, extra: Duration) -> Self {
        Self { timeout: self.timeout.saturating_add(extra), ..self }
    }

    /// The earlier of this deadline and `left` from now.
    pub(crate) fn within(self, left: Duration) -> Self {
        Self { timeout: self.timeout.min(self.start.elapsed().saturating_add(left)), ..self }
    }
}

/// Makes progress until `outcome` returns a value or the time is up. Sleeps after `spin` with no
/// event.
pub(crate) fn until<P: Progress, T, E: From<Error>>(
    state: &mut P,
    spin: Duration,
    timeout: Duration,
    mut outcome: impl FnMut(&mut P) -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    if let Some(value) = outcome(state)? {
        return Ok(Some(value));
    }
    let (deadline, mut last_event) = (Deadline::after(timeout), Instant::now());
    loop {
        let is_idle = state.progress() == 0;
        if let Some(value) = outcome(state)? {
            return Ok(Some(value));
        }
        match deadline.left() {
            None => return Ok(None),
            Some(_) if !is_idle => last_event = Instant::now(),
            Some(_) if last_event.elapsed() < spin => hint::spin_loop(),
            Some(left) => state.worker().wait(left)?,
        }
    }
}
