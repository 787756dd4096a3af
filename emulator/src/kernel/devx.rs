//! DEVX: commands in the firmware's own format. Two are served, which say what the device can do
//! and make an indirect key.
//!
//! There are no DEVX event channels, so UCX makes its queues through verbs.

use rustix::io::{Errno, Result};

use super::abi::DRIVER_NS;
use super::call::{Call, ensure};
use super::objects::Kind;
use super::{Host, Kernel, limits};
use crate::config::{Atomics, Feature};
use crate::nic::device::clock::CLOCK_KHZ;
use crate::nic::memory::indirect::Indirect;
use crate::nic::memory::keys::MAX_INDIRECTION;
use crate::nic::queue::compression::MAX_RUN;

const QUERY_HCA_CAP: u32 = 0x100;
const CREATE_MKEY: u32 = 0x200;

/// A field of a command: its offset and its width, in bits from the top of the first word. None
/// crosses a 32-bit word.
#[derive(Clone, Copy)]
struct Field(usize, usize);

impl Field {
    fn shift(self) -> usize {
        32 - self.0 % 32 - self.1
    }

    fn get(self, command: &[u8]) -> u32 {
        u32::from_be_bytes(command.as_chunks().0[self.0 / 32]) >> self.shift()
            & u32::MAX >> (32 - self.1)
    }

    fn set(self, command: &mut [u8], value: u32) {
        let word = &mut command.as_chunks_mut().0[self.0 / 32];
        *word = (u32::from_be_bytes(*word) | value << self.shift()).to_be_bytes();
    }
}

/// Every command and reply starts with a header of this size.
const HEADER_BYTES: usize = 16;
const OPCODE: Field = Field(0, 16);
const OP_MOD: Field = Field(0x30, 16);

impl<H: Host> Kernel<H> {
    /// The first `len` bytes of a command, if it has this opcode.
    fn devx_input(&self, call: &Call, id: u16, len: usize, opcode: u32) -> Result<Vec<u8>> {
        ensure(self.contexts[call.context].devx, Errno::INVAL)?;
        let header = call.input_bytes(id, HEADER_BYTES).map_err(|_| Errno::INVAL)?;
        ensure(OPCODE.get(&header) == opcode, Errno::OPNOTSUPP)?;
        call.input_bytes(id, len).map_err(|_| Errno::INVAL)
    }

