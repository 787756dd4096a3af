//! What the kernel does and answers once a device has failed or gone.

use rustix::io::{Errno, Result};

use super::abi::Command;
use super::call::Call;
use super::{Host, Kernel};
use crate::nic::device::Health;

/// The answer of `mlx5_ib` in its internal-error state, where it aborts most firmware commands
/// with `ENOLINK`.
fn when_dead(command: Command) -> Result<()> {
    match command {
        // These need no firmware.
        Command::AllocAsyncEvent
        | Command::CreateCompChannel
        | Command::DevxAllocEventChannel
        | Command::DevxSubscribeEvent
        | Command::DevxQueryEqn
        | Command::CreateAh
        | Command::QueryDevice
        | Command::QueryGidTable
        | Command::QueryGidEntry => Ok(()),
        // These depend on the QP, so their handlers ask `check_firmware`.
        Command::CreateQp | Command::ExCreateQp | Command::ModifyQp | Command::ExModifyQp => Ok(()),
        Command::GetContext => Err(Errno::AGAIN),
        // The kernel fills in a key with a UMR of its own, which it refuses to post.
        Command::RegMr | Command::ReregMr | Command::RegDmabufMr => Err(Errno::IO),
        // The kernel pretends that a dead device has let go of a group.
        Command::DetachMcast => Ok(()),
        // DEVX passes on the error of the command interface.
        Command::DevxOther | Command::DevxCreate | Command::DevxModify | Command::DevxQuery => {
            Err(Errno::NXIO)
        }
        _ => Err(Errno::NOLINK),
    }
}

impl<H: Host> Kernel<H> {
    /// Fails a command that the caller's device can no longer serve. None that destroys comes here.
    pub(super) fn check_health(&self, call: &Call, command: Option<Command>) -> Result<()> {
        match (self.nic.devices[self.device(call)].health, command) {
            (Health::Working, _)
            | (
                Health::Failed,
                Some(Command::QueryGidTable | Command::QueryGidEntry | Command::DetachMcast),
            ) => Ok(()),
            (Health::Dead, _) => command.map_or(Ok(()), when_dead),
            (Health::Failed | Health::Unplugged, _) => Err(Errno::IO),
        }
    }

    /// Fails as a firmware command does on a dead device.
    pub(super) fn check_firmware(&self, call: &Call) -> Result<()> {
        match self.nic.devices[self.device(call)].health {
            Health::Dead => Err(Errno::NOLINK),
            _ => Ok(()),
        }
    }

    /// Disassociates every context from a device. A program's UAR pages stay mapped, and nothing
    /// reads them any more.
    pub(crate) fn unplug(&mut self, device: usize) {
        self.nic.fail_device(device, Health::Unplugged);
        for context in self.contexts.select(|context| context.device == device) {
            self.contexts[context].detached = self.remove_all(context);
            self.nic.clock.detach(context);
            for (channel, _) in self.event_channels.iter().filter(|(_, it)| it.context == context) {
                self.host.hang_up(*channel);
            }
            self.channels.retain(|channel, owner| {
                if *owner == context {
                    self.host.hang_up(*channel);
                }
                *owner != context
            });
        }
    }
}
