//! The kernel's side of uverbs: commands, handles and events. It owns the NIC.
//!
//! Like the NIC it makes no system call. What it needs of the system is the [`Host`] trait.

pub(crate) mod abi;
mod call;
pub(crate) mod device;
mod devx;
mod dispatch;
mod events;
mod failure;
mod flow;
mod memory;
mod multicast;
mod objects;
mod paging;
mod port;
mod qp;
mod queues;
mod rss;
pub(crate) mod transition;
mod xrc;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use rustix::io::Result;

use self::call::Call;
use self::devx::{EventChannel, Subscription};
use self::objects::{Kind, Object};
use self::xrc::Xrc;
use crate::config::{Config, trace};
use crate::nic::device::Nic;
use crate::nic::memory::dma::{AddressSpace, Space};
use crate::nic::queue::uar::UarMemory;
use crate::nic::stats::Stats;
use crate::nic::table::Table;

/// What the device claims to be: a ConnectX-5.
pub(crate) mod identity {
    pub(crate) const PCI_VENDOR: u32 = 0x15b3;
    pub(crate) const PCI_DEVICE: u32 = 0x1017;
    pub(crate) const VENDOR_OUI: u32 = 0x02c9;
    pub(crate) const FIRMWARE: [u64; 3] = [16, 35, 1000];
}

pub(crate) mod limits {
    /// Objects of one kind, on the whole fabric.
    pub(crate) const OBJECTS: u32 = 1 << 17;
    pub(crate) const UARS: u32 = 1 << 13;
    /// Blocks in a send ring, or entries in a receive ring.
    pub(crate) const RING: u32 = 1 << 15;
    pub(crate) const CQ_RING: u32 = 1 << 22;
    /// The entries that an indirect key may be made for.
    pub(crate) const KLM_LIST: u32 = 1 << 16;
    pub(crate) const RD_ATOMIC: u8 = 16;
    /// The multicast groups of a device, and the QPs in each.
    pub(crate) const GROUPS: u32 = 1 << 13;
    pub(crate) const GROUP_QPS: u32 = 240;
    /// The entries of an indirection table.
    pub(crate) const RWQ_TABLE: u32 = 1 << 11;
    pub(crate) const COMP_VECTORS: u32 = 4;
}

/// A queue of events that a program reads through a file descriptor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ChannelId(pub u64);

/// A file, which no other can pass for while this is kept.
pub(crate) struct Inode {
    pub identity: (u64, u64),
    pub _open: Option<std::fs::File>,
}

/// The operating system. Descriptors are those of the process whose call is being served.
pub(crate) trait Host {
    fn is_mapped(&self, range: Range<u64>, writable: bool) -> bool;
    /// The caller's `RLIMIT_MEMLOCK`, if it is lower than the one that the emulator started with.
    fn lowered_memlock_limit(&self) -> Option<u64>;

    fn page_size(&self) -> u64;
    /// The page that the program gets by mapping a context's device file at `offset`.
    fn map_uar(&mut self, context: u32, offset: u64) -> Result<UarMemory>;
    fn close_device(&mut self, context: u32);

    /// A file's contents as an address space, and its size.
    fn open_file(&mut self, fd: i32, writable: bool) -> Result<(Rc<dyn AddressSpace>, u64)>;
    fn inode(&mut self, fd: i32) -> Result<Inode>;

    /// Makes a channel, and returns the caller's descriptor for reading it.
    fn open_channel(&mut self) -> Result<(ChannelId, u32)>;
    /// Ends a channel, so that its reader finds the end of the file.
    fn hang_up(&mut self, channel: ChannelId);
    fn find_channel(&mut self, fd: i32) -> Option<ChannelId>;
    /// Returns whether there was a reader, and room.
    fn post_event(&mut self, channel: ChannelId, event: &[u8]) -> bool;
    /// Takes all the unread events out.
    fn drain_events(&mut self, channel: ChannelId) -> Vec<u8>;
}

/// One opening of a device file.
#[derive(Debug, Default)]
struct Context {
    device: usize,
    opener: Space,
    /// Whether `GetContext` has run, which every other command needs.
    open: bool,
    devx: bool,
    /// To the DEVX events that concern no object.
    subscriptions: Vec<Subscription>,
    events: Option<ChannelId>,
    /// How many UAR pages were ever allocated.
    uars: u64,
    /// The handles whose objects went with the device, each with what `remove` returned.
    detached: BTreeMap<(Kind, u32), [u32; 2]>,
}

pub(crate) struct Kernel<H> {
    pub host: H,
    pub nic: Nic,
    contexts: Table<Context>,
    objects: Table<Object>,
    /// For each kind, the handles by the NIC's numbers.
    handles: [BTreeMap<u32, u32>; Kind::Uar as usize + 1],
    /// The bytes that each process has pinned, by the number of its space.
    locked: BTreeMap<u32, u64>,
    /// Completion channels, each with its context.
    channels: BTreeMap<ChannelId, u32>,
    /// The event channels of DEVX.
    event_channels: BTreeMap<ChannelId, EventChannel>,
    xrc: Xrc,
}

impl<H: Host> Kernel<H> {
    pub(crate) fn new(config: Config, host: H) -> Self {
        Self {
            host,
            nic: Nic::new(config),
            contexts: Table::default(),
            objects: Table::new(1..1 << 24),
            handles: Default::default(),
            locked: BTreeMap::new(),
            channels: BTreeMap::new(),
            event_channels: BTreeMap::new(),
            xrc: Xrc::default(),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats { objects: self.live_objects(), ..self.nic.stats }
    }

    pub(crate) fn open_context(&mut self, device: usize, opener: Space) -> u32 {
        self.contexts.insert(|_| Context { device, opener, ..Context::default() })
    }

    /// Destroys a context and all that it holds.
    pub(crate) fn close_context(&mut self, context: u32) {
        self.remove_all(context);
        self.contexts.remove(context);
        self.nic.clock.pages.remove(&context);
        self.host.close_device(context);
        trace!(self.nic.config, "context {context} is closed");
    }

    /// A process has ended. Its contexts close with their event channels, if they got that far.
    pub(crate) fn process_ended(&mut self, space: Space) {
        self.nic.dma.spaces.remove(space.0);
        let is_unfinished = |context: &Context| context.opener == space && context.events.is_none();
        for context in self.contexts.select(is_unfinished) {
            self.close_context(context);
        }
    }

    fn device(&self, call: &Call) -> usize {
        self.contexts[call.context].device
    }
}
