//! Completions, which polling returns.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU64;

use mlx5_hwdefs::{Be32, ChecksumVerdict, Cqe, CqeOpcode, GRH_BYTES, OpOwn, Syndrome};

use crate::device::Address;
use crate::error::{Failure, Operation};
use crate::memory::Buffer;
use crate::util::flags;

/// The source of a received datagram, from its `struct ibv_wc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sender {
    /// The sending QP's number (`src_qp`).
    #[doc(alias = "src_qp")]
    pub qpn: u32,
    /// The sending port's LID (`slid`). The LID means nothing on RoCE.
    #[doc(alias = "slid")]
    pub lid: u16,
    /// The datagram's service level (`sl`). The level means nothing on RoCE.
    pub service_level: u8,
    /// The path bits of the LID that the datagram was sent to (`dlid_path_bits`).
    #[doc(alias = "dlid_path_bits")]
    pub path_bits: u8,
    /// Whether the 40 bytes before the payload hold a GRH (`IBV_WC_GRH`).
    #[doc(alias = "IBV_WC_GRH")]
    pub has_grh: bool,
}

flags! {
    /// The checksums of a received frame that the device has found right.
    ///
    /// A missing flag means wrong or not checked, so check that checksum in software. On verbs,
    /// both are set or neither, and only for IPv4.
    Checksums: u8 {
        /// The IP header is sound, and for IPv4 its checksum is right.
        IP = ChecksumVerdict::L3_OK.bits();
        /// The TCP or UDP checksum is right.
        L4 = ChecksumVerdict::L4_OK.bits();
    }
}

impl Checksums {
    #[inline(always)]
    pub(crate) fn new(verdict: u8) -> Self {
        Self(verdict & Self::all().0)
    }
}

/// What carried a receive, which decides the fields of its CQE that are valid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    Connection,
    Datagram,
    Frame,
}

/// A work completion (`struct ibv_wc`): the end of one request, with the buffer that the request
/// held.
///
/// There is a completion for each receive, and for each send request that was signalled, had a
/// buffer moved in, or failed. The completions of one send queue, or of one QP's receives, come in
/// order.
///
/// ```
/// use mlx5_direct::Operation;
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// qp.receive(1, pd.buffer(64)?)?;
/// qp.send().immediate(0xabc).inline(b"hello")?;
/// qp.ring();
///
/// let completion = loop {
///     if let Some(completion) = cq.poll_one() {
///         break completion;
///     }
/// };
/// assert_eq!((completion.id(), completion.operation()), (1, Operation::Receive));
/// assert_eq!((completion.result()?, completion.immediate()), (5, Some(0xabc)));
/// assert_eq!(&completion.into_buffer().unwrap()[..], b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_wc"))]
pub struct Completion {
    id: u64,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) timestamp: Option<NonZeroU64>,
    qpn: u32,
    len: u32,
    /// The parts of a receive's CQE that are decoded only when the caller asks.
    source: [u64; 2],
    immediate: Be32,
    op_own: OpOwn,
    carrier: Carrier,
    operation: Operation,
    /// In a failure, `len` holds the syndrome and the vendor syndrome.
    is_failure: bool,
}

