//! The part of `/sys` in which libibverbs finds its devices, built under `$SYSFS_PATH`.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use crate::config::Config;
use crate::kernel::identity::{FIRMWARE, PCI_DEVICE, PCI_VENDOR};
use crate::nic::fabric::port::{GidType, Port, PortId};

/// The device numbers of `/dev/infiniband/uverbs0`.
pub(super) const MAJOR: u32 = 231;
pub(super) const FIRST_MINOR: u32 = 192;

/// Groups of four hexadecimal digits.
fn groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

fn pci_path(device: usize) -> String {
    format!("devices/pci0000:00/0000:{:02x}:00.0", device + 1)
}

fn device_path(device: usize) -> String {
    format!("{}/infiniband/mlx5_{device}", pci_path(device))
}

fn verbs_path(device: usize) -> String {
    format!("class/infiniband_verbs/uverbs{device}")
}

/// Makes or replaces a file in one step, since a program may be reading it.
fn put(root: &Path, path: String, value: &str) -> io::Result<()> {
    let (path, draft) = (root.join(path), root.join("draft"));
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    fs::write(&draft, format!("{value}\n"))?;
    fs::rename(draft, path)
}

/// Describes one index of a port's GID table as it is now.
pub(super) fn write_gid(root: &Path, id: PortId, port: &Port, index: usize) -> io::Result<()> {
    let (dir, gid) = (format!("{}/ports/{}", device_path(id.device), id.number), port.gids[index]);
    let v2 = gid.is_some_and(|gid| gid.kind == GidType::RoceV2);
    put(root, format!("{dir}/gid_attrs/types/{index}"), if v2 { "RoCE v2" } else { "IB/RoCE v1" })?;
    let interface = format!("{dir}/gid_attrs/ndevs/{index}");
    if gid.is_some() && port.is_ethernet() {
        // The name must be that of an interface that exists.
        put(root, interface, "lo")?;
    } else if root.join(&interface).exists() {
        fs::remove_file(root.join(interface))?;
    }
    let address = gid.map_or([0; 16], |gid| gid.address.octets());
    put(root, format!("{dir}/gids/{index}"), &groups(&address))
}

/// Takes a device out of the list.
pub(super) fn remove(root: &Path, device: usize) -> io::Result<()> {
    fs::remove_dir_all(root.join(verbs_path(device)))?;
    fs::remove_file(root.join(format!("class/infiniband/mlx5_{device}")))?;
    fs::remove_dir_all(root.join(pci_path(device)))
}

pub(super) fn build(root: &Path, config: &Config) -> io::Result<()> {
    let put = |path: String, value: &str| put(root, path, value);
    put("class/infiniband_verbs/abi_version".into(), "6")?;
    fs::create_dir(root.join("class/infiniband"))?;
    for index in 0..config.devices {
        let (name, pci) = (format!("mlx5_{index}"), pci_path(index));
        let (device, verbs) = (device_path(index), verbs_path(index));
        let guid = PortId { device: index, number: 1 }.guid();
        let modalias = format!(
            "pci:v{PCI_VENDOR:08X}d{PCI_DEVICE:08X}sv{PCI_VENDOR:08X}sd00000007bc02sc07i00"
        );

        put(format!("{pci}/modalias"), &modalias)?;
        put(format!("{pci}/vendor"), &format!("{PCI_VENDOR:#x}"))?;
        put(format!("{pci}/device"), &format!("{PCI_DEVICE:#x}"))?;
        put(format!("{verbs}/abi_version"), "1")?;
        put(format!("{verbs}/ibdev"), &name)?;
        put(format!("{verbs}/dev"), &format!("{MAJOR}:{}", FIRST_MINOR + index as u32))?;
        put(format!("{device}/node_type"), "1: CA")?;
        put(format!("{device}/node_guid"), &groups(&guid.to_be_bytes()))?;
        put(format!("{device}/fw_ver"), &FIRMWARE.map(|part| part.to_string()).join("."))?;
        put(format!("{device}/board_id"), "mlx5-emulator")?;
        for number in 1..=config.ports {
            let id = PortId { device: index, number };
            let port = Port::new(config, id);
            put(format!("{device}/ports/{number}/pkeys/0"), "0xffff")?;
            (0..port.gids.len()).try_for_each(|slot| write_gid(root, id, &port, slot))?;
        }
        symlink(root.join(&device), root.join("class/infiniband").join(name))?;
        symlink(root.join(&pci), root.join(device).join("device"))?;
        symlink(root.join(&pci), root.join(verbs).join("device"))?;
    }
    Ok(())
}
