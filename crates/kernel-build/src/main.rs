//! Compiles kernels for some targets and prints what each uses of the GPU.

use std::process::ExitCode;

use cuesta_kernel_build::usage::{self, Usage};
use cuesta_kernel_build::{Result, Sources, Target, abi, cache_folder, compile_all, write_file};

const HELP: &str = "usage: cuesta-kernel-build TARGET[,TARGET...] [FILE...]

Compiles the named files of crates/kernels/cu, or all of them, and prints each kernel's registers and memory.
Fails if a compiler is missing, a kernel spills registers or uses the stack, or one takes too much shared memory.";

/// With more targets than this, the tables are only saved.
const MAX_TABLES: usize = 4;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.split_first() {
        Some((targets, files)) if !targets.starts_with('-') => check(targets, files),
        _ => Err(HELP.into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn check(targets: &str, files: &[String]) -> Result<()> {
    let sources = Sources::kernels()?;
    let mut units = sources.units(".cu");
    if files.is_empty() {
        abi::generate(sources.text("abi.cuh").unwrap_or_default(), &units)?;
    } else {
        let named = |file: &String| {
            let stem = std::path::Path::new(file).file_stem().unwrap_or_default();
            units.iter().find(|unit| unit.stem() == stem).cloned().ok_or(format!("there is no kernel file {file}"))
        };
        units = files.iter().map(named).collect::<Result<_>>()?;
    }

    let (cache, mut faults, targets) = (cache_folder(), Vec::new(), Target::parse_list(targets)?);
    let compilers = targets.iter().map(Target::compiler).collect::<Result<Vec<_>>>()?;
    // One queue, so that no core waits for the end of a target's slowest file.
    let jobs = compilers.iter().flat_map(|compiler| units.iter().map(|unit| (&**compiler, unit)));
    let all = compile_all(&cache, &jobs.collect::<Vec<_>>())?;
    // Only NVIDIA's output shows which kernels use dynamic shared memory, but that holds for every target.
    let sized: Vec<_> = all.iter().flat_map(|output| usage::sized_kernels(&output.log)).collect();
    for (name, compiled) in targets.iter().map(Target::name).zip(all.chunks(units.len())) {
        let report = usage::report(&units, compiled);
        if targets.len() <= MAX_TABLES {
            println!("{name}\n{report}");
        } else {
            println!("{name}: {} KiB", compiled.iter().map(|output| output.code.len()).sum::<usize>() >> 10);
        }
        if files.is_empty() {
            usage::save_report(&cache, name, &report)?;
        }
        for (unit, output) in units.iter().zip(compiled) {
            // Under a steady name, for a disassembler.
            write_file(&cache.join(name).join(format!("{}.code", unit.stem())), &output.code)?;
            let kernels = Usage::parse(&output.log);
            let found = kernels.iter().filter_map(|usage| usage.fault(name, sized.contains(&&*usage.kernel)));
            faults.extend(found.map(|fault| format!("{name}: {fault}")));
            // PTX is not assembled, so it has no report. Elsewhere a missing one would pass every check unseen.
            let declared = unit.text.lines().filter(|line| line.starts_with("KERNEL(")).count();
            if !name.starts_with("compute_") && kernels.iter().filter(|usage| usage.registers > 0).count() < declared {
                faults.push(format!("{name}: the compiler did not report on every kernel of {}", unit.name));
            }
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
}
