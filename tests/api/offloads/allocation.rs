//! Posting and polling with offloads neither allocate nor free. Changes to keys are the exception.

use mlx5_direct::Flow;
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::Frame;

use crate::memory::allocation::{assert_no_allocation, attach, retire};

cases!([direct]: dc_and_frames_do_not_allocate_with_compression_or_timestamps on ethernet());

fn dc_and_frames_do_not_allocate_with_compression_or_timestamps(rig: &Rig) {
    for builder in [rig.device.cq_builder().compressed(), rig.device.cq_builder().timestamps()] {
        let (mut cq, mut pool, memory) =
            (builder.build(1024).unwrap(), rig.pd.pool(256).build().unwrap(), rig.target(64));
        let mut srq = rig.pd.srq(&cq).build().unwrap();
        let (target, mut dc) = (
            rig.pd.dc_target(&srq).build().unwrap(),
            rig.pd.dc(&cq).masked_atomics().build().unwrap(),
        );
        let mut raw =
            rig.pd.ethernet(&cq).self_loopback().tso().multi_packet().send_sges(2).build().unwrap();
        let (to, _rule) =
            (dc.destination(&target.address()).unwrap(), raw.steer(Flow::matching()).unwrap());
        let (frame, headers, slice) =
            (Frame::UDP.with(b"x"), Frame::TCP.headers(64), memory.slice(..).unwrap());

        attach(&mut cq);
        assert_no_allocation(|| {
            for _ in 0..20 {
                srq.refill_from(&mut pool, 3).unwrap();
                (0..3).for_each(|_| dc.to(&to).send().inline(b"x").unwrap());
                dc.to(&to)
                    .swap(memory.remote(), 1u32)
                    .signaled(0)
                    .into_buffer(pool.get().unwrap())
                    .unwrap();
                dc.ring();
                raw.refill_from(&mut pool, 5).unwrap();
                raw.send_frame().checksums().inline(&frame).unwrap();
                raw.send_segmented(&headers, 32).gather(&[slice]).unwrap();
                raw.send_frames().signaled(0).slices(&[slice; 2]).unwrap();
                raw.ring();
                assert_eq!(retire(&mut cq, &mut pool, 10), 0);
            }
        });
    }
}
