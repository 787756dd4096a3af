//! Changing the order and the byte order of a segment's fields in one instruction.
//!
//! On x86-64 that needs SSSE3. The verbs of the data path are compiled for SSSE3 and MOVBE, so a CPU
//! without them keeps libmlx5.

use std::mem::transmute;

use mlx5_direct::ffi::hw::Segment;
use mlx5_direct::ffi::ibv_sge;
use mlx5_hwdefs::{DS_BYTES, DataSeg};

pub(crate) fn cpu_is_supported() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("ssse3") && is_x86_feature_detected!("movbe");
    #[cfg(target_arch = "aarch64")]
    return true;
}

/// Byte `i` of the result is `bytes[order[i]] & masks[i]`.
#[inline(always)]
pub(crate) fn shuffle(bytes: Segment, order: Segment, masks: Segment) -> Segment {
    #[cfg(target_arch = "aarch64")]
    use std::arch::aarch64::{uint8x16_t as Vector, vandq_u8 as and, vqtbl1q_u8 as shuffle};
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::{__m128i as Vector, _mm_and_si128 as and, _mm_shuffle_epi8 as shuffle};
    // SAFETY: any 16 bytes are a vector, and no verb is replaced unless the CPU is supported.
    unsafe {
        let [bytes, order, masks] = transmute::<[Segment; 3], [Vector; 3]>([bytes, order, masks]);
        transmute::<Vector, Segment>(and(shuffle(bytes, order), masks))
    }
}

#[inline(always)]
pub(crate) fn data_segment(sge: &ibv_sge) -> Segment {
    // The encoder gives the order, from an SGE each of whose bytes holds its own offset.
    const ORDER: Segment = {
        let offsets: Segment = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        // SAFETY: an SGE is 16 bytes of integers.
        let ibv_sge { addr, length, lkey } = unsafe { transmute::<Segment, ibv_sge>(offsets) };
        DataSeg::new(addr, length, lkey).to_bytes()
    };
    // SAFETY: as above.
    shuffle(unsafe { transmute::<ibv_sge, Segment>(*sge) }, ORDER, [u8::MAX; DS_BYTES])
}
