//! `mlx5-direct info`: each device's ports, GIDs, limits, features and back end.

use anyhow::{Result, ensure};
use mlx5_direct::{Device, Feature, LinkLayer, Port};
use serde::Serialize;

use crate::common::output::{Json, device_label};

const JSON_FORMAT: u32 = 1;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Only this device
    #[arg(short = 'd', long, value_name = "NAME")]
    ib_dev: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    devices: Vec<DeviceReport>,
    errors: Vec<String>,
}

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    guid: String,
    firmware: String,
    vendor_id: u32,
    part_id: u32,
    backend: String,
    backend_reason: String,
    atomics: bool,
    limits: Limits,
    features: Vec<FeatureReport>,
    ports: Vec<PortReport>,
}

#[derive(Serialize)]
struct Limits {
    qps: u32,
    depth: u32,
    sges: u32,
    read_sges: u32,
    cq_entries: u32,
    srq_depth: u32,
    srq_sges: u32,
    read_depth: u8,
    responder_depth: u8,
    region_bytes: u64,
}

#[derive(Serialize)]
struct FeatureReport {
    name: &'static str,
    available: bool,
    /// Why the feature is not available.
    reason: Option<String>,
    #[serde(skip)]
    feature: Feature,
}

#[derive(Serialize)]
struct PortReport {
    number: u8,
    state: String,
    link_layer: String,
    lid: Option<u16>,
    active_mtu: u32,
    max_mtu: u32,
    max_message: u32,
    /// Whether the port has InfiniBand or RoCE.
    rdma: bool,
    needs_grh: bool,
    gids: Vec<GidReport>,
}

#[derive(Serialize)]
struct GidReport {
    index: u8,
    gid: String,
    kind: String,
    default: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut report = Report::default();
    // One device that will not open must not hide the others.
    for device in open(args) {
        match device.and_then(|device| DeviceReport::new(&device)) {
            Ok(device) => report.devices.push(device),
            Err(error) => report.errors.push(error.to_string()),
        }
    }
    if args.json {
        Json::new(JSON_FORMAT, &report).print()?;
    } else {
        report.devices.iter().try_for_each(DeviceReport::print)?;
    }
    report.errors.dedup();
    ensure!(report.errors.is_empty(), "{}", report.errors.join("; "));
    Ok(())
}

fn open(args: &Args) -> Vec<mlx5_direct::Result<Device>> {
    match (&args.ib_dev, Device::list()) {
        (Some(name), _) => vec![Device::open(name)],
        (None, Ok(names)) if !names.is_empty() => {
            names.iter().map(|name| Device::open(name)).collect()
        }
        // The driver's error says why there is none, and what to do.
        (None, _) => vec![Device::open_default()],
    }
}

impl DeviceReport {
    fn new(device: &Device) -> mlx5_direct::Result<Self> {
        let info = device.info();
        let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", (info.guid >> shift) as u16));
        Ok(Self {
            name: info.name.clone(),
            guid: guid.join(":"),
            firmware: info.firmware.clone(),
            vendor_id: info.vendor_id,
            part_id: info.part_id,
            backend: device.backend().to_string(),
            backend_reason: device.backend_reason().to_owned(),
            atomics: device.has_atomics(),
            limits: Limits {
                qps: info.max_qps,
                depth: info.max_depth,
                sges: info.max_sges,
                read_sges: info.max_read_sges,
                cq_entries: info.max_cq_entries,
                srq_depth: info.max_srq_depth,
                srq_sges: info.max_srq_sges,
                read_depth: info.max_read_depth,
                responder_depth: info.max_responder_depth,
                region_bytes: info.max_region,
            },
            features: Feature::ALL.iter().map(|&each| FeatureReport::new(device, each)).collect(),
            ports: device.ports()?.iter().map(PortReport::new).collect(),
        })
    }

    fn print(&self) -> Result<()> {
        let Self { name, guid, firmware, vendor_id, part_id, backend, backend_reason, .. } = self;
        let Limits { qps, depth, sges, read_sges, read_depth, responder_depth, .. } = self.limits;
        let Limits { cq_entries, srq_depth, srq_sges, region_bytes, .. } = self.limits;
        say!("{}", device_label(name))?;
        say!("  path     {backend}: {backend_reason}")?;
        say!("  model    vendor {vendor_id:#06x}, part {part_id}, firmware {firmware}")?;
        say!("  GUID     {guid}")?;
        say!("  QPs      up to {qps}, of {depth} requests with {sges} SGEs")?;
        say!("  READs    up to {read_depth} out and {responder_depth} in, with {read_sges} SGEs")?;
        say!("  atomics  {}", if self.atomics { "yes" } else { "no" })?;
        say!("  CQs      of up to {cq_entries} entries")?;
        say!("  SRQs     of up to {srq_depth} receives with {srq_sges} SGEs")?;
        say!("  regions  of up to {region_bytes:#x} bytes")?;
        self.ports.iter().try_for_each(PortReport::print)?;
        say!("  features")?;
        self.features.iter().try_for_each(|FeatureReport { feature, reason, .. }| match reason {
            None => say!("    {feature:<22} yes"),
            Some(reason) => say!("    {feature:<22} no: {reason}"),
        })
    }
}

impl FeatureReport {
    fn new(device: &Device, feature: Feature) -> Self {
        // The report already names the feature and the device.
        let preamble = format!("cannot use {feature} on {}: ", device.info().name);
        let reason = device.require(feature).err().map(|error| {
            let message = error.to_string();
            message.strip_prefix(&preamble).unwrap_or(&message).to_owned()
        });
        Self { name: feature.name(), available: reason.is_none(), reason, feature }
    }
}

impl PortReport {
    fn new(port: &Port) -> Self {
        let gids = port.gids.iter().map(|entry| GidReport {
            index: entry.index,
            gid: entry.gid.to_string(),
            kind: entry.kind.to_string(),
            default: port.default_gid() == Some(*entry),
        });
        Self {
            number: port.number,
            state: port.state.to_string(),
            link_layer: port.link_layer.to_string(),
            lid: (port.link_layer == LinkLayer::InfiniBand).then_some(port.lid),
            active_mtu: port.active_mtu.bytes(),
            max_mtu: port.max_mtu.bytes(),
            max_message: port.max_message,
            rdma: port.has_rdma(),
            needs_grh: port.needs_grh,
            gids: gids.collect(),
        }
    }

    fn print(&self) -> Result<()> {
        let Self { number, state, link_layer, active_mtu, max_mtu, max_message, .. } = self;
        let lid = self.lid.map(|lid| format!(", LID {lid}")).unwrap_or_default();
        say!(
            "  port {number:<3} {state}, {link_layer}{lid}, MTU {active_mtu} of {max_mtu}, \
             messages of up to {max_message} bytes"
        )?;
        if !self.rdma {
            say!(
                "    RoCE is off: the port has no GID, and carries raw Ethernet but no RC, UC, UD or DC"
            )?;
        } else if self.needs_grh && self.lid.is_some() {
            say!("    every packet needs a GRH, so peers must exchange GIDs")?;
        }
        self.gids.iter().try_for_each(|GidReport { index, gid, kind, default }| {
            say!("    GID {index:<2} {gid} ({kind}{})", if *default { ", default" } else { "" })
        })
    }
}
