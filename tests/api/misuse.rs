//! What safe code must not be able to say.
//!
//! Each test gives rustc a function with one misuse in it, and expects errors of one known code.
//! The same function with that part put right must compile, so the error has no other cause.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

const PRELUDE: &str = "
    use mlx5_direct::*;
    pub struct Given {
        pub rc: QueuePair<Rc>, pub uc: QueuePair<Uc>, pub ud: QueuePair<Ud>,
        pub first: QueuePair<Rc, SharedRegister>, pub second: QueuePair<Rc, SharedRegister>,
        pub register: BlueFlameRegister, pub other_register: BlueFlameRegister,
        pub buffer: Buffer, pub frozen: Region<Frozen>, pub shared: Region<Shared>,
        pub opaque: Region<Opaque>, pub remote: RemoteRegion, pub to: Destination,
        pub message: SendBuffer, pub device: Device,
    }
    pub fn misuse(Given {
        mut rc, mut uc, mut ud, mut first, mut second, mut register, mut other_register,
        mut buffer, mut frozen, mut shared, opaque, remote, to, mut message, device,
    }: Given)";

/// The driver as cargo last built it, which is beside this program.
static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = std::env::current_exe().unwrap();
    let files = program.parent().unwrap().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_driver = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libmlx5_direct-") && name.ends_with(".rlib")
    };
    files.filter(is_driver).max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap()
});

/// The errors that rustc finds in a function with this body.
fn errors(body: &str) -> Vec<String> {
    let output = format!("misuse-{}-{:?}.rmeta", std::process::id(), std::thread::current().id());
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(output);
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"))
        .args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata", "-Awarnings"])
        .args(["--error-format=short", "-o"])
        .arg(&output)
        .arg(format!("--extern=mlx5_direct={}", DRIVER.display()))
        .arg(format!("-Ldependency={}", DRIVER.parent().unwrap().display()))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("rustc is beside cargo");
    write!(rustc.stdin.take().unwrap(), "{PRELUDE} {{ {body}; }}").unwrap();
    let report = rustc.wait_with_output().unwrap();
    let _ = std::fs::remove_file(output);
    let text = String::from_utf8(report.stderr).unwrap();
    let errors: Vec<String> =
        text.lines().filter(|line| line.starts_with("<anon>")).map(str::to_owned).collect();
    assert_eq!(report.status.success(), errors.is_empty(), "{text}");
    errors
}

/// In `body`, `@` stands for the part that is either wrong or right.
#[track_caller]
fn assert_refused(code: &str, body: &str, wrong: &str, right: &str) {
    assert_eq!(errors(&body.replace('@', right)), [""; 0]);
    let errors = errors(&body.replace('@', wrong));
    let is_expected = |error: &String| error.contains(&format!("error[{code}]"));
    assert!(!errors.is_empty() && errors.iter().all(is_expected), "{errors:#?}");
}

#[test]
fn a_buffer_in_flight_cannot_be_touched() {
    for post in [
        "rc.send().buffer(buffer)",
        "rc.read(remote).into_buffer(buffer, 8)",
        "rc.fetch_add(remote, 1).into_buffer(buffer)",
        "rc.receive(0, buffer)",
    ] {
        assert_refused("E0382", &format!("buffer[0] = 1; {post}; @"), "buffer[0] = 2", "");
    }
}

#[test]
fn a_view_of_a_buffer_cannot_outlive_the_post() {
    let body = "let view = @; rc.receive(0, buffer); view[0]";
    assert_refused("E0505", body, "&buffer[..]", "buffer.to_vec()");
}

#[test]
fn a_send_buffer_cannot_be_written_through_a_view_from_before_its_post() {
    let body = "let view = @; rc.send().range(&mut message, ..); view[0] = 1";
    assert_refused("E0499", body, "message.get_mut().unwrap()", "&mut buffer");
}

#[test]
fn a_view_of_the_ring_cannot_outlive_the_post() {
    let body = "let mut kept = None; rc.send().inline_with(8, |room| { kept = Some(@); 8 })";
    assert_refused("E0521", body, "room", "room.len()");
}

#[test]
fn one_blueflame_register_cannot_be_rung_from_two_threads() {
    let body = "std::thread::scope(|scope| {
        scope.spawn(|| first.ring_on(&mut register));
        scope.spawn(|| second.ring_on(&mut @));
    })";
    assert_refused("E0499", body, "register", "other_register");
    assert_refused("E0599", "let copy = register@", ".clone()", "");
    assert_refused("E0599", "@.ring()", "first", "rc");
}

#[test]
fn one_qp_cannot_be_rung_from_two_threads() {
    let body =
        "std::thread::scope(|scope| { scope.spawn(|| rc.ring()); scope.spawn(|| @.ring()); })";
    assert_refused("E0499", body, "rc", "uc");
}

#[test]
fn a_pinned_qp_cannot_leave_its_thread() {
    let body = "let mut qp = rc@; std::thread::spawn(move || qp.ring())";
    assert_refused("E0277", body, ".pin_to_thread()", "");
}

#[test]
fn an_operation_that_the_transport_lacks_does_not_exist() {
    for (operation, lacking, having) in [
        ("read(remote)", "uc", "rc"),
        ("fetch_add(remote, 1)", "uc", "rc"),
        ("compare_swap(remote, 1, 2)", "ud", "rc"),
        ("write(remote)", "ud", "uc"),
        ("send()", "ud", "uc"),
        ("send_to(&to)", "rc", "ud"),
    ] {
        // `PostSend` is in scope, so the method is found, and its bound refuses the transport.
        assert_refused("E0277", &format!("@.{operation}"), lacking, having);
    }
    assert_refused("E0599", "@.connect(&to.address())", "ud", "uc");
    assert_refused(
        "E0277",
        "@.chain(|chain| chain.read(remote).into_buffer(buffer, 8))",
        "uc",
        "rc",
    );
    assert_refused("E0599", "rc.@(remote).inline(&[])", "read", "write");
}

#[test]
fn memory_that_a_peer_may_write_is_never_a_slice() {
    assert_refused("E0308", "let bytes: &[u8] = &@", "shared", "frozen");
    assert_refused("E0308", "let bytes: &[u8] = &@", "opaque", "frozen");
}

#[test]
fn memory_that_is_lent_as_a_slice_is_never_written() {
    assert_refused("E0594", "@[0] = 1", "frozen", "buffer");
    assert_refused("E0599", "@.sink(..)", "frozen", "shared");
    assert_refused("E0308", "rc.read(remote).scatter(&[shared.@(..).unwrap()])", "slice", "sink");
}

#[test]
fn raw_addresses_and_unchecked_cqs_need_unsafe() {
    assert_refused("E0133", "@ { device.cq_builder().unchecked() }", "", "unsafe");
    assert_refused("E0133", "@ { rc.send().gather_raw(&[]) }", "", "unsafe");
    assert_refused("E0133", "@ { rc.receive_raw(0, &[]) }", "", "unsafe");
}

#[test]
fn a_chain_cannot_be_rung_or_swapped_while_it_is_built() {
    assert_refused("E0499", "rc.chain(|_| Ok(@.ring()))", "rc", "uc");
    let body = "rc.chain(|a| first.chain(|b| Ok(@)))";
    assert_refused("E0521", body, "std::mem::swap(a, b)", "drop((a, b))");
}
