//! Creating indirect keys: free ones for a UMR to lay out, and ones that come with their list.

use super::format::{Answer, Field, Fields, require, supported};
use crate::config::Feature;
use crate::kernel::call::Call;
use crate::kernel::objects::Kind;
use crate::kernel::{Host, Kernel, limits};
use crate::nic::memory::access::Access;
use crate::nic::memory::indirect::Indirect;

const TRANSLATIONS_OCTWORD_ACTUAL_SIZE: Field = Field(0x300, 32);
const KLM_PAS_MTT: usize = 0x880;
const KLM_BITS: usize = 0x80;

// The key's context.
const FREE: Field = Field(0x1, 1);
const ACCESS_MODE_4_2: Field = Field(0x3, 3);
const ACCESS: [(Access, Field); 4] = [
    (Access::REMOTE_ATOMIC, Field(0x11, 1)),
    (Access::REMOTE_WRITE, Field(0x12, 1)),
    (Access::REMOTE_READ, Field(0x13, 1)),
    (Access::LOCAL_WRITE, Field(0x14, 1)),
];
const ACCESS_MODE_1_0: Field = Field(0x16, 2);
const MKEY_7_0: Field = Field(0x38, 8);
const LENGTH64: Field = Field(0x60, 1);
const BSF_EN: Field = Field(0x61, 1);
const EN_RINVAL: Field = Field(0x67, 1);
const PD: Field = Field(0x68, 24);
const START_ADDR: usize = 0x80;
const LEN: usize = 0xc0;
const TRANSLATIONS_OCTWORD_SIZE: Field = Field(0x1a0, 32);
const LOG_ENTITY_SIZE: Field = Field(0x1db, 5);

/// The modes whose list names other keys. In a KSM list every entry has the same size.
const KLM: u32 = 2;
const KSM: u32 = 3;

impl<H: Host> Kernel<H> {
    pub(super) fn create_mkey(&mut self, call: &Call, command: Fields) -> Answer<u32> {
        let mkc = command.at(0x80);
        let (mode, capacity) = (mkc.get(ACCESS_MODE_1_0), mkc.get(TRANSLATIONS_OCTWORD_SIZE));
        supported(self.nic.config.has(Feature::IndirectKeys))?;
        supported(![ACCESS_MODE_4_2, LENGTH64, BSF_EN].into_iter().any(|field| mkc.has(field)))?;
        supported(mode == KLM || mode == KSM && !mkc.has(FREE))?;
        require(capacity <= limits::KLM_LIST, "the list is longer than the device allows")?;
        let pd = self.numbered(call, Kind::Pd, mkc.get(PD))?;
        let mut key = Indirect::new(pd, mkc.get(MKEY_7_0) as u8, capacity, mkc.has(EN_RINVAL));
        if !mkc.has(FREE) {
            let count = command.get(TRANSLATIONS_OCTWORD_ACTUAL_SIZE) as usize;
            let list = command.at(KLM_PAS_MTT);
            let fits = count <= capacity as usize && count * KLM_BITS / 8 <= list.0.len();
            require(fits, "the list is longer than the key or the command")?;
            let entries = (0..count).map(|nth| list.at(nth * KLM_BITS)).map(|klm| {
                let len =
                    if mode == KSM { 1 << mkc.get(LOG_ENTITY_SIZE) } else { klm.get(Field(0, 32)) };
                (klm.get(Field(0x20, 32)), (klm.wide(0x40), len.into()))
            });
            let access = ACCESS.into_iter().filter(|(_, field)| mkc.has(*field));
            let span = (mkc.wide(START_ADDR), mkc.wide(LEN));
            key.lay_out(access.map(|(flag, _)| flag).collect(), span, entries);
        }
        Ok(self.add_indirect(call, Kind::Mkey, pd, key)?.0)
    }
}
