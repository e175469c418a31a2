//! `cuesta devices`: each card, and why one cannot be used.

use serde_json::json;

use crate::cards::{self, CardReport};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let drivers = cards::survey();
    if args.json {
        println!("{:#}", json!({"targets": cuesta_kernels::targets(), "drivers": drivers}));
        return Ok(());
    }
    for driver in &drivers {
        let absent = (!driver.installed).then_some("not installed");
        let parts: Vec<_> =
            [absent, driver.problem.as_deref().or(driver.version.as_deref())].into_iter().flatten().collect();
        println!("--device {}: {}", driver.device, parts.join("; "));
        for card in &driver.cards {
            println!("  --gpu {}: {}", card.gpu, describe(card));
        }
    }
    println!("GPU targets in this build: {}", cards::targets());
    if !drivers.iter().flat_map(|driver| &driver.cards).any(|card| card.default) {
        println!("No card can be used, so models run on the processor.");
    }
    Ok(())
}

pub fn describe(card: &CardReport) -> String {
    let kind = if card.integrated { ", integrated" } else { "" };
    let free = card.free_mib.map(|mib| format!(", {mib} free")).unwrap_or_default();
    let verdict = match &card.problem {
        Some(problem) => format!("; cannot be used: {problem}"),
        None if card.default => "; the default".into(),
        None => String::new(),
    };
    format!("{} ({}{kind}), {} MiB{free}{verdict}", card.name, card.architecture, card.total_mib)
}
