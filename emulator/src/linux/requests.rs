//! The emulator's end of the control socket.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::supervisor::Supervisor;
use crate::control::{self, Reply, Request};
use crate::nic::{AsyncEvent, State};

/// A client sends each request in one piece and then reads, so nothing should ever wait this long.
const PATIENCE: Duration = Duration::from_secs(5);

impl Supervisor<'_> {
    /// Serves one request. Returns false when the client has gone.
    pub(super) fn serve_client(&mut self, stream: &UnixStream) -> bool {
        let _ = (stream.set_read_timeout(Some(PATIENCE)), stream.set_write_timeout(Some(PATIENCE)));
        let Ok(request) = control::receive(stream) else { return false };
        let reply = self.obey(request);
        self.settle();
        // The client must not run on past a breach that ends the run.
        self.failure.is_some() || control::send(stream, &reply).is_ok()
    }

    fn obey(&mut self, request: Request) -> Result<Reply, String> {
        // What the program did before it asked comes first.
        if !self.paused {
            self.kernel.nic.run_until_idle();
            self.settle();
        }
        self.kernel.nic.config.trace(format_args!("control: {request:x?}"));
        let nic = &mut self.kernel.nic;
        match request {
            Request::SetLink(device, _) | Request::FailDevice(device)
                if device >= nic.ports.len() =>
            {
                return Err(format!("there is no device {device}"));
            }
            Request::FailQp(qpn) | Request::CutOff(qpn, _) | Request::Inject(qpn, ..)
                if nic.qps.get(qpn).is_none() =>
            {
                return Err(format!("there is no QP {qpn:#x}"));
            }
            Request::FailQp(qpn) if nic.qps[qpn].state() == State::Reset => {
                return Err(format!("QP {qpn:#x} is in RESET, and cannot fail"));
            }
            Request::SetPaused(paused) => self.paused = paused,
            Request::Step => return Ok(Reply::Progress(nic.step())),
            Request::RunUntilIdle => nic.run_until_idle(),
            Request::Advance(duration) => nic.advance(duration),
            Request::SetLink(device, up) => nic.set_link(device, up),
            Request::FailDevice(device) => nic.fail_device(device),
            Request::FailQp(qpn) => nic.fail_qp(qpn, Some(AsyncEvent::QpFatal)),
            Request::CutOff(qpn, cut_off) => nic.qps[qpn].faults.cut_off = cut_off,
            Request::Inject(qpn, skip, fault) => nic.qps[qpn].faults.plan(skip, fault),
            Request::Stats => return Ok(Reply::Stats(self.kernel.stats())),
            Request::CatchBreaches => self.caught = Some(Vec::new()),
            Request::TakeBreaches => {
                return Ok(Reply::Breaches(self.caught.take().unwrap_or_default()));
            }
        }
        Ok(Reply::Done)
    }
}
