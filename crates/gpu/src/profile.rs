//! Where a step's time goes on the card, from each kernel's reading of the clock once the last has ended.

use cuesta_kernels::abi::{self, Stamps};
use cuesta_model::ProfileEntry;

use crate::card::Card;
use crate::command::{Command, Launch};
use crate::error::Result;
use crate::pinned::Pinned;

const MOST_STAMPS: usize = 1 << 15;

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
    stamps: Pinned<Stamps>,
    /// Kernels write the times here, since a write to the host would slow them.
    on_card: cuesta_driver::DeviceMemory,
    pub entries: Vec<ProfileEntry>,
}

fn launches(commands: &[Command]) -> impl Iterator<Item = &Launch> {
    commands.iter().filter_map(|command| if let Command::Launch(launch) = command { Some(launch) } else { None })
}

impl Profile {
    pub fn new(card: &Card) -> Result<Profile> {
        let on_card = card.device.allocate((MOST_STAMPS + 1) * size_of::<Stamps>())?;
        card.write(on_card.address(), &vec![0; on_card.len()])?;
        Ok(Profile { stamps: Pinned::new(&card.device, MOST_STAMPS)?, on_card, entries: Vec::new() })
    }

    /// Has each launch stamp the time. Work that the host launches by itself, and the end, get an empty launch.
    pub fn with_stamps(&self, commands: Vec<Command>) -> Vec<Command> {
        let mark =
            |label| Command::Launch(Launch::new(abi::STAMP_TIME, [1, 1, 1], Default::default()).labelled(label, 0));
        let mut stamped = Vec::new();
        for command in commands {
            if matches!(command, Command::PromptExperts(_)) {
                stamped.push(mark("experts, with waits for uploads"));
            }
            stamped.push(command);
        }
        stamped.push(mark("end"));
        let mut bytes = 0;
        for command in stamped.iter_mut().take(MOST_STAMPS) {
            if let Command::Launch(launch) = command {
                launch.link.stamps = self.on_card.address() + bytes as u64;
                bytes += size_of::<Stamps>();
            }
        }
        let copy = (self.on_card.address(), self.stamps.address(0), bytes);
        stamped.extend(Launch::copies(&[copy]).into_iter().map(Command::Launch));
        stamped
    }

    /// Adds the times of stamped commands that have just run.
    pub fn collect(&mut self, commands: &[Command]) {
        let count = launches(commands).filter(|launch| launch.link.stamps != 0).count();
        for (launch, pair) in launches(commands).zip(self.stamps.items()[..count].windows(2)) {
            let (own, mut nanoseconds) = (pair[0], pair[1].ready.saturating_sub(pair[0].ready));
            let mut add = |name, nanoseconds, weight_bytes| {
                let at = self.entries.iter().position(|entry| entry.name == name).unwrap_or_else(|| {
                    self.entries.push(ProfileEntry { name, ..Default::default() });
                    self.entries.len() - 1
                });
                self.entries[at].calls += 1;
                self.entries[at].weight_bytes += weight_bytes;
                self.entries[at].nanoseconds += nanoseconds;
            };
            // An earlier wait is left over from another step.
            if own.wait_end > own.ready {
                let waited = own.wait_end.saturating_sub(own.wait_start.max(own.ready)).min(nanoseconds);
                let for_cpu = launch.kernel == abi::COMBINE_EXPERTS.index;
                add(if for_cpu { "waiting for the CPU" } else { "waiting for PCIe" }, waited, 0);
                nanoseconds -= waited;
            }
            add(launch.label, nanoseconds, launch.weight_bytes);
        }
    }
}
