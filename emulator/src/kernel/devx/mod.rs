//! DEVX: commands in the firmware's own format, on memory that the program has registered for them.
//!
//! The objects are those of verbs, so a command can mix the two, as on a card.

mod caps;
mod events;
mod format;
mod mkey;
mod modify;
mod qp;
mod queues;
mod umem;

use rustix::io::{Errno, Result};

pub(super) use self::events::{EventChannel, Subscription};
use self::format::{Answer, Fields, HEADER_BYTES, NUMBER, OPCODE, Refusal, STATUS, Status};
use super::abi::{Command, DRIVER_NS};
use super::call::{Call, ensure};
use super::objects::Kind;
use super::{Host, Kernel};
use crate::config::trace;

const QUERY_HCA_CAP: u32 = 0x100;
const CREATE_MKEY: u32 = 0x200;
const CREATE_CQ: u32 = 0x400;
const CREATE_QP: u32 = 0x500;
const QUERY_QP: u32 = 0x50b;
const CREATE_DCT: u32 = 0x710;
const CREATE_XRQ: u32 = 0x717;
const QUERY_HCA_VPORT_CONTEXT: u32 = 0x762;
const QUERY_LAG: u32 = 0x842;
const CREATE_RMP: u32 = 0x90c;

/// The attribute that holds an object's handle.
const HANDLE: u16 = DRIVER_NS;

impl<H: Host> Kernel<H> {
    /// Serves any method of DEVX that destroys nothing.
    pub(super) fn devx(&mut self, call: &mut Call, method: Command) -> Result<()> {
        ensure(self.contexts[call.context].devx, Errno::INVAL)?;
        match method {
            Command::DevxQueryEqn => self.query_eqn(call),
            Command::DevxSubscribeEvent => self.subscribe_event(call),
            Command::DevxAllocEventChannel => self.alloc_event_channel(call),
            Command::DevxRegUmem => self.reg_umem(call),
            Command::DevxOther => self.firmware_command(call, method, DRIVER_NS),
            _ => self.firmware_command(call, method, DRIVER_NS + 1),
        }
    }

    /// Runs the command in attribute `id`, and puts its reply in the next. A refusal by the firmware
    /// has a reply too.
    fn firmware_command(&mut self, call: &mut Call, method: Command, id: u16) -> Result<()> {
        ensure(call.len(id).min(call.len(id + 1)) >= HEADER_BYTES, Errno::INVAL)?;
        let bytes = call.input_bytes(id, call.len(id))?;
        call.probe(id + 1)?;
        let command = Fields(&bytes);
        let opcode = command.get(OPCODE);
        let answer = match (method, opcode) {
            (Command::DevxOther, QUERY_HCA_CAP) => Ok(self.query_hca_cap(command)),
            (Command::DevxOther, QUERY_LAG) => Ok(self.query_lag()),
            (Command::DevxOther, QUERY_HCA_VPORT_CONTEXT) => self.query_vport(call, command),
            (Command::DevxCreate, _) => self.create_object(call, command),
            (Command::DevxModify, _) => self.modify_qp_context(call, command),
            (Command::DevxQuery, QUERY_QP) => self.query_qp_context(call, command),
            _ => Err(Errno::OPNOTSUPP.into()),
        };
        match answer {
            Ok(reply) => call.reply_bytes(id + 1, &reply),
            Err(Refusal::Kernel(errno)) => {
                trace!(self.nic.config, "DEVX command {opcode:#x}: {errno}");
                return Err(errno);
            }
            Err(Refusal::Firmware(status, why)) => {
                trace!(self.nic.config, "DEVX command {opcode:#x}: {why}");
                call.reply_bytes(id + 1, &format::reply_with(0, &[(STATUS, status as u32)]));
                return Err(Errno::REMOTEIO);
            }
        }
        Ok(())
    }

    fn create_object(&mut self, call: &mut Call, command: Fields) -> Answer<Vec<u8>> {
        let whole = |bits: usize| match command.0.len() >= bits / 8 {
            true => Ok(command),
            false => Err(Refusal::Firmware(Status::InputLength, "the command is cut short")),
        };
        let handle = match command.get(OPCODE) {
            CREATE_MKEY => self.create_mkey(call, whole(0x280)?),
            CREATE_CQ => self.create_devx_cq(call, whole(0x880)?),
            CREATE_RMP => self.create_rmp(call, whole(0x880)?),
            CREATE_XRQ => self.create_xrq(call, whole(0xa80)?),
            CREATE_QP => self.create_devx_qp(call, whole(0x880)?),
            CREATE_DCT => self.create_dct(call, whole(0x400)?),
            _ => Err(Errno::OPNOTSUPP.into()),
        }?;
        let object = &mut self.objects[handle];
        object.devx = true;
        call.reply_handle(HANDLE, handle.into());
        let number = if object.kind == Kind::Mkey { object.number >> 8 } else { object.number };
        Ok(format::reply_with(0, &[(NUMBER, number)]))
    }

    /// The handle of the caller's object that a command names by its number.
    fn numbered(&self, call: &Call, kind: Kind, number: u32) -> Answer<u32> {
        let handle = self.handle_of(kind, number);
        let own = handle.filter(|handle| self.lookup(call, kind, *handle).is_ok());
        own.ok_or(Refusal::Firmware(Status::Resource, "it names an object that the context lacks"))
    }

    /// The kind of the object that `DevxDestroy` names.
    pub(super) fn devx_kind(&self, call: &Call) -> Result<Kind> {
        let handle = call.handle(HANDLE)?;
        let live = self.objects.get(handle).filter(|object| object.devx).map(|object| object.kind);
        let detached = &self.contexts[call.context].detached;
        let mut kinds = [Kind::Mkey, Kind::Qp, Kind::Srq, Kind::Cq].into_iter();
        // Every key is DEVX's, so any other handle then fails as one of the wrong kind.
        let gone = kinds.find(|kind| detached.contains_key(&(*kind, handle)));
        Ok(live.or(gone).unwrap_or(Kind::Mkey))
    }
}
