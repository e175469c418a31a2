//! `cuesta bench`: prompt and decode speed, through the engine that serves requests.

mod conversation;
mod load_times;
mod parallel;
mod picture;
mod profile;
mod report;
mod synthetic;
mod tokens;
mod workload;

use std::sync::Arc;

use cuesta_engine::{Drafting, Engine};
use cuesta_formats::Gguf;

use self::conversation::{Step, first_token_ms};
use self::load_times::LoadClock;
use self::parallel::Parallel;
use self::picture::PictureFlags;
use self::profile::Profile;
use self::report::{Decode, Report, Samples};
use self::synthetic::SyntheticFlags;
use self::tokens::TokenSource;
use self::workload::Workload;
use crate::draft_flags::DraftLayerFlag;
use crate::engine_flags::EngineFlags;
use crate::model_choice::{self, ImportFlags};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a checkpoint folder, a hub name or a short name
    model: Option<String>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also time sampling, drafting and each kind of kernel on the card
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
    #[command(flatten)]
    draft_layer: DraftLayerFlag,
    #[command(flatten)]
    picture: PictureFlags,
}

pub fn run(mut args: Args) -> anyhow::Result<()> {
    args.workload.check_steps()?;
    if let Some(context) = args.engine.options().max_context.filter(|_| args.picture.picture.is_none()) {
        args.workload.check_context(context)?;
    }
    let file = match args.synthetic.provide()? {
        Some((path, _)) if args.synthetic.write_only => {
            let path = path.display().to_string();
            println!("{}", if args.json { serde_json::json!({ "model": path }).to_string() } else { path });
            return Ok(());
        }
        Some((path, sidecar)) => {
            args.draft_layer.mtp = sidecar.or(args.draft_layer.mtp);
            Arc::new(Gguf::open(&path)?)
        }
        None => model_choice::open(args.model.as_deref(), &args.import)?,
    };
    if let Some(size) = args.picture.picture {
        return picture::run(file, &args, size);
    }
    let report = measure(file, &args)?;
    if args.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        print!("{report}");
    }
    Ok(())
}

fn measure(file: Arc<Gguf>, args: &Args) -> anyhow::Result<Report> {
    let (workload, profile) = (args.workload.clone(), args.profile);
    let (clock, mut options) = (LoadClock::start(), args.engine.options());
    options.observer = clock.follow(options.observer);
    let mut backend = args.draft_layer.load(file.clone(), &options, false)?;
    let load = clock.stop();
    let limits = backend.limits();
    workload.check_context(limits.context)?;
    let special_tokens = cuesta_engine::special_tokens(file.header().metadata());
    let profiles = if profile { Profile::measure(&mut *backend, &workload, &special_tokens)? } else { Vec::new() };
    let drafts = backend.can_draft();
    let drafting = if drafts { Drafting { special_tokens, ..Drafting::default() } } else { Drafting::off() };
    let engine = Engine::start_with(backend, drafting);

    let mut source = TokenSource::new(workload.seed, limits.vocabulary);
    let (mut visits, mut decode, mut steps) = (Vec::new(), Vec::new(), Vec::new());
    for &window in &workload.windows {
        workload.warm_up(&engine, window, &mut source)?;
        let own = if workload.steps.is_empty() {
            workload.repeat(&engine, window, &mut source)?
        } else {
            // A long run that is cut short has still told what it found.
            let deepest = workload.descend(&engine, window, &mut source, |step: Step| {
                println!("{}", if args.json { serde_json::json!(step).to_string() } else { step.to_string() });
                steps.push(step);
            })?;
            Vec::from_iter(deepest)
        };
        decode.push(Decode::of(window, &own.iter().map(|visit| visit.run).collect::<Vec<_>>(), drafts));
        visits.extend(own);
    }
    let parallel = Parallel::measure(&engine, &workload)?;
    let peak_vram_bytes = engine.counters().peak_vram_bytes;
    Ok(Report {
        model: file.paths()[0].display().to_string(),
        synthetic: cuesta_synthetic::is_synthetic(file.header().metadata()),
        device: engine.device_name().to_owned(),
        context: limits.context,
        workload: Workload { depth: workload.deepest(), repeats: visits.len() / decode.len(), ..workload },
        token_checksum: source.checksum,
        load,
        prompt: Samples::speed(visits.iter().map(|visit| visit.run.prompt_rate())),
        decode,
        turn_ms: first_token_ms(visits.iter().flat_map(|visit| &visit.turns)),
        steps,
        parallel,
        profiles,
        peak_vram_mib: (peak_vram_bytes > 0).then(|| peak_vram_bytes.div_ceil(1 << 20)),
    })
}
