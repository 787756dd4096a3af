//! The protocol of the control socket, over which a program under the emulator controls the NIC.
//!
//! The two ends may come from different releases, so variants are only ever added, at the end.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::Gid;
use crate::nic::fabric::faults::Fault;
use crate::nic::rules::Breach;
use crate::nic::stats::Stats;

/// The environment variable that is set for every program under an emulator.
pub const ENV_VAR: &str = "MLX5_EMULATOR";
/// The name of the control socket in the emulator's directory.
pub(crate) const SOCKET: &str = "control";
const LONGEST_MESSAGE: u64 = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    SetPaused(bool),
    Step,
    RunUntilIdle,
    Advance(Duration),
    SetLink(usize, bool),
    FailDevice(usize),
    FailQp(u32),
    DropTraffic(u32, bool),
    Inject(u32, u64, Fault),
    Stats,
    CatchViolations,
    TakeViolations,
    SetPort(usize, u8, bool),
    SetGid(usize, u8, u8, Option<Gid>),
    KillDevice(usize),
    Unplug(usize),
}

#[derive(Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a reply is sent as soon as it is made")]
pub(crate) enum Reply {
    Done,
    Progress(bool),
    Stats(Stats),
    Violations(Vec<Breach>),
}

/// Sends a message in one piece. Its only zero byte is its last.
pub(crate) fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&postcard::to_allocvec_cobs(message).map_err(io::Error::other)?)
}

/// Receives a message. The ends take turns, so there is never a second behind it.
pub(crate) fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    BufReader::new(stream.take(LONGEST_MESSAGE)).read_until(0, &mut bytes)?;
    postcard::from_bytes_cobs(&mut bytes).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_bytes_of_the_first_release() {
        let reply = |reply| postcard::to_allocvec(&Ok::<Reply, String>(reply)).unwrap();
        assert_eq!(reply(Reply::Done), [0, 0]);
        assert_eq!(reply(Reply::Progress(false)), [0, 1, 0]);
        assert_eq!(reply(Reply::Stats(Stats::default()))[..2], [0, 2]);
        assert_eq!(reply(Reply::Violations(Vec::new())), [0, 3, 0]);
        let request = |request| postcard::to_allocvec(&request).unwrap();
        assert_eq!(request(Request::DropTraffic(5, true)), [7, 5, 1]);
        assert_eq!(request(Request::TakeViolations), [11]);
    }
}
