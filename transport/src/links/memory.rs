//! The memory that a worker's requests may use, and that its peers may reach.

use std::collections::HashMap;

use mlx5_direct::{
    Access, Frozen, Opaque, ProtectionDomain, Region, RemoteRegion, Shared, Sink, Slice,
};
use slab::Slab;

use super::error::LinkError;

/// A memory region (MR) of any kind, registered on the worker's
/// [protection domain](super::Worker::pd).
#[derive(Debug)]
#[non_exhaustive]
pub enum Registered {
    /// Memory that can be sent from and filled.
    Shared(Region<Shared>),
    /// Memory that can only be sent from.
    Frozen(Region<Frozen>),
    /// Memory that only the device can access, which needs RC or DC.
    Opaque(Region<Opaque>),
}

macro_rules! from_region {
    ($($kind:ident),+) => {$(
        impl From<Region<$kind>> for Registered {
            fn from(region: Region<$kind>) -> Self {
                Self::$kind(region)
            }
        }
    )+};
}

from_region!(Shared, Frozen, Opaque);

macro_rules! any_region {
    ($registered:expr, $region:ident => $body:expr) => {
        match $registered {
            Registered::Shared($region) => $body,
            Registered::Frozen($region) => $body,
            Registered::Opaque($region) => $body,
        }
    };
}

impl Registered {
    /// Returns the rkey and address with which a peer reaches the region, on any link.
    pub fn remote(&self) -> RemoteRegion {
        any_region!(self, region => region.remote())
    }
}

/// The handle of a memory region that is [attached](super::Worker::attach) to a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryId {
    index: u32,
    serial: u32,
}

/// A range of attached memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(super) memory: MemoryId,
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl Span {
    /// Returns the span of `len` bytes from `offset` in an attached region. The range is checked
    /// when a request uses it.
    #[inline]
    pub fn new(memory: MemoryId, offset: usize, len: usize) -> Self {
        Self { memory, offset, len }
    }

    /// Up to `max` bytes that follow the first `skip`.
    pub(super) fn part(self, skip: usize, max: usize) -> Self {
        Self { offset: self.offset + skip, len: (self.len - skip).min(max), ..self }
    }
}

/// One contiguous part of a put or a get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub(super) local: Span,
    pub(super) remote: RemoteRegion,
}

impl Piece {
    /// Pairs `local` with as many bytes from the start of `remote`.
    #[inline]
    pub fn new(local: Span, remote: RemoteRegion) -> Self {
        Self { local, remote }
    }
}

struct Entry {
    region: Registered,
    serial: u32,
    /// The rkey at the attach. The application can swap the region through `shared_mut`.
    rkey: u32,
    /// The region belongs to another PD, so its keys would name other memory here.
    is_foreign: bool,
    /// How many spans of unfinished requests lie in the region.
    pins: usize,
}

/// What a request does with a span.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) fills: bool,
    pub(super) by_cpu: bool,
}

/// The regions that are attached to a worker.
#[derive(Default)]
pub(super) struct MemoryTable {
    entries: Slab<Entry>,
    /// Clones of one region have the same rkey.
    by_rkey: HashMap<u32, Vec<MemoryId>>,
    serial: u32,
}

impl MemoryTable {
    /// A random `serial` keeps one worker from accepting the ids of another.
    pub(super) fn new(serial: u32) -> Self {
        Self { serial, ..Self::default() }
    }

    pub(super) fn insert(&mut self, region: Registered, pd: &ProtectionDomain) -> MemoryId {
        self.serial = self.serial.wrapping_add(1);
        let id = MemoryId { index: self.entries.vacant_key() as u32, serial: self.serial };
        let is_foreign = !any_region!(&region, region => pd.owns(region));
        let rkey = region.remote().rkey();
        self.by_rkey.entry(rkey).or_default().push(id);
        self.entries.insert(Entry { region, serial: id.serial, rkey, is_foreign, pins: 0 });
        id
    }

    pub(super) fn remove(&mut self, id: MemoryId) -> Result<Registered, LinkError> {
        if self.entry_mut(id).ok_or(LinkError::BadMemory)?.pins > 0 {
            return Err(LinkError::Busy);
        }
        let Entry { region, rkey, .. } = self.entries.remove(id.index as usize);
        let ids = self.by_rkey.entry(rkey).or_default();
        ids.retain(|&other| other != id);
        if ids.is_empty() {
            self.by_rkey.remove(&rkey);
        }
        Ok(region)
    }

