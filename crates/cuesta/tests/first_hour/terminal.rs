//! The first run's questions and the log, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::{Child, Command};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use crate::checkpoint::Checkpoint;
use crate::common::{Scratch, wait};
use crate::mock_hub::MockHub;
use crate::{SMALL, cuesta, named, wait_for};

struct Terminal {
    child: Child,
    keys: File,
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    fn serve(mut command: Command) -> Terminal {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: the outputs are locals, the other arguments may be null, and nothing else owns the new descriptors.
        let (keys, terminal) = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        command.arg("serve").args(SMALL.split(' ')).env("NO_COLOR", "1");
        let child = command.stdin(terminal.try_clone().unwrap()).stderr(terminal).spawn().unwrap();
        let (screen, mut output, mut bytes) = (Arc::<Mutex<String>>::default(), keys.try_clone().unwrap(), [0; 4096]);
        let written = screen.clone();
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                *written.lock().unwrap() += &String::from_utf8_lossy(&bytes[..count]);
            }
        });
        Terminal { child, keys, screen }
    }

    #[track_caller]
    fn shows(&self, text: &str) -> String {
        wait_for(|| self.screen.lock().unwrap().clone(), text)
    }

    #[track_caller]
    fn answer(&mut self, question: &str, answer: &str) {
        self.shows(question);
        writeln!(self.keys, "{answer}").unwrap();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn no_is_an_answer_to_either_question() {
    let (scratch, hub) = (Scratch::new(), MockHub::start(Checkpoint::new().files()));
    for answers in [&["no"][..], &["", "N"]] {
        let mut terminal = Terminal::serve(scratch.online(&hub.address));
        ["Which one?", "Where to keep"]
            .iter()
            .zip(answers)
            .for_each(|(question, answer)| terminal.answer(question, answer));
        assert!(terminal.shows("Nothing was downloaded").contains("No published Qwen weights have been tried"));
        assert!(wait(&mut terminal.child).success() && hub.state().listings == 0);
    }
}

#[test]
fn the_first_run_keeps_the_chosen_model_in_the_chosen_folder_and_logs_in_local_time() {
    let (scratch, hub) = (Scratch::new(), MockHub::start(Checkpoint::new().files()));
    let mut command = scratch.online(&hub.address);
    command.env("TZ", "FAR-5:30").args(["--log-file", "log"]);
    let mut terminal = Terminal::serve(command);
    terminal.answer("Which one?", "0");
    terminal.answer("none of the 15 models", "starter");
    terminal.answer("Where to keep its 2.7 GB", "relative");
    terminal.answer("whole path", &format!("'{}'", scratch.path().join("big disk").display()));
    let screen = terminal.shows("opencode)");
    let path = named(&cuesta(&scratch, "list --json").json(), "starter")["path"].as_str().unwrap().to_owned();
    assert!(path.contains("big disk/cuesta/models") && !scratch.path().join("home/imports").exists(), "{path}");

    let (time, message) = screen.lines().last().unwrap().split_once(' ').unwrap();
    assert!(message.starts_with("chat at http://127.0.0.1:") && message.contains("cuesta connect"), "{screen}");
    let log = std::fs::read_to_string(scratch.path().join("log")).unwrap();
    let (date, rest) = log.lines().last().unwrap().split_once(' ').unwrap();
    assert_eq!(rest.trim(), format!("INFO {}", message.trim()));
    let utc = chrono::DateTime::parse_from_rfc3339(date).unwrap().time();
    let ahead = (chrono::NaiveTime::parse_from_str(time, "%H:%M:%S").unwrap() - utc).num_seconds().rem_euclid(86_400);
    assert!(ahead.abs_diff(19_800) < 60, "{time} {date}");
}
