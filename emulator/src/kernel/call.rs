//! One `RDMA_VERBS_IOCTL`: its attributes, and its replies.

use std::rc::Rc;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{Attr, CORE_IN, IoctlHeader};
use crate::nic::memory::dma::{AddressSpace, Dma, Space};

const MAX_ATTRS: usize = 64;
const VALID_OUTPUT: u16 = 2;

/// Fails a command with `errno` unless `condition` holds.
pub(super) fn ensure(condition: bool, errno: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}

pub(super) struct Call {
    pub context: u32,
    /// The process that made the call, whose memory its addresses refer to.
    pub space: Space,
    memory: Rc<dyn AddressSpace>,
    pub header: IoctlHeader,
    attrs_at: u64,
    attrs: Vec<Attr>,
    /// Bytes for the caller, each with its address.
    replies: Vec<(u64, Vec<u8>)>,
}

impl Call {
    pub(super) fn read(dma: &Dma, context: u32, space: Space, addr: u64) -> Result<Self> {
        let memory = Rc::clone(dma.spaces.get(space.0).ok_or(Errno::FAULT)?);
        let mut header = IoctlHeader::default();
        memory.read(addr, header.as_mut_bytes()).map_err(|_| Errno::FAULT)?;
        let count = usize::from(header.num_attrs);
        let length = size_of::<IoctlHeader>() + count * size_of::<Attr>();
        ensure(count <= MAX_ATTRS && usize::from(header.length) == length, Errno::INVAL)?;
        let attrs_at = addr + size_of::<IoctlHeader>() as u64;
        let mut attrs = vec![Attr::default(); count];
        memory.read(attrs_at, attrs.as_mut_bytes()).map_err(|_| Errno::FAULT)?;
        Ok(Self { context, space, memory, header, attrs_at, attrs, replies: Vec::new() })
    }

    fn attr(&self, id: u16) -> Option<&Attr> {
        self.attrs.iter().find(|attr| attr.attr_id == id)
    }

    /// The length of an attribute, or 0 if it is absent.
    pub(super) fn len(&self, id: u16) -> usize {
        self.attr(id).map_or(0, |attr| attr.len.into())
    }

    /// A number or a handle that travels in the attribute itself.
    pub(super) fn value(&self, id: u16) -> Result<u64> {
        let attr = self.attr(id).ok_or(Errno::INVAL)?;
        Ok(match (attr.len, attr.data.as_bytes().first_chunk()) {
            (4, Some(bytes)) => u32::from_ne_bytes(*bytes).into(),
            _ => attr.data,
        })
    }

    pub(super) fn handle(&self, id: u16) -> Result<u32> {
        self.value(id)?.try_into().map_err(|_| Errno::INVAL)
    }

    /// The structure that starts an input attribute.
    pub(super) fn input<T: FromBytes>(&self, id: u16) -> Result<T> {
        T::read_from_bytes(&self.input_bytes(id, size_of::<T>())?).map_err(|_| Errno::INVAL)
    }

    /// The structure that follows the `response` pointer of a legacy command.
    pub(super) fn input_after_response<T: FromBytes>(&self) -> Result<T> {
        let bytes = self.input_bytes(CORE_IN, size_of::<u64>() + size_of::<T>())?;
        T::read_from_bytes(&bytes[size_of::<u64>()..]).map_err(|_| Errno::INVAL)
    }

    /// The first `needed` bytes of an input attribute.
    pub(super) fn input_bytes(&self, id: u16, needed: usize) -> Result<Vec<u8>> {
        // The library's probe for this interface expects exactly this error.
        let attr =
            self.attr(id).filter(|attr| usize::from(attr.len) >= needed).ok_or(Errno::NOSPC)?;
        let mut bytes = vec![0; needed];
        if usize::from(attr.len) <= size_of::<u64>() {
            bytes.copy_from_slice(&attr.data.as_bytes()[..needed]);
        } else {
            self.memory.read(attr.data, &mut bytes).map_err(|_| Errno::FAULT)?;
        }
        Ok(bytes)
    }

    /// Checks that both ends of an output attribute are mapped, if it is there. Otherwise a
    /// command would succeed, and its caller never learn the result.
    pub(super) fn probe(&self, id: u16) -> Result<()> {
        let Some(attr) = self.attr(id).filter(|attr| attr.len > 0) else { return Ok(()) };
        let last = attr.data.checked_add(u64::from(attr.len) - 1).ok_or(Errno::FAULT)?;
        let mapped = [attr.data, last].iter().all(|addr| self.memory.read(*addr, &mut [0]).is_ok());
        ensure(mapped, Errno::FAULT)
    }

    /// Fills an output attribute, if it is there: with `value`, cut short or padded with zeros.
    pub(super) fn reply<T: IntoBytes + Immutable>(&mut self, id: u16, value: T) {
        self.reply_bytes(id, value.as_bytes());
    }

    pub(super) fn reply_bytes(&mut self, id: u16, bytes: &[u8]) {
        let attr = self.attrs.iter_mut().find(|attr| attr.attr_id == id);
        if let Some(attr) = attr.filter(|attr| attr.len > 0) {
            attr.flags |= VALID_OUTPUT;
            let (addr, mut bytes) = (attr.data, bytes.to_vec());
            bytes.resize(attr.len.into(), 0);
            self.replies.push((addr, bytes));
        }
    }

    /// Returns a new handle or descriptor in the attribute itself.
    pub(super) fn reply_handle(&mut self, id: u16, handle: u64) {
        if let Some(attr) = self.attrs.iter_mut().find(|attr| attr.attr_id == id) {
            attr.data = handle;
        }
    }

    /// Writes the replies, once the call has succeeded.
    pub(super) fn commit(mut self) {
        self.replies.push((self.attrs_at, self.attrs.as_bytes().to_vec()));
        let ranges: Vec<_> =
            self.replies.iter().map(|(addr, bytes)| (*addr, bytes.len())).collect();
        let bytes: Vec<u8> = self.replies.into_iter().flat_map(|(_, bytes)| bytes).collect();
        self.memory.write(&ranges, &bytes);
    }
}
