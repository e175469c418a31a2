//! `cuesta plan`, and running with less RAM than the model.

mod common;

use common::{Scratch, fixture};
use serde_json::Value;

const MIB: u64 = 1 << 20;

fn plan(scratch: &Scratch, model: &str, flags: &str) -> Value {
    scratch.run(["plan", model, "--json"].into_iter().chain(flags.split_whitespace())).json()
}

fn total(parts: &Value) -> u64 {
    parts.as_object().unwrap().values().map(|bytes| bytes.as_u64().unwrap()).sum()
}

#[test]
fn every_release_fits_every_pc_and_fills_its_gpu() {
    let scratch = Scratch::new();
    for (model, experts_gib) in [("q2_0", 31), ("iq3_s", 46), ("ud-iq4_xs-first", 55), ("ud-q4_k_xl", 71)] {
        for (vram_gib, ram_gib) in [12, 16, 24, 32].into_iter().flat_map(|vram| [32, 64, 96].map(|ram| (vram, ram))) {
            let flags = format!("--vram-limit-mib {} --ram-limit-mib {}", vram_gib << 10, ram_gib << 10);
            let plan = plan(&scratch, model, &flags);
            assert_eq!(plan["fits"], true, "{model} {flags}");
            assert!(((vram_gib << 30) - 100 * MIB..=vram_gib << 30).contains(&total(&plan["vram_bytes"])), "{plan}");
            assert!(total(&plan["ram_bytes"]) <= (ram_gib - 1) << 30, "{plan}");
            let [experts, kv] = ["experts", "kv"].map(|part| plan["ram_bytes"][part].as_u64().unwrap());
            assert!((experts + kv) >> 30 >= experts_gib.min(ram_gib - 4) && experts >> 30 <= experts_gib, "{plan}");
            // Keys and values take no RAM that would keep an expert off the disk.
            assert!(kv == 0 || (experts + plan["vram_bytes"]["expert_cache"].as_u64().unwrap()) >> 30 >= experts_gib);
            assert!(plan["context"].as_u64() >= Some(131_072) && plan["prefill"].as_u64() >= Some(1024), "{plan}");
        }
    }
}

#[test]
fn the_largest_release_fits_128_gb_of_unified_memory_with_one_copy_of_each_expert() {
    // What a system leaves free of 128 GiB.
    const FREE_MIB: u64 = 120 << 10;
    let scratch = Scratch::new();
    let bytes = |value: &Value| value.as_u64().unwrap();
    for (context, limit) in [(262_144, ""), (1 << 20, ""), (262_144, "--vram-limit-mib 63488")] {
        let flags = format!("--unified-memory --ram-limit-mib {FREE_MIB} --max-context {context} {limit}");
        let plan = plan(&scratch, "ud-q4_k_xl", &flags);
        let (gpu, ram) = (&plan["vram_bytes"], &plan["ram_bytes"]);
        assert!(
            plan["fits"] == true && plan["context"] == context && plan["vram_in_ram_bytes"] == total(gpu),
            "{plan}"
        );
        assert!(total(gpu) + total(ram) < (FREE_MIB - 8192) * MIB, "{plan}");
        assert_eq!(((bytes(&gpu["expert_cache"]) + bytes(&ram["experts"])) * 10) >> 30, 717, "{plan}");
        assert_eq!([ram["experts"] == 0, gpu["ring"] == 0], [limit.is_empty(); 2], "{plan}");
    }
}

#[test]
fn the_plan_is_within_two_percent_of_what_an_h100_held() {
    let plan =
        plan(&Scratch::new(), "q2_0", "--vram-limit-mib 12288 --max-context 4864 --ram-limit-mib 65536 --parallel 1");
    let bytes = |value: &Value| value.as_u64().unwrap();
    let parts = &plan["vram_bytes"];
    for (planned, measured_mib) in [
        (total(parts), 12_197),
        (bytes(&parts["dense"]), 3219),
        (bytes(&parts["state"]), 138),
        (bytes(&plan["whole_expert_cache_bytes"]), 8211),
    ] {
        assert!(planned.abs_diff(measured_mib * MIB) <= measured_mib * MIB / 50, "{measured_mib}: {plan}");
    }
}

