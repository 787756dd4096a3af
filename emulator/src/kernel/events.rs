//! Completion channels and asynchronous events.

use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::{AsyncEventDesc, CORE_OUT};
use super::call::{Call, ensure};
use super::objects::{Kind, Object};
use super::{ChannelId, Host, Kernel};
use crate::config::trace;
use crate::nic::device::{AsyncEvent, Event};

impl<H: Host> Kernel<H> {
    pub(super) fn alloc_async_event(&mut self, call: &mut Call) -> Result<()> {
        const FD_HANDLE: u16 = 0;
        ensure(self.contexts[call.context].events.is_none(), Errno::INVAL)?;
        let (channel, fd) = self.host.open_channel()?;
        self.contexts[call.context].events = Some(channel);
        call.reply_handle(FD_HANDLE, fd.into());
        Ok(())
    }

    pub(super) fn create_comp_channel(&mut self, call: &mut Call) -> Result<()> {
        let (channel, fd) = self.host.open_channel()?;
        self.channels.insert(channel, call.context);
        call.reply(CORE_OUT, fd);
        Ok(())
    }

    /// The last reader of a channel has closed it. The library closes a context's event channel
    /// together with the device, and so does a process's death, so that ends the context.
    pub(crate) fn channel_closed(&mut self, channel: ChannelId) {
        self.channels.remove(&channel);
        self.event_channels.remove(&channel);
        for context in self.contexts.select(|context| context.events == Some(channel)) {
            self.close_context(context);
        }
    }

    /// Passes the NIC's interrupts on. The CQEs that they announce must have been written.
    pub(crate) fn deliver_events(&mut self) {
        for event in std::mem::take(&mut self.nic.events) {
            trace!(self.nic.config, "event {event:x?}");
            if self.devx_event(event) {
                continue;
            }
            match event {
                Event::Completion(cqn) => self.completion_event(cqn),
                Event::Cq(cqn, event) => self.queue_event(Kind::Cq, cqn, event),
                Event::Qp(wqn, _) if self.handle_of(Kind::Wq, wqn).is_some() => {
                    self.queue_event(Kind::Wq, wqn, AsyncEvent::WqFatal)
                }
                Event::Qp(qpn, event) => self.queue_event(Kind::Qp, qpn, event),
                Event::Srq(srqn, event) => self.queue_event(Kind::Srq, srqn, event),
                Event::Port(port, event) => self.device_event(port.device, port.number, event),
                Event::DeviceFatal(device) => self.device_event(device, 0, AsyncEvent::DeviceFatal),
            }
        }
    }

    fn device_event(&mut self, device: usize, port: u8, event: AsyncEvent) {
        for context in self.contexts.select(|context| context.device == device) {
            self.async_event(context, port.into(), event);
        }
    }

    fn completion_event(&mut self, cqn: u32) {
        let Some(handle) = self.handle_of(Kind::Cq, cqn) else { return };
        let cq = &mut self.objects[handle];
        let post = |channel| self.host.post_event(channel, cq.user_handle.as_bytes());
        cq.completion_events =
            cq.completion_events.wrapping_add(cq.channel.is_some_and(post).into());
    }

    fn queue_event(&mut self, kind: Kind, number: u32, event: AsyncEvent) {
        for handle in self.handles_of(kind, number) {
            let Object { context, user_handle, .. } = self.objects[handle];
            let posted = self.async_event(context, user_handle, event);
            let count = &mut self.objects[handle].async_events;
            *count = count.wrapping_add(posted.into());
        }
    }

    fn async_event(&mut self, context: u32, element: u64, event: AsyncEvent) -> bool {
        let event = AsyncEventDesc { element, event_type: event as u32, reserved: 0 };
        let channel = self.contexts[context].events;
        channel.is_some_and(|channel| self.host.post_event(channel, event.as_bytes()))
    }

    /// Removes the unread events of a destroyed object, which would point to freed memory.
    /// Returns how many completion and asynchronous events were read.
    pub(super) fn withdraw_events(&mut self, object: &Object) -> [u32; 2] {
        let completions = (object.channel, size_of::<u64>(), object.completion_events);
        let events = self.contexts[object.context].events;
        let asynchronous = (events, size_of::<AsyncEventDesc>(), object.async_events);
        [completions, asynchronous].map(|(channel, size, posted)| {
            let Some(channel) = channel.filter(|_| posted != 0) else { return 0 };
            let (queued, mut unread) = (self.host.drain_events(channel), 0);
            for event in queued.chunks(size) {
                if event.starts_with(object.user_handle.as_bytes()) {
                    unread += 1;
                } else {
                    self.host.post_event(channel, event);
                }
            }
            posted.wrapping_sub(unread)
        })
    }
}
