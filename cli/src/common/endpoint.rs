//! The device, PD, queues and memory on which every subcommand runs its traffic.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{
    Access, Address, Backend, Buffer, Completion, CompletionQueue, Connected, Device, DoorbellKind,
    ErrorKind, Failure, Memory, Mtu, Port, PortState, ProtectionDomain, QpBuilder, QueuePair,
    Region, Route, Shared, Transport,
};

use super::output::device_label;
use super::wait::{Deadline, Waiter};

/// The depth of a send or receive queue, unless its user sets another.
pub(crate) const DEPTH: usize = 64;

/// Changes a builder's settings.
pub(crate) trait Tune<B>: Fn(B) -> B {}

impl<B, F: Fn(B) -> B> Tune<B> for F {}

/// A PD on one port of an open device, like an interface in UCX. It creates queues and memory.
#[derive(Clone)]
pub(crate) struct Iface {
    pub(crate) pd: ProtectionDomain,
    pub(crate) port: Port,
    /// The source GID, if packets carry a GRH.
    pub(crate) gid_index: Option<u8>,
    pub(crate) route: Route,
    /// Ends each wait of this interface's endpoints.
    pub(crate) deadline: Deadline,
}

impl Iface {
    /// Takes the first active port that has RDMA by default. With none it takes the nearest to that,
    /// and creating a QP then reports what is wrong with that port.
    pub(crate) fn new(
        device: &Device,
        port: Option<u8>,
        gid_index: Option<u8>,
        route: Route,
        timeout: Duration,
    ) -> Result<Self> {
        let ports = device.ports()?.into_iter();
        let best = ports.min_by_key(|port| (!port.has_rdma(), port.state != PortState::Active));
        let port = device.port(port.or(best.map(|port| port.number)).unwrap_or(1))?;
        let default_gid = port.default_gid().filter(|_| port.needs_grh);
        let route = gid_index.into_iter().fold(route.port(port.number), Route::gid_index);
        Ok(Self {
            pd: device.protection_domain()?,
            // The peer answers to the GID that it was given, so datagrams must not take another.
            route: route.pin(device).unwrap_or(route),
            gid_index: gid_index.or(default_gid.map(|entry| entry.index)),
            port,
            deadline: Deadline::new(timeout),
        })
    }

    /// Opens another context of the same device, with the same route and a new deadline.
    pub(crate) fn reopen(&self, backend: Backend) -> Result<Self> {
        let device = Device::options().name(&self.device().info().name).backend(backend).open()?;
        let deadline = Deadline::new(self.deadline.timeout);
        Ok(Self { pd: device.protection_domain()?, deadline, ..self.clone() })
    }

    pub(crate) fn device(&self) -> &Device {
        self.pd.device()
    }

    /// Sets the path MTU to the value of `-m`, or else to `default`.
    pub(crate) fn set_mtu(&mut self, flag: Option<Mtu>, default: Mtu) -> Result<Mtu> {
        let active = self.port.active_mtu;
        let mtu = flag.unwrap_or(default.min(active));
        ensure!(mtu <= active, "-m {mtu} is above the port's MTU: use {active} or less");
        self.route = self.route.mtu(mtu);
        Ok(mtu)
    }

    pub(crate) fn waiter(&self, events: bool) -> Result<Waiter> {
        let channel = events.then(|| self.device().completion_channel()).transpose()?;
        Ok(Waiter { deadline: self.deadline, channel })
    }

    /// Creates a CQ for one QP of the default depth.
    pub(crate) fn cq(&self) -> Result<CompletionQueue> {
        Ok(self.device().completion_queue(2 * DEPTH)?)
    }

    pub(crate) fn qp<T: Transport>(&self, cq: &CompletionQueue) -> QpBuilder<T> {
        self.pd.qp(cq).route(self.route).send_depth(DEPTH).recv_depth(DEPTH)
    }

    pub(crate) fn endpoint<T: Transport>(
        &self,
        cq: CompletionQueue,
        tune: impl Tune<QpBuilder<T>>,
    ) -> mlx5_direct::Result<Endpoint<T>> {
        Ok(Endpoint { qp: tune(self.qp(&cq)).build()?, cq, iface: self.clone() })
    }

