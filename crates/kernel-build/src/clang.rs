//! Compiles for AMD with clang, which needs nothing from ROCm.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::{Compiled, Compiler, Result, Unit, compile_with, run};

pub const VARIABLE: &str = "CUESTA_CLANG";
const PROGRAMS: [&str; 7] =
    ["clang-22", "clang-23", "clang-21", "clang-20", "clang-19", "/opt/rocm/llvm/bin/clang", "clang"];
/// The first release that knows gfx1200.
const OLDEST_VERSION: u32 = 19;

const FLAGS: [&str; 15] = [
    "-xhip",
    "--offload-device-only",
    "--no-gpu-bundle-output",
    "-nogpuinc",
    "-nogpulib",
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",
    // As for NVIDIA.
    "-fno-hip-fp32-correctly-rounded-divide-sqrt",
    "-fgpu-flush-denormals-to-zero",
    "-fno-strict-aliasing",
    "-mno-wavefrontsize64",
    "-mcode-object-version=5",
    "-Rpass-analysis=kernel-resource-usage",
    "-fno-color-diagnostics",
];

pub struct Clang {
    program: String,
    version: String,
    target: String,
}

impl Clang {
    pub fn find(target: &str) -> Result<Self> {
        let chosen = std::env::var(VARIABLE).ok().filter(|program| !program.is_empty());
        let programs = chosen.as_deref().map_or(PROGRAMS.to_vec(), |program| vec![program]);
        let usable = |program: &&str| {
            let mut command = Command::new(program);
            command.arg("--version");
            let version = run(command, Duration::from_secs(60)).ok()?.lines().next()?.to_owned();
            let major: u32 = version.split_once("clang version ")?.1.split('.').next()?.parse().ok()?;
            (major >= OLDEST_VERSION).then(|| Self { program: (*program).into(), version, target: target.into() })
        };
        programs.iter().find_map(usable).ok_or_else(|| {
            format!(
                "{target} needs clang {OLDEST_VERSION} or later, with lld (tried {}). \
                 Run `scripts/setup clang`, or set {VARIABLE} to the program",
                programs.join(", ")
            )
        })
    }
}

impl Compiler for Clang {
    fn target(&self) -> &str {
        &self.target
    }

    fn identity(&self) -> String {
        format!("{} {FLAGS:?}", self.version)
    }

    fn compile(&self, unit: &Unit, scratch: &Path) -> Result<Compiled> {
        let mut command = Command::new(&self.program);
        command.args(FLAGS).arg(format!("--offload-arch={}", self.target)).arg(&unit.name);
        compile_with(command, unit, scratch)
    }
}
