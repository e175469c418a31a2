//! What each kernel uses of a GPU, read from the compilers' logs.

use std::fmt::Write;
use std::path::Path;

use crate::{Compiled, Result, Unit, write_file};

/// What a block may have on AMD, and on NVIDIA unless it asks for more.
const AMD_SHARED_BYTES: u32 = 64 << 10;
const NVIDIA_SHARED_BYTES: u32 = 48 << 10;
/// The maximum dynamic shared memory of a launch, which the emulator enforces.
const MAX_DYNAMIC_BYTES: u32 = 48 << 10;
const SIZED_NOTE: &str = "sized shared memory: ";

/// The resources of one kernel.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub kernel: String,
    pub registers: u32,
    /// Registers stored to memory for want of room.
    pub spill_bytes: u32,
    /// Memory of each thread, for spills and for arrays indexed at run time.
    pub stack_bytes: u32,
    pub shared_bytes: u32,
}

impl Usage {
    /// Reads the output of `ptxas -v` or of clang's `kernel-resource-usage` remarks.
    pub fn parse(log: &str) -> Vec<Self> {
        let mut kernels: Vec<Self> = Vec::new();
        for line in log.lines() {
            let before = |unit: &str| line.split_once(unit)?.0.rsplit(' ').next()?.parse::<u32>().ok();
            let word_after = |label: &str| line.split_once(label)?.1.split([' ', '\'']).next();
            let after = |label: &str| word_after(label)?.parse::<u32>().ok();
            if let Some(name) = word_after("Compiling entry function '").or(word_after("Function Name: ")) {
                kernels.push(Self { kernel: name.into(), ..Self::default() });
            }
            let Some(usage) = kernels.last_mut() else { continue };
            let spill = before(" bytes spill stores").or(after("VGPRs Spill: ").map(|registers| registers * 4));
            for (field, value) in [
                (&mut usage.registers, before(" registers").or(after(" VGPRs: "))),
                (&mut usage.spill_bytes, spill),
                (&mut usage.stack_bytes, before(" bytes stack frame").or(after("ScratchSize [bytes/lane]: "))),
                (&mut usage.shared_bytes, before(" bytes smem").or(after("LDS Size [bytes/block]: "))),
            ] {
                *field = value.unwrap_or(0).max(*field);
            }
        }
        kernels
    }

    /// Why the kernel is not fit to ship for `target`, if it is not. `sized` says whether launches add shared memory.
    pub fn fault(&self, target: &str, sized: bool) -> Option<String> {
        let Self { kernel, spill_bytes, stack_bytes, shared_bytes, .. } = self;
        let limit = if target.starts_with("gfx") { AMD_SHARED_BYTES } else { NVIDIA_SHARED_BYTES };
        let added = if sized { MAX_DYNAMIC_BYTES } else { 0 };
        if *spill_bytes > 0 {
            Some(format!("{kernel} spills {spill_bytes} bytes of registers"))
        } else if *stack_bytes > 0 {
            Some(format!("{kernel} keeps {stack_bytes} bytes on the stack, for a call or an array indexed at run time"))
        } else if shared_bytes + added > limit {
            let more = if sized { format!(", and a launch may add {added}") } else { String::new() };
            Some(format!("{kernel} takes {shared_bytes} bytes of shared memory{more}; the limit is {limit}"))
        } else {
            None
        }
    }
}

/// A line for the log for each kernel in `ptx` that uses shared memory of its launch's size.
pub(crate) fn sized_shared_notes(ptx: &str) -> String {
    let declaration = ptx.lines().find(|line| line.starts_with(".extern .shared"));
    let Some(symbol) = declaration.and_then(|line| line.strip_suffix("[];")?.rsplit(' ').next()) else {
        return String::new();
    };
    let entries = ptx.split(".entry ").skip(1).filter_map(|entry| entry.split_once('('));
    let users = entries.filter(|(_, body)| body.split([' ', '\t', ';', '[', ']', '+']).any(|word| word == symbol));
    users.map(|(kernel, _)| format!("\n{SIZED_NOTE}{kernel}")).collect()
}

