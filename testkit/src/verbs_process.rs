//! A child process on upstream libibverbs and libmlx5, driven one call at a time.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// `c/verbs_process.c`, whose commands and results are lists of numbers.
pub struct VerbsProcess(RefCell<(Child, BufReader<ChildStdout>)>);

impl VerbsProcess {
    pub fn spawn() -> Self {
        let mut child = Command::new(crate::c::verbs_process())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(RefCell::new((child, output)))
    }

    /// The results, or the errno.
    pub fn try_call(&self, command: &str, args: &[u64]) -> Result<Vec<u64>, i32> {
        let (child, output) = &mut *self.0.borrow_mut();
        let line = args.iter().fold(command.to_owned(), |line, arg| format!("{line} {arg}")) + "\n";
        child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
        // libmlx5 prints error CQEs to the same stream.
        let answer = output.lines().map(Result::unwrap).find(|line| line.starts_with('='));
        let answer = answer.unwrap_or_else(|| panic!("the verbs process died in `{command}`"));
        let mut words = answer.split(' ').skip(1);
        match words.next().unwrap().parse().unwrap() {
            0 => Ok(words.map(|word| word.parse().unwrap()).collect()),
            errno => Err(errno),
        }
    }

    /// The first results of a call that must succeed.
    #[track_caller]
    pub fn call<const N: usize>(&self, command: &str, args: &[u64]) -> [u64; N] {
        match self.try_call(command, args) {
            Ok(results) => *results.first_chunk().unwrap(),
            Err(errno) => {
                panic!("{command} {args:x?}: {}", std::io::Error::from_raw_os_error(errno))
            }
        }
    }

    /// Returns the one result of a call, which is usually a new object.
    #[track_caller]
    pub fn create(&self, command: &str, args: &[u64]) -> u64 {
        self.call::<1>(command, args)[0]
    }

    /// Makes a call that has no result.
    #[track_caller]
    pub fn run(&self, command: &str, args: &[u64]) {
        self.call::<0>(command, args);
    }

    /// The results of a call until it would block.
    pub fn drain(&self, command: &str, object: u64) -> Vec<Vec<u64>> {
        let next = || match self.try_call(command, &[object]) {
            Err(libc::EAGAIN) => None,
            result => Some(result.unwrap()),
        };
        std::iter::from_fn(next).collect()
    }

    pub fn poke(&self, addr: u64, bytes: &[u8]) {
        let args: Vec<u64> =
            [addr].into_iter().chain(bytes.iter().map(|byte| u64::from(*byte))).collect();
        self.run("poke", &args);
    }

    pub fn peek(&self, addr: u64, len: u64) -> Vec<u8> {
        self.try_call("peek", &[addr, len]).unwrap().into_iter().map(|byte| byte as u8).collect()
    }
}

impl Drop for VerbsProcess {
    fn drop(&mut self) {
        let (child, _) = self.0.get_mut();
        let _ = (child.kill(), child.wait());
    }
}
