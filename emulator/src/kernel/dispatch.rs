//! Decoding an ioctl, and choosing its handler.

use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN, CORE_OUT, Command, DRIVER_NS, INVOKE_WRITE, UHW_OUT, WRITE_CMD};
use super::call::{Call, ensure};
use super::objects::Kind;
use super::{Host, Kernel};
use crate::config::trace;
use crate::nic::memory::dma::Space;

/// The kind of object that a command destroys, if it destroys any.
fn destroyed_by(command: Command) -> Option<Kind> {
    Some(match command {
        Command::DestroyUar => Kind::Uar,
        Command::DevxDeregUmem => Kind::Umem,
        Command::DeallocMw => Kind::Mw,
        Command::DestroyFlow => Kind::Flow,
        Command::DeallocPd => Kind::Pd,
        Command::DestroyAh => Kind::Ah,
        Command::DeregMr => Kind::Mr,
        Command::DestroyCq => Kind::Cq,
        Command::DestroyQp => Kind::Qp,
        Command::DestroySrq => Kind::Srq,
        Command::CloseXrcd => Kind::Xrcd,
        Command::DestroyWq => Kind::Wq,
        Command::DestroyRwqIndTable => Kind::RwqIndTable,
        _ => return None,
    })
}

impl<H: Host> Kernel<H> {
    /// Serves the `RDMA_VERBS_IOCTL` whose header lies at `addr`. Nothing changes if it fails.
    pub(crate) fn ioctl(&mut self, context: u32, space: Space, addr: u64) -> Result<()> {
        let mut call = Call::read(&self.nic.dma, context, space, addr)?;
        let method = abi::method(call.header.object_id, call.header.method_id);
        let is_legacy = method == INVOKE_WRITE;
        let number = if is_legacy { call.value(WRITE_CMD)? } else { method };
        let command: Option<Command> =
            zerocopy::try_transmute!(number).ok().filter(|_| is_legacy == (number < INVOKE_WRITE));
        // On this error libibverbs falls back to the legacy command, if there is one.
        ensure(command.is_some() || is_legacy, Errno::PROTONOSUPPORT)?;
        self.nic.release_all();
        let result = self.run(&mut call, command);
        let name = || command.map_or(format!("command {number:#x}"), |known| format!("{known:?}"));
        match result {
            Ok(()) => trace!(self.nic.config, "context {context}: {}", name()),
            Err(errno) => trace!(self.nic.config, "context {context}: {}: {errno}", name()),
        }
        self.nic.dma.flush();
        // A command that the firmware refuses has its status in its reply.
        if matches!(result, Ok(()) | Err(Errno::REMOTEIO)) {
            call.commit();
        }
        result
    }

