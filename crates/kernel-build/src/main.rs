//! Compiles kernels for some targets and prints what each uses of the card.

use std::process::ExitCode;

use cuesta_kernel_build::usage::{self, Usage};
use cuesta_kernel_build::{Result, Sources, Target, abi, cache_folder, compile_all, write_file};

const HELP: &str = "usage: cuesta-kernel-build TARGET[,TARGET...] [FILE...]

Compiles the named files of crates/kernels/cu, or all of them, and prints each kernel's registers and memory.
Fails if a compiler is missing, a kernel spills registers, or one takes too much shared memory.";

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

    let (cache, mut faults) = (cache_folder(), Vec::new());
    for target in Target::parse_list(targets)? {
        let (name, compiler) = (target.name(), target.compiler()?);
        let compiled = compile_all(&cache, &units.iter().map(|unit| (&*compiler, unit)).collect::<Vec<_>>())?;
        let report = usage::report(&units, &compiled);
        println!("{name}\n{report}");
        if files.is_empty() {
            usage::save_report(&cache, name, &report)?;
        }
        for (unit, output) in units.iter().zip(&compiled) {
            // Under a steady name, for a disassembler.
            write_file(&cache.join(name).join(format!("{}.code", unit.stem())), &output.code)?;
            let kernels = Usage::parse(&output.log);
            faults.extend(kernels.iter().filter_map(Usage::fault).map(|fault| format!("{name}: {fault}")));
            // PTX is not assembled, so it has no report. Elsewhere a missing one would pass every check unseen.
            let declared = unit.text.lines().filter(|line| line.starts_with("KERNEL(")).count();
            if !name.starts_with("compute_") && kernels.iter().filter(|usage| usage.registers > 0).count() < declared {
                faults.push(format!("{name}: the compiler did not report on every kernel of {}", unit.name));
            }
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
}
