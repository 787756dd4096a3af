//! An application that makes and connects its queues with the `sideway` crate, and hands only the
//! data path to this driver.
//!
//! Building sideway takes CMake and libclang. Without a card:
//! `mlx5-direct emulate -- cargo run --manifest-path examples/sideway/Cargo.toml`.

use std::time::Duration;

use mlx5_direct::{Access, Device, Memory};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{CompletionQueue, GenericCompletionQueue};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::queue_pair::{QueuePair, QueuePairAttribute, QueuePairState};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PORT: u8 = 1;

/// The application's own way to RTS. Here the QP is its own peer.
fn connect(context: &DeviceContext, qp: &mut impl QueuePair) -> Result {
    let mut init = QueuePairAttribute::new();
    init.setup_state(QueuePairState::Init)
        .setup_pkey_index(0)
        .setup_port(PORT)
        .setup_access_flags(AccessFlags::RemoteWrite | AccessFlags::RemoteRead);
    qp.modify(&init)?;

    let mut path = AddressHandleAttribute::new();
    path.setup_port(PORT)
        .setup_dest_lid(context.query_port(PORT)?.lid())
        .setup_grh_src_gid_index(0)
        .setup_grh_dest_gid(&context.query_gid(PORT, 0)?)
        .setup_grh_hop_limit(1);
    let mut rtr = QueuePairAttribute::new();
    rtr.setup_state(QueuePairState::ReadyToReceive)
        .setup_address_vector(&path)
        .setup_path_mtu(Mtu::Mtu1024)
        .setup_dest_qp_num(qp.qp_number())
        .setup_rq_psn(0)
        .setup_max_dest_read_atomic(1)
        .setup_min_rnr_timer(12);
    qp.modify(&rtr)?;

    let mut rts = QueuePairAttribute::new();
    rts.setup_state(QueuePairState::ReadyToSend)
        .setup_sq_psn(0)
        .setup_timeout(14)
        .setup_retry_cnt(7)
        .setup_rnr_retry(7)
        .setup_max_read_atomic(1);
    Ok(qp.modify(&rts)?)
}

fn main() -> Result {
    let devices = DeviceList::new()?;
    let context = devices.get(0).ok_or("there is no RDMA device")?.open()?;
    let their_pd = context.alloc_pd()?;
    let their_cq = GenericCompletionQueue::from(context.create_cq_builder().setup_cqe(64).build()?);
    let mut their_qp = their_pd
        .create_qp_builder()
        .setup_max_inline_data(32)
        .setup_send_cq(their_cq.clone())
        .setup_recv_cq(their_cq.clone())
        .build()?;
    connect(&context, &mut their_qp)?;

    // SAFETY: sideway's objects were declared first, so they outlive these handles. Nothing has
    // been posted to them, and from here on sideway neither posts nor polls.
    let (pd, mut cq, mut qp) = unsafe {
        let device = Device::options().adopt(context.context().cast())?;
        let pd = device.adopt_protection_domain(their_pd.pd().cast())?;
        let cq = device.cq_builder().adopt(their_cq.cq().cast())?;
        let qp = pd.rc(&cq).adopt(their_qp.qp().cast())?;
        (pd, cq, qp)
    };

    let region = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    qp.write(region.remote()).inline(b"hello")?;
    qp.read(region.remote()).signaled(0).into_buffer(pd.buffer(64)?, 5)?;
    let mut reply = None;
    qp.drain(&mut cq, Duration::from_secs(10), |completion| reply = completion.into_buffer())?;
    assert_eq!(reply.as_deref(), Some(&b"hello"[..]));
    println!("read it back on sideway's QP {:#x}, through {}", qp.qpn(), qp.doorbell());
    Ok(())
}

#[test]
fn it_runs_on_both_back_ends_and_link_layers() {
    use mlx5_emulator::{Emulator, LinkLayer, Objects};

    for backend in ["direct", "verbs"] {
        for link_layer in [LinkLayer::InfiniBand, LinkLayer::Roce] {
            let emulator = Emulator::new().link_layer(link_layer).pedantic(true);
            emulator.env("MLX5_DIRECT_BACKEND", backend).test(|nic| {
                main().unwrap();
                assert_eq!(nic.stats().objects, Objects::default());
            });
        }
    }
}