// The struct has no padding, which the compiler would carry through the poll loop in registers.
const _: () = assert!(size_of::<Completion>() == 56);

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("qpn", &self.qpn)
            .field("operation", &self.operation)
            .field("result", &self.result())
            .field("immediate", &self.immediate())
            .field("invalidated", &self.invalidated())
            .field("checksums", &self.checksums())
            .field("timestamp", &self.timestamp())
            .field("sender", &self.sender())
            .field("buffer", &self.buffer)
            .finish()
    }
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(
        id: u64,
        qpn: u32,
        operation: Operation,
        len: u32,
        buffer: Option<Buffer>,
    ) -> Self {
        Self {
            id,
            buffer,
            timestamp: None,
            qpn,
            len,
            source: [0; 2],
            immediate: Be32::new(0),
            op_own: OpOwn(0),
            carrier: Carrier::Connection,
            operation,
            is_failure: false,
        }
    }

    #[inline(always)]
    pub(crate) fn received(
        id: u64,
        qpn: u32,
        len: u32,
        is_write: bool,
        (cqe, carrier): (Cqe, Carrier),
        buffer: Option<Buffer>,
    ) -> Self {
        let operation = if is_write { Operation::ReceiveWrite } else { Operation::Receive };
        let [_, _, first, second, ..]: [u64; 8] = zerocopy::transmute!(cqe);
        let (source, Cqe { imm_inval_pkey: immediate, op_own, .. }) = ([first, second], cqe);
        Self { source, immediate, op_own, carrier, ..Self::new(id, qpn, operation, len, buffer) }
    }

    pub(crate) fn failed(self, syndrome: Syndrome, vendor_syndrome: u8) -> Self {
        Self {
            len: u32::from_le_bytes([syndrome.0, vendor_syndrome, 0, 0]),
            is_failure: true,
            ..self
        }
    }

    /// A CQE with only the fields that describe the sender and the checksums.
    #[inline(always)]
    fn source(&self) -> Cqe {
        zerocopy::transmute!([0, 0, self.source[0], self.source[1], 0, 0, 0, 0])
    }

    /// Returns the `wr_id` that the request was posted with; 0 if the request had none.
    #[doc(alias("wr_id"))]
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the number of the request's QP (`qp_num`), or 0 for a receive flushed from a dropped
    /// SRQ.
    #[doc(alias = "qp_num")]
    #[inline]
    pub fn qpn(&self) -> u32 {
        self.qpn
    }

    /// Returns the kind of request that completed (`opcode`).
    #[doc(alias = "opcode")]
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Returns the number of bytes that were sent, read or received (`byte_len`), without a
    /// datagram's GRH.
    ///
    /// # Errors
    /// A [`Failure`] if the request's status is not `IBV_WC_SUCCESS`.
    #[doc(alias("byte_len", "status"))]
    #[inline]
    pub fn result(&self) -> Result<usize, Failure> {
        let Self { id, qpn, operation, .. } = *self;
        let [syndrome, vendor_syndrome, ..] = self.len.to_le_bytes();
        match self.is_failure {
            true => {
                Err(Failure { id, qpn, operation, syndrome: Syndrome(syndrome), vendor_syndrome })
            }
            false => Ok(self.len as usize),
        }
    }

    /// Returns the immediate data (`imm_data`) that came with a received message, in host byte
    /// order.
    #[doc(alias("imm_data"))]
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        let Self { op_own, immediate, .. } = *self;
        // Of the opcodes of a success, only those with an immediate are odd.
        const _: () = assert!(CqeOpcode::RESP_WRITE_IMM.0 == 1 && CqeOpcode::RESP_SEND_IMM.0 == 3);
        (op_own.opcode().0 & 1 != 0).then(|| immediate.get())
    }

    /// Returns the rkey of the [memory window](crate::Window) that a received message has
    /// invalidated (`invalidated_rkey`).
    #[doc(alias = "invalidated_rkey")]
    #[inline]
    pub fn invalidated(&self) -> Option<u32> {
        (self.op_own.opcode() == CqeOpcode::RESP_SEND_INVAL).then(|| self.immediate.get())
    }

    /// Returns the checksums of a received Ethernet frame that the device has found right
    /// (`IBV_WC_IP_CSUM_OK`).
    #[doc(alias = "IBV_WC_IP_CSUM_OK")]
    #[inline]
    pub fn checksums(&self) -> Checksums {
        Checksums::new(if self.carrier == Carrier::Frame { self.source().hds_ip_ext } else { 0 })
    }

    /// Returns when the device completed the request, in nanoseconds, as
    /// `ibv_wc_read_completion_wallclock_ns` does on a CQ with
    /// [timestamps](crate::CqBuilder::timestamps). A failed request has none, and nor has a request
    /// that was retired by a later request's CQE.
    #[doc(alias = "ibv_wc_read_completion_wallclock_ns")]
    #[inline]
    pub fn timestamp(&self) -> Option<u64> {
        self.timestamp.map(NonZeroU64::get)
    }

    /// Returns the source of a received datagram (`src_qp`, `slid` and `sl`).
    #[inline]
    pub fn sender(&self) -> Option<Sender> {
        let cqe = self.source();
        if self.carrier != Carrier::Datagram {
            return None;
        }
        Some(Sender {
            qpn: cqe.source_qpn(),
            lid: cqe.slid.get(),
            service_level: cqe.sl(),
            path_bits: cqe.ml_path & 0x7f,
            has_grh: cqe.has_grh(),
        })
    }

    /// Returns the address at which to answer a datagram that was received into a buffer, as
    /// `ibv_init_ah_from_wc` does. The address has the default Q_Key, since a packet does not tell
    /// its sender's.
    #[doc(alias("ibv_init_ah_from_wc", "ibv_create_ah_from_wc"))]
    pub fn reply_address(&self) -> Option<Address> {
        let sender = self.sender()?;
        let address = Address::new(sender.qpn, 0).with_lid(sender.lid);
        if !sender.has_grh {
            return Some(address);
        }
        Some(address.with_gid(source_gid(self.buffer.as_ref()?.headroom().last_chunk()?)))
    }

    /// Returns the value that an atomic found at its target, if the atomic was posted with a
    /// buffer.
    #[inline]
    pub fn fetched(&self) -> Option<u64> {
        let reply = self.buffer.as_ref().filter(|_| self.operation.is_atomic())?;
        let wide = reply.first_chunk().map(|reply| u64::from_ne_bytes(*reply));
        wide.or_else(|| Some(u32::from_ne_bytes(*reply.first_chunk()?).into()))
    }

    /// Returns the buffer that moved in with the request. After a receive, READ or atomic the
    /// buffer's contents are what arrived, which is nothing after a failure. A send leaves the
    /// contents as they were.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }

    /// Takes the buffer that moved in with the request.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

/// On RoCE v2 over IPv4, the last 20 bytes are an IP header and the first 20 are undefined. Only
/// its checksum tells such a header from the end of a real GRH.
fn source_gid(grh: &[u8; GRH_BYTES]) -> Ipv6Addr {
    const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
    let sum: u32 =
        grh[20..].chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    if grh[20] == IPV4_WITHOUT_OPTIONS && (grh[0] >> 4 != 6 || sum.is_multiple_of(0xffff)) {
        Ipv4Addr::new(grh[32], grh[33], grh[34], grh[35]).to_ipv6_mapped()
    } else {
        Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|byte| grh[8 + byte]))
    }
}