#[test]
fn scratch_does_not_grow_with_depth_and_a_stretched_context_needs_its_flags() {
    let scratch = Scratch::new();
    let flags = "--vram-limit-mib 49152 --ram-limit-mib 65536 --prefill 8192 --max-context";
    let sizes = [16_384, 262_144, 1 << 20].map(|context| {
        plan(&scratch, "q2_0", &format!("{flags} {context}"))["vram_bytes"]["scratch"].as_u64().unwrap()
    });
    assert_eq!(sizes, [sizes[0]; 3]);
    assert!(sizes[0] <= 1536 * MIB, "{sizes:?}");
    let log = |more: &str| scratch.run(format!("plan q2_0 {flags} 1048576 {more}").split_whitespace()).stderr;
    let advice = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 262144";
    assert!(log("").contains(advice) && !log(advice).contains("past the model's"));
}

#[test]
fn a_million_tokens_fit_12_gib_as_the_older_ones_move_to_ram_by_themselves() {
    let scratch = Scratch::new();
    let million =
        |flags: &str| plan(&scratch, "q2_0", &format!("--max-context 1048576 --kv int8 --ram-limit-mib {flags}"));
    let [large, small, ceiling] = [
        "24576 --vram-limit-mib 24576",
        "65536 --vram-limit-mib 12288",
        "65536 --vram-limit-mib 81920 --kv-resident 32768",
    ]
    .map(million);
    assert!(large["fits"] == true && large["ram_bytes"]["kv"] == 0 && small["fits"] == true, "{large} {small}");
    assert!(small["vram_bytes"]["expert_cache"].as_u64() > Some(2048 * MIB), "{small}");
    assert_eq!(small["vram_bytes"]["indexer"], large["vram_bytes"]["indexer"]);
    // Each of 12 layers has 1,088 bytes for a token.
    let in_ram = ceiling["ram_bytes"]["kv"].as_u64().unwrap();
    assert!((0..16 * MIB).contains(&(in_ram - (1_048_576 - 32_768) * 12 * 1088)), "{ceiling}");
}

#[test]
fn parallel_requests_share_the_whole_context_and_a_long_chunk_has_little_scratch() {
    let scratch = Scratch::new();
    for flags in ["26000 --parallel 4", "65536 --parallel 4", "65536"] {
        let plan = plan(&scratch, "q2_0", &format!("--vram-limit-mib 12288 --ram-limit-mib {flags}"));
        assert!(plan["context"] == 262_144 && plan["prefill"] == 32_768, "{plan}");
        assert!(plan["vram_bytes"]["scratch"].as_u64() <= Some(1536 * MIB), "{plan}");
        assert_eq!(
            plan["vram_bytes"]["expert_cache"].as_u64() > Some(1024 * MIB),
            flags.starts_with("65536"),
            "{plan}"
        );
    }
}

