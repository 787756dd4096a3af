//! A guest that is a block of plain memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use rustix::io::Errno;

use crate::kernel::device::FIRST_UAR;
use crate::kernel::{ChannelId, Host, Inode};
use crate::nic::memory::dma::{AddressSpace, Unmapped};
use crate::nic::queue::uar::{UarMemory, UarWords};

pub(super) const BASE: u64 = 0x10_0000;
pub(super) const SIZE: usize = 0x2_0000;

/// The guest's bytes, by address.
pub(super) struct Memory(Vec<u8>);

impl Memory {
    pub(super) fn get(&mut self, addr: u64, len: usize) -> Option<&mut [u8]> {
        self.0.get_mut(usize::try_from(addr.checked_sub(BASE)?).ok()?..)?.get_mut(..len)
    }

    pub(super) fn put(&mut self, addr: u64, bytes: &[u8]) {
        if let Some(place) = self.get(addr, bytes.len()) {
            place.copy_from_slice(bytes);
        }
    }
}

/// Plays the program, which runs while the NIC does.
pub(super) type Meanwhile = Box<dyn FnMut(&mut Memory)>;

/// The memory as the NIC sees it.
pub(super) struct Ram {
    pub memory: Memory,
    /// When set, an access outside these ranges panics.
    pub allowed: Option<Vec<Range<u64>>>,
    /// Runs before each access.
    pub meanwhile: Option<Meanwhile>,
}

pub(super) struct Guest {
    pub ram: Rc<RefCell<Ram>>,
    pub pages: Vec<Rc<UarWords>>,
    channels: BTreeMap<ChannelId, Vec<u8>>,
}

impl Guest {
    pub(super) fn new() -> Self {
        let ram = Ram { memory: Memory(vec![0; SIZE]), allowed: None, meanwhile: None };
        Self { ram: Rc::new(RefCell::new(ram)), pages: Vec::new(), channels: BTreeMap::new() }
    }
}

impl Ram {
    fn access(&mut self, addr: u64, len: usize) -> Option<&mut [u8]> {
        if let Some(allowed) = &self.allowed {
            let inside = |range: &Range<u64>| range.start <= addr && addr + len as u64 <= range.end;
            assert!(
                allowed.iter().any(inside),
                "{len} bytes at {addr:#x} are in no queue or region"
            );
        }
        if let Some(meanwhile) = &mut self.meanwhile {
            meanwhile(&mut self.memory);
        }
        self.memory.get(addr, len)
    }
}

impl AddressSpace for RefCell<Ram> {
    fn read(&self, addr: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        into.copy_from_slice(self.borrow_mut().access(addr, into.len()).ok_or(Unmapped)?);
        Ok(())
    }

    fn write(&self, ranges: &[(u64, usize)], mut bytes: &[u8]) {
        for &(addr, len) in ranges {
            let part = bytes.split_off(..len).expect("there are bytes for every range");
            if let Some(place) = self.borrow_mut().access(addr, len) {
                place.copy_from_slice(part);
            }
        }
    }
}

impl Host for Guest {
    fn is_mapped(&self, range: Range<u64>, _: bool) -> bool {
        BASE <= range.start && range.end <= BASE + SIZE as u64
    }

    fn lowered_memlock_limit(&self) -> Option<u64> {
        None
    }

    fn page_size(&self) -> u64 {
        4096
    }

    fn map_uar(&mut self, _: u32, offset: u64) -> Result<UarMemory, Errno> {
        let page = Rc::new(std::array::from_fn(|_| 0.into()));
        if offset >= FIRST_UAR {
            self.pages.push(Rc::clone(&page));
        }
        Ok(Box::new(page))
    }

    fn close_device(&mut self, _: u32) {}

    fn open_file(&mut self, _: i32, _: bool) -> Result<(Rc<dyn AddressSpace>, u64), Errno> {
        Ok((self.ram.clone(), BASE + SIZE as u64))
    }

    fn inode(&mut self, fd: i32) -> Result<Inode, Errno> {
        Ok(Inode { identity: (0, fd as u64), _open: None })
    }

    fn open_channel(&mut self) -> Result<(ChannelId, u32), Errno> {
        let fd = self.channels.len() as u32;
        self.channels.insert(ChannelId(fd.into()), Vec::new());
        Ok((ChannelId(fd.into()), fd))
    }

    fn hang_up(&mut self, _: ChannelId) {}

    fn find_channel(&mut self, fd: i32) -> Option<ChannelId> {
        fd.try_into().ok().map(ChannelId)
    }

    fn post_event(&mut self, channel: ChannelId, event: &[u8]) -> bool {
        self.channels.get_mut(&channel).map(|queue| queue.extend(event)).is_some()
    }

    fn drain_events(&mut self, channel: ChannelId) -> Vec<u8> {
        self.channels.get_mut(&channel).map(std::mem::take).unwrap_or_default()
    }
}
