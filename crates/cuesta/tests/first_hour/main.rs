//! What a new user meets: advice, the first download, the models already on the disk, and housekeeping. The hub is a
//! mock on loopback, and the weights are random.

mod advice;
#[path = "../../../hub/tests/common/checkpoint.rs"]
#[allow(dead_code, reason = "it is served here, not written")]
mod checkpoint;
#[path = "../common/mod.rs"]
mod common;
mod downloads;
mod elsewhere;
#[allow(dead_code, reason = "the hub's own tests use the faults")]
#[path = "../../../hub/tests/common/mock_hub.rs"]
mod mock_hub;
mod running;
#[cfg(target_os = "linux")]
mod terminal;

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use common::{DEADLINE, Outcome, Scratch, fixture};
use serde_json::Value;

/// A server that is quick to start.
const SMALL: &str = "--port 0 --device cpu --pool-workers 1 --max-context 256";

fn bytes_of(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

/// A sound GGUF of an architecture that does not load.
fn unsupported() -> Vec<u8> {
    let mut bytes = bytes_of("granite.gguf");
    let at = bytes.windows(10).position(|window| window == b"granitemoe").unwrap();
    bytes[at..at + 10].copy_from_slice(b"dense-toy1");
    bytes
}

fn cuesta(scratch: &Scratch, words: &str) -> Outcome {
    scratch.run(words.split_whitespace())
}

fn named<'a>(report: &'a Value, name: &str) -> &'a Value {
    let found = report["models"].as_array().unwrap().iter().find(|model| model["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {report:#}"))
}

#[track_caller]
fn wait_for(read: impl Fn() -> String, text: &str) -> String {
    let start = Instant::now();
    while !read().contains(text) {
        assert!(start.elapsed() < DEADLINE && !read().contains("\nerror: "), "no {text:?} in:\n{}", read());
        std::thread::sleep(Duration::from_millis(10));
    }
    read()
}

/// Killed when dropped.
struct Served {
    child: Child,
    log: String,
    url: String,
}

impl Served {
    fn start(mut command: Command, words: &str) -> Served {
        let file = tempfile::NamedTempFile::new().unwrap();
        command.arg("serve").args(words.split_whitespace()).args(SMALL.split(' '));
        let child = command.stdin(Stdio::null()).stderr(file.reopen().unwrap()).spawn().unwrap();
        let mut served = Served { child, log: String::new(), url: String::new() };
        served.log = wait_for(|| std::fs::read_to_string(file.path()).unwrap(), "cuesta connect claude");
        served.url = served.log.split("chat at ").nth(1).unwrap().split("/,").next().unwrap().into();
        served
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
