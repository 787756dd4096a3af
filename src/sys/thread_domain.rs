//! Thread domains, which are how verbs hands out doorbell registers.

use std::io;
use std::sync::Arc;

use super::handle::{Handle, unsupported};
use super::verbs::*;
use super::{Context, Pd};

/// A thread domain. Its QPs share one doorbell register, which no other QP uses, and the provider
/// takes no lock for them.
pub(crate) struct ThreadDomain {
    handle: Handle<ibv_td>,
    _context: Arc<Context>,
}

impl ThreadDomain {
    pub(crate) fn new(context: &Arc<Context>) -> io::Result<Self> {
        let calls = context.extension().and_then(|calls| calls.alloc_td.zip(calls.dealloc_td));
        let (alloc, dealloc) = calls.ok_or_else(unsupported)?;
        // SAFETY: the context is open, and the result keeps it so.
        let handle = unsafe {
            Handle::create(dealloc, || alloc(context.as_ptr(), &mut Default::default()))
        }?;
        Ok(Self { handle, _context: context.clone() })
    }
}

/// Joins a thread domain to a PD. A QP that is created in the result belongs to both.
pub(crate) struct ParentDomain {
    handle: Handle<ibv_pd>,
    pub(crate) thread_domain: Arc<ThreadDomain>,
    _pd: Arc<Pd>,
}

impl ParentDomain {
    pub(crate) fn new(pd: &Arc<Pd>, thread_domain: Arc<ThreadDomain>) -> io::Result<Self> {
        let (context, dealloc) = (pd.context.as_ptr(), pd.context.verbs.ibv_dealloc_pd);
        let alloc = pd.context.extension().and_then(|calls| calls.alloc_parent_domain);
        let (alloc, mut attr) =
            (alloc.ok_or_else(unsupported)?, ibv_parent_domain_init_attr::default());
        (attr.pd, attr.td) = (pd.as_ptr(), thread_domain.handle.as_ptr());
        // SAFETY: the PD and the thread domain are live, and the result keeps them so.
        let handle = unsafe { Handle::create(dealloc, || alloc(context, &mut attr)) }?;
        Ok(Self { handle, thread_domain, _pd: pd.clone() })
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_pd {
        self.handle.as_ptr()
    }
}
