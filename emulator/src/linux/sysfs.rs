//! The parts of `/sys` and `/dev` that describe the devices, as a tree of plain files.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::kernel::identity::{FIRMWARE, PCI_DEVICE, PCI_VENDOR};
use crate::nic::device::Nic;
use crate::nic::fabric::port::{GidType, Port, PortId};

/// A PCI domain that no host is likely to have, so that no path hides one of the host's.
const DOMAIN: &str = "15b3";
const DRIVER: &str = "sys/bus/pci/drivers/mlx5_core";

/// A character device in `/dev/infiniband`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Node {
    Uverbs(usize),
    RdmaCm,
}

impl Node {
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "rdma_cm" => Some(Self::RdmaCm),
            _ => name.strip_prefix("uverbs")?.parse().ok().map(Self::Uverbs),
        }
    }

    /// The major and the minor number.
    pub(super) fn numbers(self) -> (u32, u32) {
        match self {
            Self::Uverbs(device) => (231, 192 + device as u32),
            Self::RdmaCm => (10, 121),
        }
    }

    fn dev(self) -> String {
        let (major, minor) = self.numbers();
        format!("{major}:{minor}")
    }
}

/// Groups of four hexadecimal digits.
fn groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

/// Where one device appears.
struct Places {
    /// The PCI address.
    slot: String,
    pci: String,
    device: String,
    verbs: String,
    node: String,
}

impl Places {
    fn of(index: usize) -> Self {
        let slot = format!("{DOMAIN}:{:02x}:00.0", index + 1);
        let pci = format!("sys/devices/pci{DOMAIN}:00/{slot}");
        Self {
            device: format!("{pci}/infiniband/mlx5_{index}"),
            verbs: format!("{pci}/infiniband_verbs/uverbs{index}"),
            node: format!("dev/infiniband/uverbs{index}"),
            slot,
            pci,
        }
    }

    /// The directories that list the device, each with what its link there leads to.
    fn listings(&self) -> [(&str, &str); 4] {
        [
            ("sys/class/infiniband", &self.device),
            ("sys/class/infiniband_verbs", &self.verbs),
            ("sys/bus/pci/devices", &self.pci),
            (DRIVER, &self.pci),
        ]
    }
}

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The interface through which the host would route to the devices' IPv4 addresses. Programs such
/// as UCX ask the routing table whether a GID's interface reaches their peer.
fn routing_interface() -> Option<String> {
    let table = fs::read_to_string("/proc/net/route").ok()?;
    let number = |hex| u32::from_str_radix(hex, 16).ok();
    let routes = table.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [name, network, _, _, _, _, _, mask, ..] = fields[..] else { return None };
        let (mask, ours) = (number(mask)?, u32::from_ne_bytes([192, 0, 2, 1]));
        (ours & mask == number(network)?).then_some((mask.count_zeros(), name))
    });
    routes.min().map(|(_, name)| name.into())
}

/// The tree. Only the emulator's thread changes it, and that thread also serves each `open`.
pub(super) struct Sysfs {
    pub root: PathBuf,
    /// The network interface of every RoCE GID.
    interface: String,
}

impl Sysfs {
    pub(super) fn build(root: PathBuf, nic: &Nic) -> io::Result<Self> {
        let tree = Self { root, interface: routing_interface().unwrap_or("lo".into()) };
        tree.put("sys/class/infiniband_verbs", &[("abi_version", "6")])?;
        tree.put("sys/class/misc/rdma_cm", &[("abi_version", "4"), ("dev", &Node::RdmaCm.dev())])?;
        tree.put("dev/infiniband", &[("rdma_cm", "")])?;
        (0..nic.config.devices).try_for_each(|index| tree.add_device(nic, index))?;
        Ok(tree)
    }

    /// Writes files of one line into a directory.
    fn put(&self, dir: &str, files: &[(&str, &str)]) -> io::Result<()> {
        let dir = self.root.join(dir);
        fs::create_dir_all(&dir)?;
        files.iter().try_for_each(|(name, value)| {
            let (path, line) = (dir.join(name), format!("{value}\n"));
            if !path.exists() {
                return fs::write(path, line);
            }
            // A program may have the old file open, and must not find it empty.
            let draft = self.root.join("draft");
            fs::write(&draft, line).and_then(|()| fs::rename(draft, path))
        })
    }

    /// Makes a link that is relative, as those of sysfs are.
    fn link(&self, dir: &str, name: &str, target: &str) -> io::Result<()> {
        self.put(dir, &[])?;
        let up = "../".repeat(dir.matches('/').count());
        let target = Path::new(&up).join(target.trim_start_matches("sys/"));
        symlink(target, self.root.join(dir).join(name))
    }

