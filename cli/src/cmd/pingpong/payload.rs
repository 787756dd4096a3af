//! What the messages hold.
//!
//! A stock program sends from the buffer that it receives into. So a stock server echoes, and a
//! stock client sends its first message over and over. That one is all `STOCK_FILL`, but with `-c`
//! each page starts with 0, which a server with `-c` looks for in the last message.

use anyhow::Result;

use crate::common::pattern::{compare, fill};

const STOCK_FILL: u8 = 0x7b;
/// The smallest page. The peer's is a multiple of it.
const PAGE: usize = 4096;

/// Our client's messages: other bytes at every offset in every round.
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

    /// Holds `message` against the payload that was last got.
    pub(super) fn verify(&self, message: &[u8]) -> Result<()> {
        compare(message, &self.bytes)
    }
}

/// A server's check of its client, which the first message shows to be a stock one or ours.
pub(super) struct Audit {
    ours: Payloads,
    stock: Option<Vec<u8>>,
}

impl Audit {
    pub(super) fn new(size: usize, rounds: u32) -> Self {
        Self { ours: Payloads::new(size, rounds), stock: None }
    }

    pub(super) fn verify(&mut self, round: u32, message: &[u8]) -> Result<()> {
        let is_stock =
            |(at, byte): (usize, &u8)| *byte == STOCK_FILL || (*byte, at % PAGE) == (0, 0);
        if round == 0 && message.iter().enumerate().all(is_stock) {
            self.stock = Some(message.to_vec());
        }
        match &self.stock {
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
    fn our_client_is_never_taken_for_a_stock_one() {
        for size in 1..=16 {
            let (mut client, mut audit) = (Payloads::new(size, 3), Audit::new(size, 3));
            let first = client.get(0).to_vec();
            audit.verify(0, &first).unwrap();
            assert!(audit.verify(1, &first).is_err());
            assert!(audit.verify(1, &vec![STOCK_FILL; size]).is_err());
        }
    }

    #[test]
    fn a_stock_client_must_repeat_its_first_message() {
        let mut audit = Audit::new(2, 3);
        audit.verify(0, &[0, STOCK_FILL]).unwrap();
        audit.verify(1, &[0, STOCK_FILL]).unwrap();
        assert!(audit.verify(2, &[STOCK_FILL; 2]).is_err());
    }
}
