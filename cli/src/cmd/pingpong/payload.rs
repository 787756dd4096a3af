//! What the messages hold.
//!
//! `ibv_rc_pingpong` sends from the buffer that it receives into. So its server echoes, and its
//! client repeats its first message. That message is all `UPSTREAM_FILL`, except that with `-c`
//! each page starts with 0, which a server with `-c` looks for in the last message.

use anyhow::Result;

use crate::common::pattern::{compare, fill};

const UPSTREAM_FILL: u8 = 0x7b;
/// The smallest page size. The peer's page size is a multiple of it.
const PAGE: usize = 4096;

/// Our client's messages, which differ in every round.
pub(super) struct Payloads {
    bytes: Vec<u8>,
    rounds: u32,
}

impl Payloads {
    pub(super) fn new(size: usize, rounds: u32) -> Self {
        Self { bytes: vec![0; size], rounds }
    }

    pub(super) fn get(&mut self, round: u32) -> &[u8] {
        fill(&mut self.bytes, u64::from(round) << 32);
        if round + 1 == self.rounds {
            self.bytes.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0);
        }
        &self.bytes
    }

    /// Compares `message` with the payload that [`get`](Self::get) last returned.
    pub(super) fn verify(&self, message: &[u8]) -> Result<()> {
        compare(message, &self.bytes)
    }
}

/// A server's check of its client, whose first message shows whether it is upstream's or ours.
pub(super) struct ClientCheck {
    ours: Payloads,
    /// The first message of an upstream client.
    upstream: Option<Vec<u8>>,
}

impl ClientCheck {
    pub(super) fn new(size: usize, rounds: u32) -> Self {
        Self { ours: Payloads::new(size, rounds), upstream: None }
    }

    pub(super) fn verify(&mut self, round: u32, message: &[u8]) -> Result<()> {
        let is_upstream =
            |(at, byte): (usize, &u8)| *byte == UPSTREAM_FILL || (*byte, at % PAGE) == (0, 0);
        if round == 0 && message.iter().enumerate().all(is_upstream) {
            self.upstream = Some(message.to_vec());
        }
        match &self.upstream {
            Some(first) => compare(message, first),
            None => compare(message, self.ours.get(round)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_and_any_stale_round_is_caught() {
        let mut payloads = Payloads::new(4100, 600);
        let earlier: Vec<_> = (0..599).map(|round| payloads.get(round).to_vec()).collect();
        let mut last = payloads.get(599).to_vec();
        assert!(earlier.iter().all(|stale| payloads.verify(stale).is_err()));
        for at in 0..last.len() {
            last[at] ^= 1;
            let error = payloads.verify(&last).unwrap_err().to_string();
            assert!(error.starts_with(&format!("byte {at} of 4100 ")), "{error}");
            last[at] ^= 1;
        }
        payloads.verify(&last).unwrap();
    }

    #[test]
    fn our_client_is_never_taken_for_an_upstream_one() {
        for size in 1..=16 {
            let (mut client, mut check) = (Payloads::new(size, 3), ClientCheck::new(size, 3));
            let first = client.get(0).to_vec();
            check.verify(0, &first).unwrap();
            assert!(check.verify(1, &first).is_err());
            assert!(check.verify(1, &vec![UPSTREAM_FILL; size]).is_err());
        }
    }

    #[test]
    fn an_upstream_client_must_repeat_its_first_message() {
        let mut check = ClientCheck::new(2, 3);
        check.verify(0, &[0, UPSTREAM_FILL]).unwrap();
        check.verify(1, &[0, UPSTREAM_FILL]).unwrap();
        assert!(check.verify(2, &[UPSTREAM_FILL; 2]).is_err());
    }
}
