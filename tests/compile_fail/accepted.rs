//! Each function of `cases/` with its misuse put right. They must compile, and are never run.

// These are fragments: they ignore their results, and prove nothing about safety at run time.
#![allow(unused, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]

mod buffer_in_flight {
    use mlx5_direct::*;

    fn send(mut rc: QueuePair<Rc>, mut buffer: Buffer) {
        buffer[0] = 1;
        rc.send().buffer(buffer);
    }

    fn read(mut rc: QueuePair<Rc>, mut buffer: Buffer, remote: RemoteRegion) {
        buffer[0] = 1;
        rc.read(remote).into_buffer(buffer, 8);
    }

    fn fetch_add(mut rc: QueuePair<Rc>, mut buffer: Buffer, remote: RemoteRegion) {
        buffer[0] = 1;
        rc.fetch_add(remote, 1).into_buffer(buffer);
    }

    fn receive(mut rc: QueuePair<Rc>, mut buffer: Buffer) {
        buffer[0] = 1;
        rc.receive(0, buffer);
    }
}

mod view_outlives_post {
    use mlx5_direct::*;

    fn view_of_a_buffer(mut rc: QueuePair<Rc>, mut buffer: Buffer) {
        let view = buffer.to_vec();
        rc.receive(0, buffer);
        view[0];
    }

    fn view_of_a_send_buffer(mut rc: QueuePair<Rc>, mut buffer: Buffer, mut message: SendBuffer) {
        let view = &mut buffer;
        rc.send().range(&mut message, ..);
        view[0] = 1;
    }

    fn view_of_the_ring(mut rc: QueuePair<Rc>) {
        let mut kept = None;
        rc.send().inline_with(8, |room| {
            kept = Some(room.len());
            8
        });
    }
}

mod threads {
    use mlx5_direct::*;

    fn in_two_threads<A, B>(_: impl FnOnce() -> A + Send, _: impl FnOnce() -> B + Send) {}

    fn one_register_in_two_threads(
        mut first: QueuePair<Rc, SharedRegister>,
        mut second: QueuePair<Rc, SharedRegister>,
        mut register: BlueFlameRegister,
        mut other_register: BlueFlameRegister,
    ) {
        in_two_threads(|| first.ring_on(&mut register), || second.ring_on(&mut other_register));
    }

    fn copy_of_a_register(mut register: BlueFlameRegister) {
        let copy = register;
    }

    fn ring_without_the_shared_register(mut rc: QueuePair<Rc>) {
        rc.ring();
    }

    fn one_qp_in_two_threads(mut rc: QueuePair<Rc>, mut uc: QueuePair<Uc>) {
        in_two_threads(|| rc.ring(), || uc.ring());
    }

    fn a_pinned_qp_cannot_leave_its_thread(rc: QueuePair<Rc>) -> QueuePair<Rc, ThreadRegister> {
        static_assertions::assert_impl_all!(QueuePair<Rc>: Send);
        static_assertions::assert_not_impl_any!(QueuePair<Rc, ThreadRegister>: Send);
        rc.pin_to_thread()
    }
}

mod missing_operation {
    use mlx5_direct::*;

    fn read(mut rc: QueuePair<Rc>, remote: RemoteRegion) {
        rc.read(remote);
    }

    fn fetch_add(mut rc: QueuePair<Rc>, remote: RemoteRegion) {
        rc.fetch_add(remote, 1);
    }

    fn compare_swap(mut rc: QueuePair<Rc>, remote: RemoteRegion) {
        rc.compare_swap(remote, 1, 2);
    }

    fn write(mut uc: QueuePair<Uc>, remote: RemoteRegion) {
        uc.write(remote);
    }

    fn send(mut uc: QueuePair<Uc>) {
        uc.send();
    }

    fn send_to(mut ud: QueuePair<Ud>, to: Destination) {
        ud.send_to(&to);
    }

    fn connect(mut uc: QueuePair<Uc>, to: Destination) {
        uc.connect(&to.address());
    }

    fn read_in_a_chain(mut rc: QueuePair<Rc>, mut buffer: Buffer, remote: RemoteRegion) {
        rc.chain(|chain| chain.read(remote).into_buffer(buffer, 8));
    }

    fn inline_read(mut rc: QueuePair<Rc>, remote: RemoteRegion) {
        rc.write(remote).inline(&[]);
    }
}

mod memory_access {
    use mlx5_direct::*;

    fn shared_region_as_a_slice(mut frozen: Region<Frozen>) {
        let bytes: &[u8] = &frozen;
    }

    fn opaque_region_as_a_slice(mut frozen: Region<Frozen>) {
        let bytes: &[u8] = &frozen;
    }

    fn write_to_a_frozen_region(mut buffer: Buffer) {
        buffer[0] = 1;
    }

    fn sink_in_a_frozen_region(mut shared: Region<Shared>) {
        shared.sink(..);
    }

    fn read_into_a_slice(mut rc: QueuePair<Rc>, mut shared: Region<Shared>, remote: RemoteRegion) {
        rc.read(remote).scatter(&[shared.sink(..).unwrap()]);
    }
}

mod needs_unsafe {
    use mlx5_direct::*;

    fn unchecked_cq(device: Device) {
        unsafe { device.cq_builder().unchecked() };
    }

    fn raw_gather_list(mut rc: QueuePair<Rc>) {
        unsafe { rc.send().gather_raw(&[]) };
    }

    fn raw_receive(mut rc: QueuePair<Rc>) {
        unsafe { rc.receive_raw(0, &[]) };
    }
}

mod chain {
    use mlx5_direct::*;

    fn ring(mut rc: QueuePair<Rc>, mut uc: QueuePair<Uc>) {
        rc.chain(|_| Ok(uc.ring()));
    }

    fn swap(mut rc: QueuePair<Rc>, mut first: QueuePair<Rc, SharedRegister>) {
        rc.chain(|a| first.chain(|b| Ok(drop((a, b)))));
    }
}
