//! Runs the real binary in a scratch `CUESTA_HOME`.

#![allow(dead_code, reason = "each test file uses its own part")]

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// Far above any test's need: it only turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(240);

/// A file or folder under the repository's `tests/fixtures`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// A temporary folder that is the binary's home and working directory.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    /// The binary, cut off from the user's models and from the hub.
    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cuesta"));
        command.current_dir(self.path());
        command.env("CUESTA_HOME", self.path().join("home")).env("HF_HOME", self.path().join("hub"));
        command.env("HF_HUB_OFFLINE", "1").env("OLLAMA_MODELS", self.path().join("ollama"));
        for name in ["HOME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"] {
            command.env(name, self.path().join("user"));
        }
        for name in ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "LLAMA_CACHE"] {
            command.env_remove(name);
        }
        for name in ["CUESTA_LOG", "HF_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
            command.env_remove(name);
        }
        for name in ["CUESTA_API_KEY", "STRATA_API_KEY", "LLAMA_API_KEY"] {
            command.env_remove(name);
        }
        command
    }

    /// The same, with a hub on loopback.
    pub fn online(&self, endpoint: &str) -> Command {
        let mut command = self.command();
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint);
        for name in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command
    }

    pub fn run(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome {
        finish(self.command().args(args), "")
    }
}

/// Runs a command to its end, with `input` on its standard input.
pub fn finish(command: &mut Command, input: &str) -> Outcome {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stdin, stdout, stderr) = (child.stdin.take().unwrap(), child.stdout.take(), child.stderr.take());
    thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        let stdout = scope.spawn(|| read_all(stdout.unwrap()));
        let stderr = scope.spawn(|| read_all(stderr.unwrap()));
        let status = wait(&mut child);
        Outcome { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    })
}

pub fn wait(child: &mut Child) -> ExitStatus {
    let start = Instant::now();
    while start.elapsed() < DEADLINE {
        if let Some(status) = child.try_wait().unwrap() {
            return status;
        }
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    panic!("the command was still running after {DEADLINE:?}");
}

fn read_all(mut pipe: impl Read) -> String {
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts success and returns standard output.
    #[track_caller]
    pub fn success(&self) -> &str {
        assert!(self.status.success(), "{self:#?}");
        &self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(self.success()).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Asserts an orderly failure whose message holds every one of `words`.
    #[track_caller]
    pub fn fails_with(&self, words: &[&str]) {
        assert!(matches!(self.status.code(), Some(1 | 2)) && !self.stderr.contains("panicked"), "{self:#?}");
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in {self:#?}");
        }
    }
}