    pub(super) fn devx_query(&mut self, call: &mut Call) -> Result<()> {
        const GENERAL: u32 = 0;
        const ATOMIC: u32 = 3;
        let [command_id, reply_id] = [DRIVER_NS, DRIVER_NS + 1];
        let command = self.devx_input(call, command_id, HEADER_BYTES, QUERY_HCA_CAP)?;
        call.probe(reply_id)?;
        // The lowest bit chooses between current and greatest values, which are the same here.
        let fields = match OP_MOD.get(&command) >> 1 {
            GENERAL => self.general_caps(),
            ATOMIC => self.atomic_caps(),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let mut reply = [0; HEADER_BYTES + 256];
        fields.into_iter().for_each(|(field, value)| field.set(&mut reply[HEADER_BYTES..], value));
        call.reply(reply_id, reply);
        Ok(())
    }

    /// The fields of `cmd_hca_cap` that are not zero.
    fn general_caps(&self) -> Vec<(Field, u32)> {
        let config = &self.nic.config;
        let if_has = |feature, value| if config.has(feature) { value } else { 0 };
        let log_klms = if_has(Feature::IndirectKeys, limits::KLM_LIST.ilog2());
        let log_dc_depth = if_has(Feature::Dc, config.dc_read_depth.ilog2());
        let khz = if_has(Feature::Timestamps, CLOCK_KHZ as u32);
        let compression = |value| if_has(Feature::CqeCompression, value);
        vec![
            (Field(0x100, 8), MAX_INDIRECTION),             // max_indirection
            (Field(0x11a, 6), log_klms),                    // log_max_klm_list_size
            (Field(0x12a, 6), log_dc_depth),                // log_max_ra_req_dc
            (Field(0x13a, 6), log_dc_depth),                // log_max_ra_res_dc
            (Field(0x14a, 6), limits::RD_ATOMIC.ilog2()),   // log_max_ra_req_qp
            (Field(0x15a, 6), limits::RD_ATOMIC.ilog2()),   // log_max_ra_res_qp
            (Field(0x1b6, 2), config.is_ethernet().into()), // port_type
            (Field(0x1b8, 8), config.ports.into()),         // num_ports
            (Field(0x1c3, 5), config.max_message.ilog2()),  // log_max_msg
            (Field(0x1fc, 4), 1),                           // cqe_version
            (Field(0x200, 1), 1),                           // compact_address_vector
            (Field(0x21a, 1), if_has(Feature::Dc, 1)),      // dct
            (Field(0x21e, 1), (config.atomics != Atomics::Absent).into()), // atomic
            (Field(0x4e0, 32), khz),                        // device_frequency_khz
            (Field(0x5be, 2), compression(3)),              // cqe_compression_128b, cqe_compression
            (Field(0x5d0, 16), compression(MAX_RUN)),       // cqe_compression_max_num
        ]
    }

    /// The fields of `atomic_caps` that are not zero.
    fn atomic_caps(&self) -> Vec<(Field, u32)> {
        let config = &self.nic.config;
        // Compare-and-swap and fetch-and-add, then their masked forms; sizes are bits too.
        let (operations, sizes) = match config.atomics {
            Atomics::Absent => (0, 0),
            _ if config.has(Feature::MaskedAtomics) => (0xf, 4 | 8),
            _ => (0x3, 8),
        };
        let host_order_replies = (Field(0x40, 2), (config.atomics == Atomics::HostOrder).into());
        let operations = (Field(0x90, 16), operations);
        let (size_qp, size_dc) = ((Field(0xb0, 16), sizes), (Field(0xd0, 16), sizes));
        vec![host_order_replies, operations, size_qp, size_dc]
    }

    /// Makes a key as `mlx5dv_create_mkey` asks for it: free, for a UMR to lay out.
    pub(super) fn devx_create(&mut self, call: &mut Call) -> Result<()> {
        const CONTEXT_BYTES: usize = 64;
        // The first word of the context: free, open to UMRs, readable, and translated by KLMs.
        const FREE_KLM_KEY: u32 = 1 << 30 | 1 << 15 | 1 << 10 | 2 << 8;
        const KIND: Field = Field(0, 32);
        const LOW_BYTE: Field = Field(0x38, 8);
        const BSF_EN: Field = Field(0x61, 1);
        const EN_RINVAL: Field = Field(0x67, 1);
        const PD: Field = Field(0x68, 24);
        const TRANSLATIONS_OCTWORD_SIZE: Field = Field(0x1a0, 32);
        const MKEY_INDEX: Field = Field(0x48, 24);

        let [handle_id, command_id, reply_id] = [0, 1, 2].map(|id| DRIVER_NS + id);
        let len = HEADER_BYTES + CONTEXT_BYTES;
        let command = self.devx_input(call, command_id, len, CREATE_MKEY)?;
        call.probe(reply_id)?;
        let field = |field: Field| field.get(&command[HEADER_BYTES..]);
        let capacity = field(TRANSLATIONS_OCTWORD_SIZE);
        let plain = field(KIND) == FREE_KLM_KEY && field(BSF_EN) == 0;
        ensure(plain && self.nic.config.has(Feature::IndirectKeys), Errno::OPNOTSUPP)?;
        ensure(capacity <= limits::KLM_LIST, Errno::INVAL)?;
        let pd = self.lookup(call, Kind::Pd, field(PD))?;
        let key = Indirect::new(pd, field(LOW_BYTE) as u8, capacity, field(EN_RINVAL) != 0);
        let (handle, key) = self.add_indirect(call, Kind::Mkey, pd, key)?;
        let mut reply = [0; HEADER_BYTES];
        MKEY_INDEX.set(&mut reply, key >> 8);
        call.reply_handle(handle_id, handle.into());
        call.reply(reply_id, reply);
        Ok(())
    }
}
