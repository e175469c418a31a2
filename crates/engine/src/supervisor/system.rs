//! What supervision needs of the operating system.

use std::fs::File;
use std::io;
use std::process::{Command, ExitStatus};

use super::ladder::Cause;

#[cfg(unix)]
mod platform {
    use std::os::fd::AsFd;
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    pub fn prepare(_: &mut Command) {}

    pub fn cause_of(status: ExitStatus) -> Cause {
        match status.signal() {
            Some(libc::SIGKILL) => Cause::Killed,
            Some(libc::SIGILL) => Cause::IllegalInstruction,
            _ => Cause::Crashed(status.to_string()),
        }
    }

    pub fn become_child() -> io::Result<File> {
        let pipe = io::stdout().as_fd().try_clone_to_owned()?;
        // SAFETY: these calls take no pointers, and both descriptors are open.
        unsafe {
            // A terminal and a service manager signal every process, and the order of the stop is the server's.
            libc::signal(libc::SIGINT, libc::SIG_IGN);
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
            // This also ends a process that is suspended, and so cannot see its pipe close.
            #[cfg(target_os = "linux")]
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            // A long prompt then crosses in one write. A refusal only leaves it to take several.
            #[cfg(target_os = "linux")]
            libc::fcntl(libc::STDIN_FILENO, libc::F_SETPIPE_SZ, 1 << 20);
            libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
        }
        Ok(pipe.into())
    }

    pub fn disk_reads() -> u64 {
        // SAFETY: the structure holds only integers, and the pointer is to a local.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage.ru_inblock as u64 + usage.ru_majflt as u64
        }
    }

    pub fn exit(code: u8) -> ! {
        // SAFETY: takes no pointer.
        unsafe { libc::_exit(code.into()) }
    }
}

#[cfg(windows)]
mod platform {
    use std::os::windows::io::{AsHandle, AsRawHandle, RawHandle};
    use std::os::windows::process::CommandExt;

    use super::*;

    /// Keeps Ctrl-C from the process.
    const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
    const STD_OUTPUT_HANDLE: u32 = -11i32 as u32;
    const STATUS_ILLEGAL_INSTRUCTION: i32 = 0xC000_001D_u32 as i32;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GetCurrentProcess() -> RawHandle;
        fn SetStdHandle(which: u32, handle: RawHandle) -> i32;
        fn TerminateProcess(process: RawHandle, code: u32) -> i32;
    }

    pub fn prepare(command: &mut Command) {
        command.creation_flags(CREATE_NEW_PROCESS_GROUP);
    }

    pub fn cause_of(status: ExitStatus) -> Cause {
        match status.code() {
            Some(STATUS_ILLEGAL_INSTRUCTION) => Cause::IllegalInstruction,
            _ => Cause::Crashed(status.to_string()),
        }
    }

    pub fn become_child() -> io::Result<File> {
        let pipe = io::stdout().as_handle().try_clone_to_owned()?;
        // SAFETY: standard error stays open for the life of the process.
        unsafe { SetStdHandle(STD_OUTPUT_HANDLE, io::stderr().as_raw_handle()) };
        Ok(pipe.into())
    }

    /// Windows does not count the reads of a mapped file for a process, so only the load's own progress tells.
    pub fn disk_reads() -> u64 {
        0
    }

    pub fn exit(code: u8) -> ! {
        // SAFETY: the handle is this process's own.
        unsafe { TerminateProcess(GetCurrentProcess(), code.into()) };
        std::process::abort()
    }
}

/// Ties this process to its parent, and takes standard output as the pipe to it. What a driver prints there goes to
/// standard error instead.
pub(super) use platform::become_child;
/// A count that grows whenever this process reads from a disk.
pub(super) use platform::disk_reads;
/// Exits with no clean-up, in which a driver could hang.
pub(super) use platform::exit;
pub(super) use platform::{cause_of, prepare};
