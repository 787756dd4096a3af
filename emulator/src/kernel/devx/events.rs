//! Event channels, through which a program hears of the firmware's events by their own numbers.

use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::format::{Field, reply_with};
use crate::kernel::abi::DRIVER_NS;
use crate::kernel::call::{Call, ensure};
use crate::kernel::objects::Kind;
use crate::kernel::{ChannelId, Host, Kernel, limits};
use crate::nic::device::{AsyncEvent, Event};

/// The number of the EQ of the first completion vector.
const FIRST_EQN: u32 = 4;
/// The most events in one call, as in Linux.
const MAX_EVENTS: usize = 16;
/// The most subscriptions to one object, or to one context's device.
const MAX_SUBSCRIPTIONS: usize = 1024;

const EQE_BYTES: usize = 64;
const TYPE: Field = Field(0x8, 8);
const SUB_TYPE: Field = Field(0x18, 8);
const CQ_ERROR_CQN: Field = Field(0x108, 24);
const CQ_ERROR_SYNDROME: Field = Field(0x158, 8);
const PORT_NUM: Field = Field(0x140, 4);
const QUEUE_NUMBER: Field = Field(0x1c8, 24);

#[derive(Debug)]
pub(in crate::kernel) struct EventChannel {
    pub context: u32,
    /// Whether an event is its cookie alone, with no EQE.
    omits_data: bool,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::kernel) struct Subscription {
    channel: ChannelId,
    event: u16,
    cookie: u64,
}

pub(super) fn is_eqn(number: u32) -> bool {
    (FIRST_EQN..FIRST_EQN + limits::COMP_VECTORS).contains(&number)
}

/// The type of the EQE for an event, and its other fields.
fn eqe(event: Event) -> Option<(u16, Vec<(Field, u32)>)> {
    const OVERRUN: u32 = 1;
    const DOWN: u32 = 1;
    const ACTIVE: u32 = 4;
    Some(match event {
        Event::Completion(cqn) => (0x00, vec![(QUEUE_NUMBER, cqn)]),
        Event::Cq(cqn, _) => (0x04, vec![(CQ_ERROR_CQN, cqn), (CQ_ERROR_SYNDROME, OVERRUN)]),
        Event::Qp(number, event) | Event::Srq(number, event) => {
            let kind = match event {
                AsyncEvent::CommunicationEstablished => 0x02,
                AsyncEvent::QpFatal => 0x05,
                AsyncEvent::QpRequestError => 0x10,
                AsyncEvent::QpAccessError => 0x11,
                AsyncEvent::LastWqeReached => 0x13,
                _ => return None,
            };
            (kind, vec![(QUEUE_NUMBER, number)])
        }
        Event::Port(port, event @ (AsyncEvent::PortActive | AsyncEvent::PortError)) => {
            let change = if event == AsyncEvent::PortActive { ACTIVE } else { DOWN };
            (0x09, vec![(SUB_TYPE, change), (PORT_NUM, port.number.into())])
        }
        _ => return None,
    })
}

impl<H: Host> Kernel<H> {
    pub(super) fn query_eqn(&mut self, call: &mut Call) -> Result<()> {
        let [vector, eqn] = [DRIVER_NS, DRIVER_NS + 1];
        let vector = call.handle(vector)?;
        ensure(vector < limits::COMP_VECTORS, Errno::INVAL)?;
        call.reply(eqn, FIRST_EQN + vector);
        Ok(())
    }

    pub(super) fn alloc_event_channel(&mut self, call: &mut Call) -> Result<()> {
        const OMIT_DATA: u64 = 1;
        let [fd_handle, flags] = [DRIVER_NS, DRIVER_NS + 1];
        let flags = call.value(flags)?;
        ensure(flags & !OMIT_DATA == 0, Errno::INVAL)?;
        let (channel, fd) = self.host.open_channel()?;
        let (context, omits_data) = (call.context, flags == OMIT_DATA);
        self.event_channels.insert(channel, EventChannel { context, omits_data });
        call.reply_handle(fd_handle, fd.into());
        Ok(())
    }

    pub(super) fn subscribe_event(&mut self, call: &mut Call) -> Result<()> {
        let [fd, object, list, eventfd, cookie] = [0, 1, 2, 3, 4].map(|id| DRIVER_NS + id);
        ensure(call.value(eventfd).is_err(), Errno::OPNOTSUPP)?;
        let channel = self.host.find_channel(call.value(fd)? as i32);
        let is_own = |id: &ChannelId| {
            self.event_channels.get(id).is_some_and(|channel| channel.context == call.context)
        };
        let channel = channel.filter(is_own).ok_or(Errno::BADF)?;
        let (len, cookie) = (call.len(list), call.value(cookie).unwrap_or(0));
        ensure(len.is_multiple_of(2) && (1..=MAX_EVENTS).contains(&(len / 2)), Errno::INVAL)?;
        let events = call.input_bytes(list, len)?;
        let subscriptions = match call.value(object) {
            Ok(_) => {
                let object = self.objects.get_mut(call.handle(object)?);
                let own = object.filter(|object| object.devx && object.context == call.context);
                &mut own.ok_or(Errno::INVAL)?.subscriptions
            }
            Err(_) => &mut self.contexts[call.context].subscriptions,
        };
        subscriptions.retain(|old| self.event_channels.contains_key(&old.channel));
        ensure(subscriptions.len() + len / 2 <= MAX_SUBSCRIPTIONS, Errno::NOMEM)?;
        let events = events.as_chunks().0.iter().map(|event| u16::from_ne_bytes(*event));
        subscriptions.extend(events.map(|event| Subscription { channel, event, cookie }));
        Ok(())
    }

    /// Passes an event to its subscribers. Returns whether it concerns an object of DEVX, of which
    /// verbs hears nothing.
    pub(in crate::kernel) fn devx_event(&mut self, event: Event) -> bool {
        let of_object = |kind, number| {
            let object = &self.objects[self.handle_of(kind, number)?];
            object.devx.then(|| object.subscriptions.clone())
        };
        let subscriptions = match event {
            Event::Completion(cqn) | Event::Cq(cqn, _) => of_object(Kind::Cq, cqn),
            Event::Qp(qpn, _) => of_object(Kind::Qp, qpn),
            Event::Srq(srqn, _) => of_object(Kind::Srq, srqn),
            Event::Port(port, _) => {
                let contexts = self.contexts.iter().filter(|(_, open)| open.device == port.device);
                Some(contexts.flat_map(|(_, context)| context.subscriptions.clone()).collect())
            }
            Event::DeviceFatal(_) => None,
        };
        let Some(subscriptions) = subscriptions else { return false };
        if let Some((kind, mut fields)) = eqe(event) {
            fields.push((TYPE, kind.into()));
            let mut eqe = reply_with(0, &fields);
            eqe.resize(EQE_BYTES, 0);
            for Subscription { channel, event, cookie } in subscriptions {
                if let Some(open) = self.event_channels.get(&channel).filter(|_| event == kind) {
                    let data = if open.omits_data { &[][..] } else { &eqe };
                    self.host.post_event(channel, &[cookie.as_bytes(), data].concat());
                }
            }
        }
        !matches!(event, Event::Port(..))
    }
}