/// The kernels that those lines name.
pub fn sized_kernels(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter_map(|line| line.strip_prefix(SIZED_NOTE))
}

/// A table of every kernel's usage, and then the compiler's warnings.
pub fn report(units: &[Unit], compiled: &[Compiled]) -> String {
    let mut table = format!("{:<20} {:<32} registers  spill  stack shared\n", "file", "kernel");
    for (unit, output) in units.iter().zip(compiled) {
        for Usage { kernel, registers, spill_bytes, stack_bytes, shared_bytes } in Usage::parse(&output.log) {
            let file = &unit.name;
            let _ = writeln!(
                table,
                "{file:<20} {kernel:<32} {registers:>9} {spill_bytes:>6} {stack_bytes:>6} {shared_bytes:>6}"
            );
        }
    }
    for line in compiled.iter().flat_map(|output| output.log.lines()).filter(|line| line.contains("warning")) {
        let _ = writeln!(table, "{line}");
    }
    table
}

/// Keeps a target's report as `TARGET.txt` in `folder`.
pub fn save_report(folder: &Path, target: &str, report: &str) -> Result<()> {
    write_file(&folder.join(format!("{target}.txt")), report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_ptxas() {
        let log = "ptxas info    : 8 bytes gmem\n\
            ptxas info    : Compiling entry function 'wide' for 'sm_86'\n\
            ptxas         .     24 bytes stack frame, 16 bytes spill stores, 20 bytes spill loads\n\
            ptxas info    : Used 255 registers, used 1 barriers, 512 bytes smem, 376 bytes cmem[0]\n\
            ptxas info    : Compiling entry function 'slim' for 'sm_86'\n\
            ptxas info    : Used 8 registers, used 0 barriers\n";
        let usage = Usage::parse(log);
        let wide = Usage { kernel: "wide".into(), registers: 255, spill_bytes: 16, stack_bytes: 24, shared_bytes: 512 };
        assert_eq!(usage, [wide, Usage { kernel: "slim".into(), registers: 8, ..Usage::default() }]);
        assert_eq!(usage[0].fault("sm_86", false).as_deref(), Some("wide spills 16 bytes of registers"));
        assert_eq!(usage[1].fault("sm_86", true), None);
    }

    #[test]
    fn shared_memory_of_a_launchs_size_counts_at_its_most() {
        let ptx = ".extern .shared .align 16 .b8 bytes[];\n\
            .visible .entry fixed(\n) {\n\tmov.u32 \t%r1, other_bytes;\n}\n\
            .visible .entry sized(\n) {\n\tld.shared.u32 \t%r1, [bytes+16];\n}\n";
        assert_eq!(sized_kernels(&sized_shared_notes(ptx)).collect::<Vec<_>>(), ["sized"]);
        let usage = Usage { shared_bytes: 16, ..Usage::default() };
        let fails =
            [("sm_75", false), ("sm_75", true), ("gfx1100", true)].map(|(name, sized)| usage.fault(name, sized));
        assert_eq!(fails.map(|fault| fault.is_some()), [false, true, false]);
    }

    #[test]
    fn reads_clang() {
        let remarks = [
            "Function Name: tile",
            "    TotalSGPRs: 30",
            "    VGPRs: 41",
            "    ScratchSize [bytes/lane]: 8",
            "    SGPRs Spill: 3",
            "    VGPRs Spill: 0",
            "    LDS Size [bytes/block]: 65540",
        ];
        let log = remarks.map(|text| format!("a.cu:3:1: remark: {text} [-Rpass-analysis=kernel-resource-usage]\n"));
        let usage = Usage::parse(&log.concat());
        let tile = Usage { kernel: "tile".into(), registers: 41, spill_bytes: 0, stack_bytes: 8, shared_bytes: 65540 };
        assert_eq!(usage, std::slice::from_ref(&tile));
        assert!(tile.fault("gfx1100", false).unwrap().contains("8 bytes on the stack"));
        let large = Usage { stack_bytes: 0, ..tile };
        assert!(large.fault("gfx1100", false).unwrap().contains("65540 bytes of shared memory"));
    }
}
