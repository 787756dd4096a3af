//! Flow-steering rules.

use std::ffi::c_uint;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::Qp;
use super::handle::{Handle, unsupported};
use super::verbs::*;

/// What a rule matches, layer by layer. [`Flow::new`] fills in the size of each specification.
#[derive(Clone, Copy, Default)]
pub(crate) struct FlowSpecs {
    pub(crate) eth: Option<ibv_flow_spec_eth>,
    pub(crate) ipv4: Option<ibv_flow_spec_ipv4>,
    pub(crate) ipv6: Option<ibv_flow_spec_ipv6>,
    pub(crate) ports: Option<ibv_flow_spec_tcp_udp>,
}

/// An `ibv_flow_attr`, and room for the specifications that follow it end to end.
#[repr(C)]
struct Attributes {
    attr: ibv_flow_attr,
    specs: [MaybeUninit<u8>; size_of::<FlowSpecs>()],
}

impl Attributes {
    /// Appends `spec`, after `complete` has been given its size.
    fn push<S: Copy>(&mut self, spec: Option<S>, complete: fn(S, u16) -> S) {
        let Some(spec) = spec else { return };
        let (start, size) =
            (usize::from(self.attr.size) - size_of::<ibv_flow_attr>(), size_of::<S>());
        let room = &mut self.specs[start..start + size];
        // SAFETY: the slice has the size of one `S`.
        unsafe { room.as_mut_ptr().cast::<S>().write_unaligned(complete(spec, size as u16)) };
        self.attr.size += size as u16;
        self.attr.num_of_specs += 1;
    }
}

pub(crate) struct Flow {
    _handle: Handle<ibv_flow>,
    _qp: Arc<Qp>,
}

impl Flow {
    pub(crate) fn new(
        qp: &Arc<Qp>,
        port: u8,
        kind: c_uint,
        priority: u16,
        specs: FlowSpecs,
    ) -> io::Result<Self> {
        let calls = qp.spec.pd.context.extension();
        let (create, destroy) = calls
            .and_then(|calls| calls.ibv_create_flow.zip(calls.ibv_destroy_flow))
            .ok_or_else(unsupported)?;
        let size = size_of::<ibv_flow_attr>() as u16;
        let attr = ibv_flow_attr { kind, size, priority, port, ..Default::default() };
        let mut rule = Attributes { attr, specs: [MaybeUninit::new(0); size_of::<FlowSpecs>()] };
        rule.push(specs.eth, |spec, size| ibv_flow_spec_eth { size, ..spec });
        rule.push(specs.ipv4, |spec, size| ibv_flow_spec_ipv4 { size, ..spec });
        rule.push(specs.ipv6, |spec, size| ibv_flow_spec_ipv6 { size, ..spec });
        rule.push(specs.ports, |spec, size| ibv_flow_spec_tcp_udp { size, ..spec });
        // SAFETY: the QP is live, and the rule keeps it so.
        let handle =
            unsafe { Handle::create(destroy, || create(qp.as_ptr(), (&raw mut rule).cast())) }?;
        Ok(Self { _handle: handle, _qp: qp.clone() })
    }
}