#[test]
fn what_does_not_fit_comes_with_settings_that_do() {
    let scratch = Scratch::new();
    let base = [("--vram-limit-mib", "12288"), ("--ram-limit-mib", "24576")];
    let with = |changes: &[(&str, &str)]| {
        let flags: std::collections::BTreeMap<_, _> = base.iter().chain(changes).copied().collect();
        plan(&scratch, "q2_0", &flags.iter().map(|(flag, value)| format!("{flag} {value} ")).collect::<String>())
    };
    for (changes, first) in [
        (&[("--max-context", "16777216")][..], "--max-context"),
        (&[("--vram-limit-mib", "2048")], "--vram-limit-mib"),
        (&[("--ple-io", "ram")], "--ple-io"),
        (&[("--kv-resident", "4096"), ("--ram-limit-mib", "4096")], "--kv int8"),
        (&[("--ram-limit-mib", "64")], "--ram-limit-mib"),
    ] {
        let refused = with(changes);
        let remedies: Vec<_> = refused["would_fit"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
        assert!(refused["fits"] == false && remedies[0].starts_with(first), "{refused}");
        for remedy in remedies {
            let remedy = remedy.split_once(' ').unwrap_or((remedy, ""));
            assert_eq!(with(&[changes, &[remedy]].concat())["fits"], true, "{changes:?} {remedy:?}");
        }
    }
    let text = scratch.run(["plan", fixture("granite.gguf").to_str().unwrap(), "--device", "cpu"]);
    assert!(text.success().contains("weights") && text.stdout.ends_with("It fits, and runs well.\n"), "{text:?}");
}

/// The GPU is the emulator.
#[cfg(target_os = "linux")]
mod on_a_gpu {
    use std::fs::{self, File};
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpStream;
    use std::process::{Child, Command, Stdio};

    use super::*;
    use crate::common::{DEADLINE, Outcome, finish};

    const MODEL: &str = "model.gguf";
    const SMALL_CACHE: &str = "--device cuda --expert-cache 3";
    const SOME_IN_RAM: &str = "--resident-budget-gib 0.0001";

    fn scratch() -> Scratch {
        let scratch = Scratch::new();
        scratch.write(MODEL, fs::read(fixture("qwen-fused.gguf")).unwrap());
        scratch.write("cases.json", format!(r#"{{"cases": [{{"tokens": {:?}}}]}}"#, Vec::from_iter(5..38)));
        scratch
    }

    fn cuesta(scratch: &Scratch, subcommand: &str, flags: &str) -> Command {
        let mut command = scratch.command();
        command.env("CUESTA_DRIVER_LIBRARY", cuesta_emulator::library_path());
        command.args([subcommand, MODEL, "--pool-workers", "1", "--max-context", "64"]).args(flags.split_whitespace());
        command
    }

    /// One prompt chunk, and then a window.
    fn score(scratch: &Scratch, flags: &str) -> Outcome {
        finish(&mut cuesta(scratch, "score", &format!("--cases cases.json --prefill 26 {flags}")), "")
    }

    /// By how much the likeliest token's log-probability differs, at each position.
    fn differences(found: &Outcome, expected: &Outcome) -> Vec<f64> {
        let logprobs = |outcome: &Outcome| -> Vec<f64> {
            let rows = outcome.json()["cases"][0]["top"].as_array().unwrap().clone();
            rows.iter().map(|row| row[0][1].as_f64().unwrap()).collect()
        };
        let (own, theirs) = (logprobs(found), logprobs(expected));
        assert!(own.len() >= 32 && own.len() == theirs.len());
        own.iter().zip(theirs).map(|(own, theirs)| (own - theirs).abs()).collect()
    }

    fn assert_alike(found: &Outcome, expected: &Outcome) {
        assert!(differences(found, expected).iter().all(|&difference| difference <= 1e-3), "{found:?} {expected:?}");
    }

    #[test]
    fn every_place_for_experts_and_the_table_gives_the_same_scores() {
        let scratch = scratch();
        // Wherever a missed expert lies, the GPU computes it in the prompt and the CPU in the window.
        let run = |flags: &str| score(&scratch, &format!("{SMALL_CACHE} --pcie-frac 1 --no-pinning {flags}"));
        let expected = run("--shared-expert-arena arena");
        assert!(expected.stderr.contains("put the experts in arena"), "{expected:?}");
        for (flags, line) in [
            ("--shared-expert-arena arena --ple-io ram", "reusing the experts in arena"),
            ("--resident-budget-gib 0 --ple-io direct", "RAM holds 0 MiB"),
            (SOME_IN_RAM, "RAM holds 1 MiB"),
        ] {
            let found = run(flags);
            assert!(found.stderr.contains(line), "{found:?}");
            assert_alike(&found, &expected);
        }
        let pinned = |flags: &str| score(&scratch, &format!("{SMALL_CACHE} --pcie-frac 0 --no-trial {flags}"));
        assert_alike(&pinned("--shared-expert-arena arena"), &pinned(""));
        // The CPU, which rounds otherwise, now takes those of the prompt's misses that RAM holds.
        let shared = differences(&score(&scratch, &format!("{SMALL_CACHE} --pcie-frac 0 {SOME_IN_RAM}")), &expected);
        assert!(shared.iter().sum::<f64>() <= 0.05 * shared.len() as f64, "{shared:?}");

        let plan = finish(&mut cuesta(&scratch, "plan", &format!("{SMALL_CACHE} --prefill 26 --json")), "").json();
        let (dense, cache) = (&plan["vram_bytes"]["dense"], &plan["whole_expert_cache_bytes"]);
        let [dense, cache] = [dense, cache].map(|bytes| bytes.as_u64().unwrap().div_ceil(MIB));
        let sizes = format!("context {}, chunks of {}", plan["context"], plan["prefill"]);
        for line in [format!("dense weights {dense} MiB"), format!("expert cache {cache} MiB"), sizes] {
            assert!(expected.stderr.contains(&line), "no {line} in {expected:?}");
        }
    }

    #[test]
    fn a_load_goes_on_unpinned_if_the_driver_refuses() {
        let scratch = scratch();
        scratch.write("cases.json", r#"{"cases": [{"tokens": [5, 6, 7]}]}"#);
        let fault = scratch.write("fault", "cuMemHostRegister_v2 2 0 always");
        let flags = format!("--cases cases.json {SMALL_CACHE} --no-trial");
        let refused = finish(cuesta(&scratch, "score", &flags).env("CUESTA_EMULATOR_FAULT", fault), "");
        let unpinned = finish(&mut cuesta(&scratch, "score", &format!("{flags} --no-pinning")), "");
        assert!(refused.stderr.contains("cannot pin") && refused.success() == unpinned.success(), "{refused:?}");
    }

    #[test]
    fn hip_is_found_in_a_named_folder_and_its_integrated_gpu_keeps_no_second_copy() {
        let scratch = scratch();
        scratch.write("cases.json", format!(r#"{{"cases": [{{"tokens": {:?}}}]}}"#, Vec::from_iter(5..9)));
        let folder = cuesta_emulator::hip_library_path().parent().unwrap();
        scratch.write("strata.json", serde_json::json!({"backend": "hip", "lib_dirs": ["absent", folder]}).to_string());
        let run = |flags: &str| {
            let mut command = cuesta(&scratch, "score", &format!("--cases cases.json --config strata.json {flags}"));
            finish(command.env_remove("CUESTA_DRIVER_LIBRARY"), "")
        };
        let (discrete, integrated) = (run(""), run(&format!("--gpu {}", cuesta_emulator::HIP_INTEGRATED)));
        assert!(discrete.stderr.contains("passing over GPU 0, Emulated old graphics (gfx90c)"), "{discrete:?}");
        assert!(integrated.stderr.contains("holds only 0 MiB of experts beside it"), "{integrated:?}");
        assert_eq!(integrated.json()["cases"], discrete.json()["cases"]);
        run("--gpu 0").fails_with(&["gfx90c", "RDNA 2"]);
        run("--lib-dirs absent").fails_with(&["--lib-dirs", "no folder"]);
    }

    #[test]
    fn an_arena_is_checked_before_reuse_and_no_other_file_is_overwritten() {
        let scratch = scratch();
        scratch.write("cases.json", r#"{"cases": [{"tokens": [5, 6]}]}"#);
        let run = |arena: &str| score(&scratch, &format!("--device cuda --shared-expert-arena {arena}"));
        let (expected, arena) = (run("arena"), scratch.path().join("arena"));
        let mut bytes = fs::read(&arena).unwrap();
        bytes[2 << 20] ^= 1;
        fs::write(&arena, bytes).unwrap();
        let refilled = run("arena");
        assert!(refilled.stderr.contains("put the experts") && refilled.success() == expected.success());

        let model = File::options().write(true).open(scratch.path().join(MODEL)).unwrap();
        model.set_modified(std::time::UNIX_EPOCH).unwrap();
        let user = File::open(&arena).unwrap();
        user.lock_shared().unwrap();
        run("arena").fails_with(&["another process", "name another file"]);
        run("cases.json").fails_with(&["cases.json", "holds something else"]);
        assert!(fs::read(scratch.path().join("cases.json")).unwrap().starts_with(b"{"));

        let newer = "cuesta expert arena\nversion 10\n";
        let (path, skipped) = (scratch.write("newer", newer), run("newer"));
        assert!(skipped.stderr.contains("a later release") && skipped.success() == expected.success());
        assert_eq!(fs::read_to_string(path).unwrap(), newer);
    }

    struct Server(Child, String);

    impl Server {
        fn start(mut command: Command) -> Server {
            let mut server =
                Server(command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap(), String::new());
            let lines = BufReader::new(server.0.stderr.take().unwrap()).lines().map_while(Result::ok);
            let (sender, log) = std::sync::mpsc::channel();
            std::thread::spawn(move || lines.for_each(|line| drop(sender.send(line))));
            let mut lines = std::iter::repeat_with(|| log.recv_timeout(DEADLINE).unwrap());
            server.1 = lines.find(|line| line.contains("ready at")).unwrap().split('/').nth(2).unwrap().into();
            server
        }

        fn complete(&self, tokens: usize) -> Value {
            let prompt = Vec::from_iter(40..40 + tokens);
            let body = serde_json::json!({"prompt": prompt, "max_tokens": 2, "ignore_eos": true, "temperature": 0, "cache_prompt": false});
            let (mut socket, body) = (TcpStream::connect(&self.1).unwrap(), body.to_string());
            socket.set_read_timeout(Some(DEADLINE)).unwrap();
            let head = format!("POST /v1/completions HTTP/1.0\r\nHost: {}\r\nContent-Length: {}", self.1, body.len());
            write!(socket, "{head}\r\n\r\n{body}").unwrap();
            let mut response = String::new();
            socket.read_to_string(&mut response).unwrap();
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
        }
    }

    impl Drop for Server {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }

    #[test]
    fn a_file_cut_while_serving_fails_requests_until_it_is_whole_again() {
        let scratch = scratch();
        let path = scratch.path().join(MODEL);
        let whole = fs::read(&path).unwrap();
        for flags in ["--device cpu".into(), format!("{SMALL_CACHE} {SOME_IN_RAM}")] {
            let server = Server::start(cuesta(&scratch, "serve", &format!("{flags} --spec 0")));
            let expected = server.complete(3)["choices"][0]["text"].clone();
            for (length, tokens) in [(whole.len() * 3 / 4, 3), (whole.len() / 2, 30), (0, 3)] {
                File::options().write(true).open(&path).unwrap().set_len(length as u64).unwrap();
                let reply = server.complete(tokens);
                let message = reply["error"]["message"].as_str().unwrap_or_default();
                assert!(message.contains(MODEL) && message.contains("cut short"), "{flags}: {reply}");
            }
            fs::write(&path, &whole).unwrap();
            let reply = server.complete(3);
            assert!(expected.is_string() && reply["choices"][0]["text"] == expected, "{flags}: {reply}");
        }
    }

    #[test]
    fn with_a_gpu_neither_the_server_nor_its_engine_maps_the_model() {
        let scratch = scratch();
        let path = scratch.path().join(MODEL).canonicalize().unwrap();
        for (flags, expected) in [(SMALL_CACHE, false), ("--device cpu", true)] {
            let server = Server::start(cuesta(&scratch, "serve", &format!("{flags} --no-trial")));
            assert!(server.complete(30)["choices"][0]["text"].is_string());
            let threads = fs::read_dir(format!("/proc/{}/task", server.0.id())).unwrap().flatten();
            let children: String =
                threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
            let processes = format!("{children} {}", server.0.id());
            let maps = |process| fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
            let is_mapped = processes.split_whitespace().any(|process| maps(process).contains(path.to_str().unwrap()));
            assert_eq!(is_mapped, expected, "{flags}");
        }
    }

    /// Fails every positioned read while there is a file named `broken`. It refuses io_uring, whose reads it cannot
    /// see.
    const FAILING_DISK: &str = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <errno.h>
        #include <stdarg.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        long syscall(long number, ...) {
            static long (*real)(long, ...);
            if (number == SYS_io_uring_setup) return errno = EPERM, -1;
            if (!real) real = dlsym(RTLD_NEXT, "syscall");
            long a[6];
            va_list list;
            va_start(list, number);
            for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
            va_end(list);
            return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
        }
        ssize_t pread64(int file, void *to, size_t bytes, off_t offset) {
            if (access("broken", F_OK)) return syscall(SYS_pread64, file, to, bytes, offset);
            errno = EIO;
            return -1;
        }"#;

    #[test]
    fn a_read_error_fails_its_request_and_the_next_is_served() {
        let scratch = scratch();
        let (source, library) = (scratch.write("disk.c", FAILING_DISK), scratch.path().join("disk.so"));
        assert!(
            Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status().unwrap().success()
        );
        // First the n-gram table is what cannot be read, then the experts.
        for flags in ["--ple-io direct", "--ple-io ram --resident-budget-gib 0"] {
            let mut command = cuesta(&scratch, "serve", &format!("{SMALL_CACHE} {flags} --spec 0 --no-trial"));
            command.env("LD_PRELOAD", &library);
            let server = Server::start(command);
            let expected = server.complete(3)["choices"][0]["text"].clone();
            let broken = scratch.write("broken", "");
            for tokens in [4, 30] {
                let reply = server.complete(tokens);
                let message = reply["error"]["message"].as_str().unwrap_or_default();
                assert!(message.contains(MODEL) && message.contains("Input/output error"), "{flags}: {reply}");
                assert_eq!(message.contains("n-gram table"), flags.contains("direct"), "{flags}: {reply}");
            }
            fs::remove_file(broken).unwrap();
            let reply = server.complete(3);
            assert!(expected.is_string() && reply["choices"][0]["text"] == expected, "{flags}: {reply}");
        }
    }
}