    #[inline]
    fn entry_mut(&mut self, id: MemoryId) -> Option<&mut Entry> {
        self.entries.get_mut(id.index as usize).filter(|entry| entry.serial == id.serial)
    }

    #[inline]
    pub(super) fn region(&self, id: MemoryId) -> Option<&Registered> {
        let entry = self.entries.get(id.index as usize)?;
        (entry.serial == id.serial && !entry.is_foreign).then_some(&entry.region)
    }

    #[inline]
    pub(super) fn shared_mut(&mut self, id: MemoryId) -> Option<&mut Region<Shared>> {
        match &mut self.entry_mut(id)?.region {
            Registered::Shared(region) => Some(region),
            _ => None,
        }
    }

    pub(super) fn check(&self, span: Span, usage: Usage) -> Result<(), LinkError> {
        let len = match self.region(span.memory) {
            Some(Registered::Shared(region)) => region.len(),
            Some(Registered::Frozen(region)) if !usage.fills => region.len(),
            Some(Registered::Opaque(region)) if !usage.by_cpu => region.len(),
            _ => return Err(LinkError::BadMemory),
        };
        let is_inside = span.offset.checked_add(span.len).is_some_and(|end| end <= len);
        is_inside.then_some(()).ok_or(LinkError::OutOfBounds)
    }

    /// Keeps a region attached until the matching [`unpin`](Self::unpin).
    pub(super) fn pin(&mut self, id: MemoryId) {
        if let Some(entry) = self.entry_mut(id) {
            entry.pins += 1;
        }
    }

    pub(super) fn unpin(&mut self, id: MemoryId) {
        if let Some(entry) = self.entry_mut(id) {
            entry.pins -= 1;
        }
    }

    /// Checks a remote request's rkey, range and access flags, as the device would.
    pub(super) fn resolve(&self, remote: RemoteRegion, need: Access) -> Result<Span, LinkError> {
        let mut ids = self.by_rkey.get(&remote.rkey()).into_iter().flatten();
        let span = ids.find_map(|&id| Some((id, self.region(id)?))).and_then(|(id, region)| {
            let (whole, access) = any_region!(region, it => (it.remote(), it.access()));
            let offset = remote.addr().checked_sub(whole.addr())?;
            let is_allowed = whole.rkey() == remote.rkey()
                && access.contains(need)
                && offset.checked_add(remote.len())? <= whole.len();
            is_allowed.then(|| Span::new(id, offset as usize, remote.len() as usize))
        });
        span.ok_or(LinkError::RemoteAccess)
    }

    pub(super) fn slice(&self, Span { memory, offset, len }: Span) -> Option<Slice<'_>> {
        any_region!(self.region(memory)?, region => region.slice(offset..offset + len).ok())
    }

    pub(super) fn sink(&self, Span { memory, offset, len }: Span) -> Option<Sink<'_>> {
        match self.region(memory)? {
            Registered::Shared(region) => region.sink(offset..offset + len).ok(),
            Registered::Opaque(region) => region.sink(offset..offset + len).ok(),
            Registered::Frozen(_) => None,
        }
    }

    /// Copies out of the start of a span, unless the CPU cannot read it.
    pub(super) fn read(&self, span: Span, out: &mut [u8]) -> Result<(), LinkError> {
        let copied = match self.region(span.memory) {
            Some(Registered::Shared(region)) => region.read(span.offset, out).ok(),
            Some(Registered::Frozen(region)) => region
                .get(span.offset..span.offset + out.len())
                .map(|bytes| out.copy_from_slice(bytes)),
            _ => None,
        };
        copied.ok_or(LinkError::RemoteAccess)
    }

    /// Copies into the start of a span, unless the CPU cannot write it.
    pub(super) fn write(&mut self, span: Span, bytes: &[u8]) -> Result<(), LinkError> {
        let region = self.shared_mut(span.memory).ok_or(LinkError::RemoteAccess)?;
        region.write(span.offset, bytes).map_err(|_| LinkError::RemoteAccess)
    }
}