    /// `command` is `None` for a legacy command that the device lacks.
    fn run(&mut self, call: &mut Call, command: Option<Command>) -> Result<()> {
        let context = self.contexts.get(call.context).ok_or(Errno::BADF)?;
        let open = context.open;
        let outputs: &[u16] = match command {
            Some(Command::GetContext) => &[UHW_OUT],
            Some(legacy) if (legacy as u64) < INVOKE_WRITE => &[CORE_OUT, UHW_OUT],
            _ => &[],
        };
        outputs.iter().try_for_each(|id| call.probe(*id))?;
        if let Some(kind) = command.and_then(destroyed_by) {
            return self.destroy(call, kind);
        } else if command == Some(Command::DevxDestroy) {
            return self.destroy(call, self.devx_kind(call)?);
        }
        self.check_health(call, command)?;
        ensure(open || command == Some(Command::GetContext), Errno::INVAL)?;
        match command.ok_or(Errno::OPNOTSUPP)? {
            Command::GetContext => self.get_context(call),
            Command::AllocAsyncEvent => self.alloc_async_event(call),
            Command::AllocUar => self.alloc_uar(call),
            Command::RegDmabufMr => self.reg_dmabuf_mr(call),
            method @ (Command::DevxOther
            | Command::DevxQueryEqn
            | Command::DevxSubscribeEvent
            | Command::DevxCreate
            | Command::DevxModify
            | Command::DevxQuery
            | Command::DevxRegUmem
            | Command::DevxAllocEventChannel) => self.devx(call, method),
            Command::QueryDevice | Command::ExQueryDevice => self.query_device(call),
            Command::QueryPort => self.query_port(call),
            Command::QueryGidTable => self.query_gid_table(call),
            Command::QueryGidEntry => self.query_gid_entry(call),
            Command::AllocPd => self.alloc_pd(call),
            Command::CreateAh => self.create_ah(call),
            Command::RegMr => self.reg_mr(call),
            Command::ReregMr => self.rereg_mr(call),
            Command::AdviseMr => self.advise_mr(call),
            Command::AllocMw => self.alloc_mw(call),
            Command::CreateFlow => self.create_flow(call),
            Command::CreateCompChannel => self.create_comp_channel(call),
            Command::CreateCq => {
                let base = call.input_after_response()?;
                self.create_cq(call, abi::ExCreateCq { base, ..Default::default() })
            }
            Command::ExCreateCq => self.create_cq(call, call.input(CORE_IN)?),
            Command::ResizeCq => self.resize_cq(call),
            Command::CreateQp => {
                let base = call.input_after_response()?;
                self.create_qp(call, abi::ExCreateQp { base, ..Default::default() })
            }
            Command::ExCreateQp => self.create_qp(call, call.input(CORE_IN)?),
            Command::AttachMcast => self.attach_mcast(call),
            Command::DetachMcast => self.detach_mcast(call),
            Command::OpenXrcd => self.open_xrcd(call),
            Command::OpenQp => self.open_qp(call),
            Command::CreateWq => self.create_wq(call),
            Command::ModifyWq => self.modify_wq(call),
            Command::CreateRwqIndTable => self.create_rwq_ind_table(call),
            Command::QueryQp => self.query_qp(call),
            Command::ModifyQp | Command::ExModifyQp => self.modify_qp(call),
            Command::CreateSrq => {
                let abi::CreateSrq { user_handle, attr, .. } = call.input(CORE_IN)?;
                self.create_srq(call, abi::CreateXsrq { user_handle, attr, ..Default::default() })
            }
            Command::CreateXsrq => self.create_srq(call, call.input(CORE_IN)?),
            Command::ModifySrq => self.modify_srq(call),
            Command::QuerySrq => self.query_srq(call),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// Destroys an object that nothing uses. The reply counts the events that were read for it,
    /// which the library waits to see acknowledged. It works on a failed device too.
    fn destroy(&mut self, call: &mut Call, kind: Kind) -> Result<()> {
        let handle = match kind {
            _ if call.header.object_id >= DRIVER_NS => call.handle(DRIVER_NS)?,
            Kind::Qp | Kind::Srq | Kind::Cq => call.input_after_response()?,
            Kind::Flow | Kind::Wq | Kind::RwqIndTable => call.input::<[u32; 2]>(CORE_IN)?[1],
            _ => call.input(CORE_IN)?,
        };
        let [completions, events] = if self.nic.has_device(self.device(call)) {
            self.lookup(call, kind, handle)?;
            ensure(self.objects[handle].users == 0, Errno::BUSY)?;
            self.remove(handle)
        } else {
            ensure(self.nic.config.destroy_after_unplug, Errno::IO)?;
            self.contexts[call.context].detached.remove(&(kind, handle)).ok_or(Errno::INVAL)?
        };
        let reply = match kind {
            Kind::Cq => [completions, events, 0],
            Kind::Wq => [0, call.len(CORE_OUT) as u32, events],
            _ => [events, 0, 0],
        };
        call.reply(CORE_OUT, reply);
        Ok(())
    }
}
