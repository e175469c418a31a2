//! `cuesta bench`: prompt and decode speed, through the engine that serves requests.

mod profile;
mod report;
mod synthetic;
mod workload;

use std::sync::Arc;
use std::time::Instant;

use cuesta_engine::{Engine, Summary};
use cuesta_formats::Gguf;

use self::profile::Profile;
use self::report::{Decode, Report, Speed};
use self::synthetic::SyntheticFlags;
use self::workload::{TokenSource, Workload};
use crate::engine_flags::EngineFlags;
use crate::model_choice::{self, ImportFlags};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a checkpoint folder, a hub name or a short name
    model: Option<String>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also time each kind of kernel on the card
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    import: ImportFlags,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    synthetic: SyntheticFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(context) = args.engine.options().max_context {
        args.workload.check_context(context)?;
    }
    let file = match args.synthetic.provide()? {
        Some(path) if args.synthetic.write_only => {
            let path = path.display().to_string();
            println!("{}", if args.json { serde_json::json!({ "model": path }).to_string() } else { path });
            return Ok(());
        }
        Some(path) => Arc::new(Gguf::open(&path)?),
        None => model_choice::open(args.model.as_deref(), &args.import)?,
    };
    let report = measure(file, &args.engine, args.workload, args.profile)?;
    if args.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        print!("{report}");
    }
    Ok(())
}

fn measure(file: Arc<Gguf>, flags: &EngineFlags, workload: Workload, profile: bool) -> anyhow::Result<Report> {
    let began = Instant::now();
    let mut backend = flags.load(file.clone())?;
    let load_seconds = began.elapsed().as_secs_f64();
    let limits = backend.limits();
    workload.check_context(limits.context)?;
    let profiles = if profile { Profile::measure(&mut *backend, &workload)? } else { Vec::new() };
    let engine = Engine::start(backend);

    let mut source = TokenSource::new(workload.seed, limits.vocabulary);
    let (mut all_runs, mut decode) = (Vec::new(), Vec::new());
    for &window in &workload.windows {
        let runs = workload.measure(&engine, window, &mut source)?;
        decode.push(Decode::of(window, &runs));
        all_runs.extend(runs);
    }
    let peak_vram_bytes = engine.counters().peak_vram_bytes;
    Ok(Report {
        model: file.paths()[0].display().to_string(),
        synthetic: cuesta_synthetic::is_synthetic(file.header().metadata()),
        device: engine.device_name().to_owned(),
        context: limits.context,
        workload,
        token_checksum: source.checksum,
        load_seconds,
        prompt: Speed::of(all_runs.iter().map(Summary::prompt_rate)),
        decode,
        profiles,
        peak_vram_mib: (peak_vram_bytes > 0).then(|| peak_vram_bytes.div_ceil(1 << 20)),
    })
}
