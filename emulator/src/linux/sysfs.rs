//! The part of `/sys` in which libibverbs finds its devices, built under `$SYSFS_PATH`.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use crate::config::Config;
use crate::kernel::identity::{FIRMWARE, PCI_DEVICE, PCI_VENDOR};
use crate::kernel::limits::GID_TABLE;
use crate::nic::fabric::port::{GidType, Port};

/// The device numbers of `/dev/infiniband/uverbs0`.
pub(super) const MAJOR: u32 = 231;
pub(super) const FIRST_MINOR: u32 = 192;

/// Groups of four hexadecimal digits.
fn groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

pub(super) fn build(root: &Path, config: &Config) -> io::Result<()> {
    let put = |path: String, value: &str| {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        fs::write(path, format!("{value}\n"))
    };
    put("class/infiniband_verbs/abi_version".into(), "6")?;
    fs::create_dir(root.join("class/infiniband"))?;
    for index in 0..config.devices {
        let (name, port) = (format!("mlx5_{index}"), Port::new(config, index));
        let pci = format!("devices/pci0000:00/0000:{:02x}:00.0", index + 1);
        let (device, verbs) =
            (format!("{pci}/infiniband/{name}"), format!("class/infiniband_verbs/uverbs{index}"));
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
        put(format!("{device}/node_guid"), &groups(&port.guid.to_be_bytes()))?;
        put(format!("{device}/fw_ver"), &FIRMWARE.map(|part| part.to_string()).join("."))?;
        put(format!("{device}/board_id"), "mlx5-emulator")?;
        put(format!("{device}/ports/1/pkeys/0"), "0xffff")?;
        for slot in 0..GID_TABLE as usize {
            let gid = port.gids.get(slot);
            let address = gid.map_or([0; 16], |gid| gid.address.octets());
            let v2 = gid.is_some_and(|gid| gid.kind == GidType::RoceV2);
            let kind = if v2 { "RoCE v2" } else { "IB/RoCE v1" };
            put(format!("{device}/ports/1/gids/{slot}"), &groups(&address))?;
            put(format!("{device}/ports/1/gid_attrs/types/{slot}"), kind)?;
            if gid.is_some() && config.is_roce() {
                // The name must be that of an interface that exists.
                put(format!("{device}/ports/1/gid_attrs/ndevs/{slot}"), "lo")?;
            }
        }
        symlink(root.join(&device), root.join("class/infiniband").join(name))?;
        symlink(root.join(&pci), root.join(device).join("device"))?;
        symlink(root.join(&pci), root.join(verbs).join("device"))?;
    }
    Ok(())
}