    /// Creates a buffer that holds `bytes`.
    pub(crate) fn buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(bytes.len().max(1))?;
        buffer.extend_from_slice(bytes)?;
        Ok(buffer)
    }

    /// Registers a copy of `bytes` that the peer may read and write.
    pub(crate) fn region(&self, bytes: &[u8]) -> Result<Region<Shared>> {
        self.region_with(bytes, Access::REMOTE_READ | Access::REMOTE_WRITE)
    }

    pub(crate) fn region_with(&self, bytes: &[u8], access: Access) -> Result<Region<Shared>> {
        let mut region = self.pd.shared(Memory::zeroed(bytes.len())?, access)?;
        region.write(0, bytes)?;
        Ok(region)
    }

    /// Returns the address of `qp` as the upstream programs exchange it. It has a GID only if
    /// packets carry a GRH: given a GID, those programs add a GRH, which fails without their `-g`.
    pub(crate) fn address<T>(&self, qp: &QueuePair<T>) -> Address {
        let full = qp.address();
        let address = Address::new(full.qpn(), full.psn()).with_lid(full.lid());
        self.gid_index.and(full.gid()).map_or(address, |gid| address.with_gid(gid))
    }

    /// Describes the path that the requests and completions of `qp` take.
    pub(crate) fn describe<T>(
        &self,
        qp: &QueuePair<T>,
        cq: &CompletionQueue,
        events: bool,
    ) -> String {
        let device = self.device();
        let waiting = if events { "sleeping on events" } else { "polling" };
        let how = match qp.doorbell() {
            DoorbellKind::Verbs => device.backend_reason().to_owned(),
            doorbell => format!("{doorbell}, {}-byte CQEs", cq.cqe_size()),
        };
        format!("{}, {} ({how}), {waiting}", device_label(&device.info().name), device.backend())
    }
}

/// A QP with a CQ of its own.
pub(crate) struct Endpoint<T> {
    pub(crate) qp: QueuePair<T>,
    pub(crate) cq: CompletionQueue,
    pub(crate) iface: Iface,
}

impl<T> Endpoint<T> {
    /// Rings, and waits for the next completion, which must have this `wr_id`.
    fn wait(&mut self, id: u64) -> Result<Completion> {
        self.qp.ring();
        let completion = self.iface.deadline.until(|| poll(&mut self.cq))?;
        if completion.id() != id {
            completion.result()?;
            bail!("request {} completed in place of {id}", completion.id());
        }
        Ok(completion)
    }

    /// Rings, and waits for request `id` to succeed.
    pub(crate) fn done(&mut self, id: u64) -> Result<Completion> {
        let completion = self.wait(id)?;
        completion.result()?;
        Ok(completion)
    }

    /// Rings, and waits for request `id` to fail.
    pub(crate) fn failed(&mut self, id: u64) -> Result<Failure> {
        self.wait(id)?.result().err().with_context(|| format!("request {id} did not fail"))
    }
}

/// Connects two QPs of this process to each other.
pub(crate) fn connect<T: Connected>(a: &mut QueuePair<T>, b: &mut QueuePair<T>) -> Result<()> {
    a.connect(&b.address())?;
    Ok(b.connect(&a.address())?)
}

/// Takes one completion, and fails if the CQ has had an unmatched CQE.
pub(crate) fn poll(cq: &mut CompletionQueue) -> Result<Option<Completion>> {
    let completion = cq.poll_one();
    ensure!(cq.counters().strays == 0, "a CQE named no outstanding request");
    Ok(completion)
}

pub(crate) fn contents(region: &Region<Shared>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes)?;
    Ok(bytes)
}

/// Calls `build` with `max_inline`, which it halves for as long as the device refuses it.
pub(crate) fn fit_inline<Q>(
    max_inline: &mut usize,
    build: impl Fn(usize) -> mlx5_direct::Result<Q>,
) -> mlx5_direct::Result<Q> {
    loop {
        match build(*max_inline) {
            Err(error) if error.kind() == ErrorKind::Limit && *max_inline > 0 => *max_inline /= 2,
            built => return built,
        }
    }
}
