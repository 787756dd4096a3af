//! Running child processes, with every wait bounded.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::net::{free_port, is_listening};

/// The longest wait for a process, which is enough for the long forms.
pub const LIMIT: Duration = Duration::from_secs(1800);

/// libfabric's ping-pong on verbs. Its RxM provider drops the CQEs that it has not polled when it
/// sees the peer disconnect, and then waits for them. The setting has it look for that seldom.
pub const FI_PINGPONG: &str = "FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000 fi_pingpong -p verbs";

/// Returns the standard output of a command, which must be installed and must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}; is it installed?"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Splits `line` into words. It may start with `NAME=value` settings, and `mlx5-direct` stands for
/// the command that cargo has built.
pub fn command(line: &str) -> Command {
    let (words, ours) = (line.split_whitespace(), crate::profile_dir().join("mlx5-direct"));
    let mut command = Command::new("env");
    command
        .args(words.map(|word| if word == "mlx5-direct" { ours.as_path() } else { word.as_ref() }));
    command
}

pub fn run(line: &str) -> Outcome {
    Process::start(line).finish()
}

/// Runs a server and its client on a free port, and returns their outcomes in that order.
/// The client must succeed.
#[track_caller]
pub fn pair(server: &str, client: &str) -> [Outcome; 2] {
    let (server, port) = Process::serve(server);
    let client = run(&format!("{client} -p {port} 127.0.0.1")).says(&[]);
    [server.finish(), client]
}

/// As [`pair`], for whole command lines. The client starts once the server `is_ready`.
#[track_caller]
pub fn pair_when(is_ready: impl Fn() -> bool, [server, client]: [&str; 2]) -> [Outcome; 2] {
    let mut server = Process::start(server);
    wait_for("the server to listen", || {
        server.assert_running();
        is_ready().then_some(())
    });
    let client = run(client).says(&[]);
    [server.finish(), client]
}

/// A copy of rdma-core's own test suite, which Debian ships with pyverbs. It lies in `tests`.
pub fn unpack_rdma_core_suite() -> tempfile::TempDir {
    const UNPACK: &str =
        "cp -rL /usr/share/doc/rdma-core/tests . && find tests -name '*.gz' -exec gunzip {} +";
    let dir = tempfile::tempdir().unwrap();
    output(Command::new("sh").args(["-c", UNPACK]).current_dir(&dir));
    dir
}

/// Whether anything listens on the RDMA CM of the emulator that this process runs under.
pub fn cm_listens() -> bool {
    let files = std::fs::read_dir(std::env::var_os("MLX5_EMULATOR").unwrap()).unwrap();
    files.flatten().any(|file| file.file_name().as_encoded_bytes().starts_with(b"service-"))
}

/// Calls `found` until it returns a value, at growing intervals.
pub fn wait_for<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(start.elapsed() < LIMIT, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(2) + start.elapsed() / 20);
    }
}

/// A child that is killed if the test ends first.
pub struct Process {
    line: String,
    child: Child,
    outputs: [File; 2],
}

impl Process {
    pub fn start(line: &str) -> Self {
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [stdout, stderr] = outputs.each_ref().map(|file| file.try_clone().unwrap());
        let child = command(line).stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn();
        Self { line: line.to_owned(), child: child.unwrap(), outputs }
    }

    /// Starts a server, ours or upstream, and returns its port once it listens.
    pub fn serve(line: &str) -> (Self, u16) {
        if line.contains("mlx5-direct") {
            let mut server = Self::start(&format!("{line} --bind 127.0.0.1 -p 0"));
            let port = wait_for("the server's port", || {
                server.assert_running();
                let text = server.stdout() + &read(&server.outputs[1]);
                text.split_once("127.0.0.1:")?.1.split_once('\n')?.0.parse().ok()
            });
            return (server, port);
        }
        loop {
            let port = free_port();
            let mut server = Self::start(&format!("{line} -p {port}"));
            let listens = wait_for("the server to listen", || match server.has_ended() {
                true => Some(false),
                false => is_listening(port).then_some(true),
            });
            // Another test may have taken the port in between.
            if listens || !read(&server.outputs[1]).contains("Couldn't listen") {
                server.assert_running();
                return (server, port);
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        read(&self.outputs[0])
    }

    pub fn finish(mut self) -> Outcome {
        let status = wait_for(&self.line, || self.child.try_wait().unwrap());
        let [stdout, stderr] = self.outputs.each_ref().map(read);
        Outcome { line: self.line.clone(), code: status.code(), stdout, stderr }
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn assert_running(&mut self) {
        assert!(!self.has_ended(), "`{}` ended early: {}", self.line, read(&self.outputs[1]));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Outcome {
    line: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts that the process succeeded, and printed each of `phrases`.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        let Self { line, code, stdout, stderr } = &self;
        let missing = phrases.iter().find(|phrase| !stdout.contains(**phrase));
        assert!(
            *code == Some(0) && missing.is_none(),
            "`{line}` returned {code:?} and lacks {missing:?}:\n{stdout}{stderr}"
        );
        self
    }

    /// Asserts that `mlx5-direct` failed with `code`, and with one line that contains `phrase`.
    #[track_caller]
    pub fn refuses(self, code: i32, phrase: &str) -> Self {
        let one_line = self.stderr.lines().count() == 1 && self.stderr.starts_with("mlx5-direct: ");
        assert!(self.code == Some(code) && one_line && self.stderr.contains(phrase), "{self:#?}");
        self
    }
}

/// Reads without moving the offset, which the child shares.
fn read(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
