//! Generates the `abi` module, and compiles and embeds the kernels for the chosen targets.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cuesta_kernel_build::{
    Result, Sources, TARGETS_VARIABLE, Target, Unit, VARIABLES, abi, cache_folder, compile_all, formats,
    is_being_installed, usage, write_file,
};

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=cu");
    for variable in VARIABLES {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    if let Err(error) = build(&PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"))) {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn build(out: &Path) -> Result<()> {
    let sources = Sources::kernels()?;
    let units = sources.units(".cu");
    let interface = abi::generate(sources.text("abi.cuh").unwrap_or_default(), &units)?;
    write_file(&out.join("abi.rs"), interface + &formats::rust())?;

    let (mut names, mut objects) = (Vec::new(), String::new());
    let (chosen, optional) = targets()?;
    for target in chosen.iter().chain(optional.iter().filter(|target| !chosen.contains(target))) {
        let list = match embed(target, &units, out) {
            // Such as a compiler that is older than the GPU.
            Err(error) if !chosen.contains(target) => {
                let reason = error.lines().take(2).collect::<Vec<_>>().join(" ");
                println!("cargo::warning=building without kernels for {}: {reason}", target.name());
                None
            }
            list => list?,
        };
        if let Some(list) = list {
            names.push(target.name().to_owned());
            let _ = writeln!(objects, "&[{list}],");
        }
    }
    let placeholders: String = units.iter().map(|unit| format!("b\"emulated {}\",", unit.stem())).collect();
    let embedded = format!(
        "static TARGETS: &[&str] = &{names:?};\n\
         static CODE_OBJECTS: &[&[&[u8]]] = &[{objects}];\n\
         static PLACEHOLDERS: &[&[u8]] = &[{placeholders}];\n"
    );
    write_file(&out.join("embedded.rs"), embedded)
}

/// The targets that must compile, and those that are embedded if they do.
fn targets() -> Result<(Vec<Target>, Vec<Target>)> {
    if let Some(list) = std::env::var(TARGETS_VARIABLE).ok().filter(|list| !list.trim().is_empty()) {
        return Ok((Target::parse_list(&list).map_err(|error| format!("{TARGETS_VARIABLE}: {error}"))?, Vec::new()));
    }
    let targets = Target::of_this_machine();
    // An installed program outlasts a change of GPU, and on Windows the build cannot see AMD's.
    if is_being_installed() {
        return Ok((targets, Target::parse_list("all")?));
    }
    // Tests need no GPU, so only a release build says this.
    if targets.is_empty() && std::env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        println!(
            "cargo::warning=no supported GPU here, so this build runs on the CPU only. \
             To build for one, set {TARGETS_VARIABLE} (such as sm_86, or all); see docs/dev/building.md"
        );
    }
    Ok((targets, Vec::new()))
}

/// Compiles for one target and gives an `include_bytes!` for each file, or nothing if the compiler is missing.
fn embed(target: &Target, units: &[Unit], out: &Path) -> Result<Option<String>> {
    let compiler = match target.compiler() {
        Ok(compiler) => compiler,
        Err(reason) => {
            println!("cargo::warning=building without kernels for {}: {reason}", target.name());
            // A path that does not exist makes every build look for the compiler again.
            println!("cargo::rerun-if-changed={}", out.join("missing-compiler").display());
            return Ok(None);
        }
    };
    let cache = cache_folder();
    let compiled = compile_all(&cache, &units.iter().map(|unit| (&*compiler, unit)).collect::<Vec<_>>())?;
    usage::save_report(&cache, target.name(), &usage::report(units, &compiled))?;
    let mut list = String::new();
    for (unit, output) in units.iter().zip(&compiled) {
        let path = out.join(target.name()).join(unit.stem());
        write_file(&path, &output.code)?;
        let _ = write!(list, "include_bytes!({path:?}),");
    }
    Ok(Some(list))
}
