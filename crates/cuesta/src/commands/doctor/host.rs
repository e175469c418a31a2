//! The build, the system, the CPU and its memory.

use cuesta_simd::{InstructionSet, Pool};
use cuesta_system::{Size, memory};
use sysinfo::{CpuRefreshKind, System};

use super::Finding;

/// These bear on a start, and hold no secret.
const SHOWN_VARIABLES: [&str; 7] = [
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "CUESTA_CPU",
    "CUESTA_LOG",
    cuesta_driver::LIBRARY_VARIABLE,
];
const MIN_FREE_RAM: u64 = 4 << 30;

pub fn check(vram_bytes: u64) -> Vec<Finding> {
    let mut system = System::new();
    system.refresh_memory();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let build = format!("cuesta {}, GPU targets: {}", env!("CARGO_PKG_VERSION"), crate::devices::gpus::targets());
    let [name, kernel] = [System::long_os_version(), System::kernel_version()].map(Option::unwrap_or_default);
    let (threads, instructions) = (Pool::default_threads(), InstructionSet::chosen());
    let brand = system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim());
    let cpu = format!("{brand}, up to {threads} computing threads, {} kernels", instructions.name());
    let free = cuesta_load::available_ram().unwrap_or(0);
    let total = cuesta_system::memory::total_bytes().unwrap_or(system.total_memory());
    // The library is only said to be set, as its path is the user's own.
    let shown = SHOWN_VARIABLES.iter().filter_map(|&name| {
        let value = std::env::var(name).ok()?;
        Some(if name == cuesta_driver::LIBRARY_VARIABLE { name.into() } else { format!("{name}={value:?}") })
    });
    let shown: Vec<_> = shown.collect();
    vec![
        Finding::ok("build", build)
            .warn_if(cfg!(debug_assertions), "This is a debug build, which is slow; build with --release"),
        Finding::ok("system", format!("{name}, kernel {kernel}, {}", std::env::consts::ARCH)),
        Finding::ok("variables", if shown.is_empty() { "none".into() } else { shown.join(", ") }),
        Finding::ok("processor", cpu)
            .warn_if(instructions == InstructionSet::Plain, "Without AVX2, experts on the CPU are slow"),
        Finding::ok("RAM", format!("{} free of {}", Size::Gib(free), Size::Gib(total)))
            .warn_if(free < MIN_FREE_RAM.max(total / 2), "Experts that RAM lacks are read from disk; close programs"),
        commit_limit(memory::commit_room(), free, if memory::COMMITS_VRAM { vram_bytes } else { 0 }),
    ]
}

/// Windows charges VRAM to the limit too.
fn commit_limit(room: Option<u64>, free_ram: u64, charged_vram: u64) -> Finding {
    let Some(room) = room else { return Finding::ok("commit limit", "none is enforced".into()) };
    let short = (free_ram + charged_vram).saturating_sub(room);
    let advice =
        format!("That is less than the free memory; enlarge the page file or the swap by {}", Size::Gib(short));
    Finding::ok("commit limit", format!("{} left", Size::Gib(room))).warn_if(short > 0, &advice)
}

#[cfg(test)]
mod tests {
    use super::super::Severity;
    use super::*;

    #[test]
    fn a_commit_limit_must_cover_ram_and_the_vram_that_is_charged_to_it() {
        assert_eq!(commit_limit(Some(60 << 30), 56 << 30, 0).verdict, Severity::Ok);
        let finding = commit_limit(Some(60 << 30), 56 << 30, 24 << 30);
        assert_eq!(finding.verdict, Severity::Warning);
        assert!(finding.detail.ends_with("by 20.0 GiB"), "{finding:?}");
    }
}
