//! Running other programs, with a deadline.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Compiled, Result, Unit, write_file};

const COMPILE_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// Runs a program and gives all that it printed, as the error if it failed.
pub fn run(mut command: Command, deadline: Duration) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let failed = |error| format!("cannot run {program}: {error}");
    let (mut reader, writer) = std::io::pipe().map_err(failed)?;
    command.stdin(Stdio::null()).stdout(writer.try_clone().map_err(failed)?).stderr(writer);
    let mut child = command.spawn().map_err(failed)?;
    // The command holds the pipe open.
    drop(command);
    let printed = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = reader.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    });
    let start = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait().map_err(failed)? {
            break status;
        }
        if start.elapsed() > deadline {
            let _ = child.kill();
            return Err(format!("{program} did not finish within {deadline:?}"));
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    let printed = printed.join().unwrap_or_default();
    if status.success() { Ok(printed) } else { Err(format!("{printed}{program} ended with {status}")) }
}

/// Lays a unit out in `scratch` and runs there a command that already names its input. Adds the `-o`.
pub fn compile_with(mut command: Command, unit: &Unit, scratch: &Path) -> Result<Compiled> {
    for (name, text) in unit.headers.iter().chain([(&unit.name, &unit.text)]) {
        write_file(&scratch.join(name), text)?;
    }
    command.current_dir(scratch).args(["-o", "output"]);
    let log = run(command, COMPILE_DEADLINE)?;
    let code = std::fs::read(scratch.join("output")).map_err(|error| format!("{log}it left no output: {error}"))?;
    Ok(Compiled { code, log, by_product: None })
}
