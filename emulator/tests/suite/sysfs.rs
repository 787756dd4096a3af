//! The devices where programs look for them: in `/sys` and `/dev/infiniband`.

use std::fs::{self, File};
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::process::Command;

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::{output, run};

const CLASS: &str = "/sys/class/infiniband";

fn list(dir: &str) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

fn read(file: &str) -> String {
    fs::read_to_string(format!("{CLASS}/{file}")).unwrap()
}

#[test]
fn the_files_follow_the_devices_and_their_links() {
    Emulator::new().devices(2).ports(2).down_port(2).test(|nic| {
        assert_eq!(list(CLASS), ["mlx5_0", "mlx5_1"]);
        assert_eq!(read("mlx5_1/ports/2/lid"), "0x42\n");
        let states = || [1, 2].map(|port| read(&format!("mlx5_1/ports/{port}/state")));
        assert_eq!(states(), ["4: ACTIVE\n", "1: DOWN\n"]);
        nic.link_down(1);
        nic.set_port(1, 2, true);
        assert_eq!(states(), ["1: DOWN\n", "4: ACTIVE\n"]);
        nic.kill_device(1);
        assert_eq!(states(), ["1: DOWN\n"; 2]);

        nic.unplug(0);
        assert_eq!(list(CLASS), ["mlx5_1"]);
        assert_eq!(list("/sys/class/infiniband_verbs"), ["abi_version", "uverbs1"]);
        assert_eq!(File::open("/dev/infiniband/uverbs0").unwrap_err().kind(), NotFound);
        assert!(list("/dev/infiniband").contains(&"uverbs1".into()));
    });
}

#[test]
fn links_lead_to_a_pci_function_and_its_driver() {
    Emulator::new().test(|_| {
        let function = fs::canonicalize(format!("{CLASS}/mlx5_0/device")).unwrap();
        assert!(function.starts_with("/sys/devices"), "{function:?}");
        assert_eq!(fs::canonicalize(format!("{CLASS}/mlx5_0/../..")).unwrap(), function);
        assert_eq!(fs::read_to_string(function.join("vendor")).unwrap(), "0x15b3\n");
        let driver = fs::canonicalize(function.join("driver")).unwrap();
        assert_eq!(driver.to_str(), Some("/sys/bus/pci/drivers/mlx5_core"));
        assert!(fs::symlink_metadata(format!("{CLASS}/mlx5_0")).unwrap().is_symlink());

        let node = "/dev/infiniband/uverbs0";
        for node in [fs::metadata(node).unwrap(), File::open(node).unwrap().metadata().unwrap()] {
            assert!(node.file_type().is_char_device() && node.rdev() == libc::makedev(231, 192));
        }
    });
}

#[test]
fn the_tree_is_read_only_and_hides_nothing_else() {
    let host = [list("/sys/class"), list("/sys/devices")];
    Emulator::new().test(|_| {
        assert_eq!([list("/sys/class"), list("/sys/devices")], host);
        assert!(list("/sys/class/net").contains(&"lo".into()));
        let written = File::options().write(true).open(format!("{CLASS}/mlx5_0/node_desc"));
        assert_eq!(written.unwrap_err().kind(), PermissionDenied);
        for missing in ["mlx5_1", "../../../../control"] {
            assert_eq!(fs::metadata(format!("{CLASS}/{missing}")).unwrap_err().kind(), NotFound);
        }
    });
}

#[test]
fn renames_elsewhere_on_the_host_hide_no_file() {
    Emulator::new().test(|_| {
        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let names = [file.to_path_buf(), file.with_extension("moved")];
        std::thread::scope(|scope| {
            let reader =
                scope.spawn(|| (0..500).all(|_| read("mlx5_0/device/vendor") == "0x15b3\n"));
            while !reader.is_finished() {
                fs::rename(&names[0], &names[1]).and(fs::rename(&names[1], &names[0])).unwrap();
            }
            assert!(reader.join().unwrap());
        });
    });
}

#[test]
fn a_shell_with_no_environment_walks_the_tree() {
    Emulator::new().test(|_| {
        let script = format!(
            "ls -lR {CLASS}/mlx5_0/ 2>&1 >/dev/null; cd /sys/class; echo infiniband/*; \
             cd {CLASS}/mlx5_0/ports && echo * && read rate < 1/rate && echo $rate"
        );
        let output = output(Command::new("/bin/bash").env_clear().args(["-c", &script]));
        assert_eq!(output, "infiniband/mlx5_0\n1\n100 Gb/sec (4X EDR)\n");
    });
}

#[test]
#[ignore = "outside: ibverbs-utils, infiniband-diags"]
fn stock_tools_list_the_devices_under_a_cleared_environment() {
    for (link_layer, name) in [(LinkLayer::InfiniBand, "InfiniBand"), (LinkLayer::Roce, "Ethernet")]
    {
        Emulator::new().link_layer(link_layer).devices(2).test(|_| {
            run("-i ibv_devices").says(&["mlx5_0", "0002c9fffe000002"]);
            run("-i /usr/sbin/ibstat").says(&["CA 'mlx5_1'", "State: Active", "Rate: 100", name]);
            run("-i /usr/sbin/ibstatus").says(&["'mlx5_1' port 1", "4: ACTIVE", name]);
        });
    }
}
