//! Running a stock server and its client. The benchmark uses this too.

use std::net::TcpListener;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

fn is_listening(port: u16) -> bool {
    let listener = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
    tables.iter().flatten().any(|table| table.lines().any(listener))
}

pub(crate) fn text(output: &Output) -> String {
    (String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr)).into()
}

/// Runs a server and a client, each a line of words, on a free port. Returns what they printed.
pub(crate) fn run_pair(server: &str, client: &str) -> String {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap_or_else(|error| panic!("{line}: {error}; is it installed?"))
    };
    let mut listener = start(&format!("{server} -p {port}"));
    while !is_listening(port) && listener.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    let client_output = start(&format!("{client} -p {port} 127.0.0.1")).wait_with_output().unwrap();
    if !client_output.status.success() {
        listener.kill().unwrap();
    }
    let server_output = listener.wait_with_output().unwrap();
    let (client_text, server_text) = (text(&client_output), text(&server_output));
    assert!(
        client_output.status.success() && server_output.status.success(),
        "{client}: {}\n{client_text}\n{server}: {}\n{server_text}",
        client_output.status,
        server_output.status,
    );
    client_text + &server_text
}