    fn add_device(&self, nic: &Nic, index: usize) -> io::Result<()> {
        let (places, name) = (Places::of(index), format!("mlx5_{index}"));
        self.add_pci_function(&places, nic.config.is_ethernet())?;
        // Programs look here for an address to give the RDMA CM, and for the port's MAC address.
        let (first, interface) =
            (PortId { device: index, number: 1 }, format!("{}/net/lo", places.pci));
        self.put(&interface, &[("dev_port", "0")])?;
        if nic.config.is_ethernet() {
            let address = first.mac().map(|byte| format!("{byte:02x}")).join(":");
            self.put(&interface, &[("address", &address)])?;
        }
        let guid = groups(&first.guid().to_be_bytes());
        let device = [
            ("node_type", "1: CA"),
            ("node_guid", &guid),
            ("sys_image_guid", &guid),
            ("node_desc", &format!("mlx5-emulator {name}")),
            ("fw_ver", &FIRMWARE.map(|part| part.to_string()).join(".")),
            ("hca_type", &format!("MT{PCI_DEVICE}")),
            ("hw_rev", "0x0"),
            ("board_id", "mlx5-emulator"),
        ];
        self.put(&places.device, &device)?;
        let verbs = [("abi_version", "1"), ("ibdev", &name), ("dev", &Node::Uverbs(index).dev())];
        self.put(&places.verbs, &verbs)?;
        self.put("dev/infiniband", &[(last_name(&places.node), "")])?;
        for number in 1..=nic.config.ports {
            let id = PortId { device: index, number };
            self.add_port(id, nic.port(id))?;
        }
        self.write_links(nic, index)?;
        self.link(&places.device, "device", &places.pci)?;
        self.link(&places.verbs, "device", &places.pci)?;
        self.link(&places.pci, "driver", DRIVER)?;
        self.link(&places.pci, "subsystem", "sys/bus/pci")?;
        let listings = places.listings();
        listings.iter().try_for_each(|(dir, target)| self.link(dir, last_name(target), target))
    }

    fn add_pci_function(&self, places: &Places, ethernet: bool) -> io::Result<()> {
        let subclass = if ethernet { 0 } else { 7 };
        let modalias = format!(
            "pci:v{PCI_VENDOR:08X}d{PCI_DEVICE:08X}sv{PCI_VENDOR:08X}sd00000007bc02sc{subclass:02}i00"
        );
        let uevent = format!(
            "DRIVER=mlx5_core\nPCI_ID={PCI_VENDOR:X}:{PCI_DEVICE:X}\nPCI_SLOT_NAME={}\n\
             MODALIAS={modalias}",
            places.slot
        );
        // The device is as near to one CPU as to any other.
        let status = fs::read("/proc/self/status")?;
        let status = String::from_utf8_lossy(&status);
        let cpus = |field| status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or("");
        let (vendor, speed) = (format!("{PCI_VENDOR:#x}"), "8.0 GT/s PCIe");
        let files = [
            ("modalias", modalias.as_str()),
            ("uevent", &uevent),
            ("vendor", &vendor),
            ("device", &format!("{PCI_DEVICE:#x}")),
            ("subsystem_vendor", &vendor),
            ("subsystem_device", "0x0007"),
            ("class", &format!("0x02{subclass:02}00")),
            ("numa_node", "-1"),
            ("local_cpus", cpus("Cpus_allowed:\t")),
            ("local_cpulist", cpus("Cpus_allowed_list:\t")),
            ("current_link_speed", speed),
            ("max_link_speed", speed),
            ("current_link_width", "16"),
            ("max_link_width", "16"),
        ];
        self.put(&places.pci, &files)
    }

    fn port_dir(id: PortId) -> String {
        format!("{}/ports/{}", Places::of(id.device).device, id.number)
    }

    fn add_port(&self, id: PortId, port: &Port) -> io::Result<()> {
        let (dir, ethernet) = (Self::port_dir(id), port.is_ethernet());
        let files = [
            ("link_layer", if ethernet { "Ethernet" } else { "InfiniBand" }),
            ("rate", "100 Gb/sec (4X EDR)"),
            ("lid", &format!("{:#x}", port.lid)),
            ("lid_mask_count", "0"),
            ("sm_lid", if ethernet { "0x0" } else { "0x1" }),
            ("sm_sl", "0"),
            ("cap_mask", &format!("{:#010x}", port.cap_flags())),
        ];
        self.put(&dir, &files)?;
        self.put(&format!("{dir}/pkeys"), &[("0", "0xffff")])?;
        self.put(&format!("{dir}/gids"), &[])?;
        (0..port.gids.len()).try_for_each(|index| self.write_gid(id, port, index))
    }

    /// Describes the links of a device's ports as they are now.
    pub(super) fn write_links(&self, nic: &Nic, device: usize) -> io::Result<()> {
        (1..=nic.config.ports).map(|number| PortId { device, number }).try_for_each(|id| {
            let states = match nic.port(id).up {
                true => [("state", "4: ACTIVE"), ("phys_state", "5: LinkUp")],
                false => [("state", "1: DOWN"), ("phys_state", "3: Disabled")],
            };
            self.put(&Self::port_dir(id), &states)
        })
    }

    /// Describes one index of a port's GID table as it is now.
    pub(super) fn write_gid(&self, id: PortId, port: &Port, index: usize) -> io::Result<()> {
        let (dir, gid, name) = (Self::port_dir(id), port.gids[index], &index.to_string());
        let kind = gid.map(|gid| match gid.kind {
            GidType::V1 => "IB/RoCE v1",
            GidType::RoceV2 => "RoCE v2",
        });
        let interface = gid.filter(|_| port.is_ethernet()).map(|_| self.interface.as_str());
        for (attribute, value) in [("types", kind), ("ndevs", interface)] {
            let dir = format!("{dir}/gid_attrs/{attribute}");
            self.put(&dir, value.map(|value| (name.as_str(), value)).as_slice())?;
            let path = self.root.join(dir).join(name);
            if value.is_none() && path.exists() {
                fs::remove_file(path)?;
            }
        }
        let address = gid.map_or([0; 16], |gid| gid.address.octets());
        self.put(&format!("{dir}/gids"), &[(name, &groups(&address))])
    }

    /// Takes a device out of every list.
    pub(super) fn remove(&self, device: usize) -> io::Result<()> {
        let places = Places::of(device);
        for (dir, target) in places.listings() {
            fs::remove_file(self.root.join(dir).join(last_name(target)))?;
        }
        fs::remove_file(self.root.join(&places.node))?;
        fs::remove_dir_all(self.root.join(&places.pci))
    }
}
