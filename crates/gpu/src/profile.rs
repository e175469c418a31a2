//! Where a step's time goes on the card, from a reading of its clock between all launches.

use cuesta_driver::Device;
use cuesta_kernels::abi;
use cuesta_model::ProfileEntry;

use crate::command::{Command, Launch};
use crate::error::Result;
use crate::pinned::Pinned;

const MOST_STAMPS: usize = 1 << 16;
const STAMP: &str = "stamp_time";

/// A product's label: what its first matrix is for.
pub fn role(tensor: &str) -> &'static str {
    const ROLES: [(&str, &str); 7] = [
        ("attn_qkv", "delta net input"),
        ("ssm_out", "delta net output"),
        ("attn_q", "attention input"),
        ("attn_output", "attention output"),
        ("ffn_gate_inp", "router"),
        ("ple_", "n-gram input"),
        ("blk.", "other products"),
    ];
    ROLES.iter().find(|(part, _)| tensor.contains(part)).map_or("head", |(_, role)| role)
}

pub struct Profile {
    times: Pinned<u64>,
    /// Kernels write the times here, since a write to the host would slow them.
    on_card: cuesta_driver::DeviceMemory,
    pub entries: Vec<ProfileEntry>,
}

impl Profile {
    pub fn new(device: &Device) -> Result<Profile> {
        let on_card = device.allocate((MOST_STAMPS + 2) * size_of::<u64>())?;
        Ok(Profile { times: Pinned::new(device, MOST_STAMPS)?, on_card, entries: Vec::new() })
    }

    /// Puts a stamp after each command, and three first, which measure what a stamp itself takes.
    pub fn with_stamps(&self, commands: Vec<Command>) -> Vec<Command> {
        let mut count = 0;
        let mut stamp = || {
            let time_ns = self.on_card.address() + 8 * count.min(MOST_STAMPS as u64 - 1);
            count += 1;
            Command::Launch(Launch::new(abi::STAMP_TIME, [1, 1, 1], abi::StampArgs { time_ns }))
        };
        let mut stamped = vec![stamp(), stamp(), stamp()];
        for command in commands {
            let timed = !matches!(command, Command::AwaitHost);
            stamped.push(command);
            stamped.extend(timed.then(&mut stamp));
        }
        let copy = (self.on_card.address(), self.times.address(0), 8 * MOST_STAMPS.min(count as usize));
        stamped.extend(Launch::copies(&[copy]).into_iter().map(Command::Launch));
        stamped
    }

    /// Adds the times of stamped commands that have just run.
    pub fn collect(&mut self, commands: &[Command]) {
        let times = self.times.items();
        let stamp_ns = times[2].saturating_sub(times[1]);
        let (mut stamps, mut timed) = (0, None);
        for command in commands {
            match command {
                Command::Launch(launch) if launch.label == STAMP => {
                    if let (Some((name, bytes)), Some(end)) = (timed.take(), times.get(stamps)) {
                        let at = self.entries.iter().position(|entry| entry.name == name).unwrap_or_else(|| {
                            self.entries.push(ProfileEntry { name, ..Default::default() });
                            self.entries.len() - 1
                        });
                        self.entries[at].calls += 1;
                        self.entries[at].weight_bytes += bytes;
                        self.entries[at].nanoseconds += end.saturating_sub(times[stamps - 1] + stamp_ns);
                    }
                    stamps += 1;
                }
                Command::Launch(launch) => timed = Some((launch.label, launch.weight_bytes)),
                Command::PromptExperts { .. } => timed = Some(("experts, with waits for uploads", 0)),
                Command::AwaitHost => {}
            }
        }
    }
}
