//! Runs compilers in parallel, and keeps their output by a hash of their input.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Result, Unit, write_file};

/// How many versions of one file are kept for one target.
const VERSIONS_KEPT: usize = 8;

/// A compiler set up for one target.
pub trait Compiler: Sync {
    /// The target's name, which is also its folder in the cache.
    fn target(&self) -> &str;
    /// Everything but the unit that decides the output: the compiler's version and its flags.
    fn identity(&self) -> String;
    /// `scratch` is an empty folder. The error is the compiler's whole output.
    fn compile(&self, unit: &Unit, scratch: &Path) -> Result<Compiled>;
}

/// A compiler's output.
pub struct Compiled {
    pub code: Vec<u8>,
    /// Warnings, and what each kernel uses.
    pub log: String,
    /// Code for another target that was made on the way, which the cache keeps for it.
    pub by_product: Option<(String, Vec<u8>)>,
}

/// Compiles each unit with its compiler, unless `cache` has the result. The error holds every failure.
pub fn compile_all(cache: &Path, jobs: &[(&dyn Compiler, &Unit)]) -> Result<Vec<Compiled>> {
    let results: Vec<OnceLock<Result<Compiled>>> = jobs.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(&(compiler, unit)) = jobs.get(index) else { return };
            results[index].get_or_init(|| {
                compile_one(cache, compiler, unit)
                    .map_err(|log| format!("cannot compile {} for {}:\n{log}", unit.name, compiler.target()))
            });
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(jobs.len()) {
            // Compilers recurse deeply, and NVRTC runs on this stack.
            let thread = std::thread::Builder::new().stack_size(64 << 20);
            thread.spawn_scoped(scope, work).expect("a thread for the compiler");
        }
    });
    let (mut compiled, mut failures) = (Vec::new(), Vec::new());
    for result in results.into_iter().filter_map(OnceLock::into_inner) {
        match result {
            Ok(output) => compiled.push(output),
            Err(failure) => failures.push(failure),
        }
    }
    if failures.is_empty() { Ok(compiled) } else { Err(failures.join("\n")) }
}

fn compile_one(cache: &Path, compiler: &dyn Compiler, unit: &Unit) -> Result<Compiled> {
    let mut hasher = DefaultHasher::new();
    (compiler.identity(), unit).hash(&mut hasher);
    let entry_for = |target: &str| cache.join(target).join(&unit.name).join(format!("{:016x}", hasher.finish()));
    let entry = entry_for(compiler.target());
    let (code, log) = (fs::read(entry.with_extension("code")), fs::read_to_string(entry.with_extension("log")));
    if let (Ok(code), Ok(log)) = (code, log) {
        return Ok(Compiled { code, log, by_product: None });
    }

    let scratch = entry.with_extension(format!("{}.scratch", std::process::id()));
    fs::create_dir_all(&scratch).map_err(|error| format!("cannot create {}: {error}", scratch.display()))?;
    let compiled = compiler.compile(unit, &scratch);
    let _ = fs::remove_dir_all(&scratch);
    let compiled = compiled?;
    keep(&entry, &compiled.code, &compiled.log)?;
    if let Some((target, code)) = &compiled.by_product {
        keep(&entry_for(target), code, "")?;
    }
    Ok(compiled)
}

fn keep(entry: &Path, code: &[u8], log: &str) -> Result<()> {
    write_file(&entry.with_extension("log"), log)?;
    write_file(&entry.with_extension("code"), code)?;
    entry.parent().inspect(|folder| prune(folder));
    Ok(())
}

/// Removes the oldest versions. A failure costs only disk space.
fn prune(folder: &Path) {
    let mut versions: Vec<_> = (fs::read_dir(folder).into_iter().flatten().flatten())
        .filter(|entry| entry.path().extension().is_some_and(|extension| extension == "code"))
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    versions.sort();
    for (_, path) in versions.iter().rev().skip(VERSIONS_KEPT) {
        let _ = fs::remove_file(path);
        let _ = fs::remove_file(path.with_extension("log"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Counting {
        flags: &'static str,
        runs: AtomicUsize,
    }

    impl Compiler for Counting {
        fn target(&self) -> &str {
            "test"
        }

        fn identity(&self) -> String {
            self.flags.into()
        }

        fn compile(&self, unit: &Unit, _: &Path) -> Result<Compiled> {
            self.runs.fetch_add(1, Ordering::Relaxed);
            match unit.headers["a.cuh"].as_str() {
                "bad" => Err("line 1: bad".into()),
                header => Ok(Compiled { code: header.into(), log: "fine".into(), by_product: None }),
            }
        }
    }

    #[test]
    fn compiles_again_only_when_a_header_or_the_compiler_changes() {
        let cache = tempfile::tempdir().unwrap();
        let runs = |flags, header: &str| {
            let compiler = Counting { flags, runs: AtomicUsize::new(0) };
            let unit =
                Unit { name: "a.cu".into(), text: "x".into(), headers: [("a.cuh".into(), header.into())].into() };
            let compiled = compile_all(cache.path(), &[(&compiler, &unit)])?;
            assert_eq!((compiled[0].code.as_slice(), compiled[0].log.as_str()), (header.as_bytes(), "fine"));
            Result::Ok(compiler.runs.into_inner())
        };
        assert_eq!([runs("-O1", "1"), runs("-O1", "1"), runs("-O1", "2"), runs("-O2", "2")], [1, 0, 1, 1].map(Ok));
        assert_eq!(runs("-O1", "bad"), Err("cannot compile a.cu for test:\nline 1: bad".into()));
    }
}
