//! Builds the emulator's library, and beside it a library for each kernel file, with the host's C++ compiler.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use cuesta_kernel_build::{
    Compiled, Compiler, Result, Sources, Unit, cache_folder, compile_all, compile_with, kernel_folder, run, write_file,
};

const COMMON: &str = "-std=c++17 -fPIC -fvisibility=hidden -U_FORTIFY_SOURCE -fno-stack-protector";
const RUNTIME: &str = "-c -O2 -Wall -Wextra -pthread";
/// A card faults on a misaligned address and the host does not, so the compiler checks. The prelude has the handlers.
const KERNELS: &str = "-xc++ -shared -O2 -DCUESTA_EMULATOR -ffp-contract=off -fno-strict-aliasing -fno-math-errno \
    -fno-exceptions -fno-rtti -fsanitize=alignment,bounds -fno-sanitize-recover=all -nodefaultlibs";

struct HostCompiler {
    program: String,
    version: String,
    flags: String,
    libraries: &'static [&'static str],
}

impl HostCompiler {
    fn new(flags: &str, libraries: &'static [&'static str]) -> Result<Self> {
        let program = std::env::var("CXX").unwrap_or_else(|_| "c++".into());
        let mut command = Command::new(&program);
        command.arg("--version");
        let version = run(command, Duration::from_secs(60))
            .map_err(|error| format!("{error}. The emulator needs a C++ compiler: install g++, or set CXX"))?;
        let flags = format!("{COMMON} {flags} {}", std::env::var("CXXFLAGS").unwrap_or_default());
        Ok(Self { program, version, flags, libraries })
    }
}

impl Compiler for HostCompiler {
    fn target(&self) -> &str {
        "emulated"
    }

    fn identity(&self) -> String {
        format!("{} {} {:?}", self.version, self.flags, self.libraries)
    }

    fn compile(&self, unit: &Unit, scratch: &Path) -> Result<Compiled> {
        let mut command = Command::new(&self.program);
        command.args(self.flags.split_whitespace()).arg(&unit.name).args(self.libraries);
        compile_with(command, unit, scratch)
    }
}

fn main() -> ExitCode {
    for path in [kernel_folder().as_path(), Path::new("cpp"), Path::new("tests/cu")] {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    println!("cargo::rerun-if-env-changed=CXX\ncargo::rerun-if-env-changed=CXXFLAGS");
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux");
    if is_linux && let Err(error) = build(&PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"))) {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn build(out: &Path) -> Result<()> {
    let mut sources = Sources::kernels()?;
    sources.add_folder(Path::new("cpp"))?;
    sources.add_folder(Path::new("tests/cu"))?;
    let (kernel_files, runtime_files) = (sources.units(".cu"), sources.units(".cpp"));
    let kernels = HostCompiler::new(&format!("{KERNELS} {}", processor_flags()), &["-lm", "-lc", "-lgcc"])?;
    let runtime = HostCompiler::new(RUNTIME, &[])?;

    let kernel_jobs = kernel_files.iter().map(|unit| (&kernels as &dyn Compiler, unit));
    let jobs: Vec<_> = kernel_jobs.chain(runtime_files.iter().map(|unit| (&runtime as &dyn Compiler, unit))).collect();
    let compiled = compile_all(&cache_folder(), &jobs)?;
    for line in compiled.iter().flat_map(|output| output.log.lines()).filter(|line| line.contains("warning")) {
        println!("cargo::warning={line}");
    }
    let (modules, objects) = compiled.split_at(kernel_files.len());
    install_modules(&out.join("modules"), &kernel_files, modules)?;

    let mut link = Command::new(&runtime.program);
    for (unit, object) in runtime_files.iter().zip(objects) {
        let path = out.join(format!("{}.o", unit.stem()));
        write_file(&path, &object.code)?;
        link.arg(path);
    }
    // Linked aside and renamed, as tests of an earlier build may be running.
    let linked = out.join("linked");
    link.args(["-shared", "-pthread", "-ldl", "-o"]).arg(&linked);
    run(link, Duration::from_secs(600))?;
    std::fs::rename(linked, out.join("libcuesta_emulator.so")).map_err(|error| error.to_string())
}

fn install_modules(folder: &Path, units: &[Unit], compiled: &[Compiled]) -> Result<()> {
    let paths: Vec<_> = units.iter().map(|unit| folder.join(format!("{}.so", unit.stem()))).collect();
    for stale in std::fs::read_dir(folder).into_iter().flatten().flatten().filter(|old| !paths.contains(&old.path())) {
        let _ = std::fs::remove_file(stale.path());
    }
    paths.iter().zip(compiled).try_for_each(|(path, module)| write_file(path, &module.code))
}

/// Without these, each `mul_add` is a call. Not AVX-512, whose registers a fibre switch does not declare.
fn processor_flags() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        return "-mavx2 -mfma -mpopcnt";
    }
    ""
}
