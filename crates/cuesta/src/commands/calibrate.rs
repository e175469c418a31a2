//! `cuesta calibrate`: finds this machine's fastest settings, in the running server or else in an engine of its own.

mod remote;
mod report;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::bail;
use cuesta_calibration::{CALIBRATION_RANGE, CALIBRATION_SECONDS, Calibration, CalibrationError, CalibrationProgress};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::flags::numbers::whole;
use crate::flags::serving::ServingFlags;
use crate::flags::supervision::SupervisionFlags;

const BAR_STEPS: f32 = 1000.0;

#[derive(clap::Args)]
pub struct Args {
    /// The most time to spend on measuring, up to 3600; loading the model comes on top
    #[arg(long, value_name = "SECONDS", default_value_t = CALIBRATION_SECONDS)]
    #[arg(value_parser = whole(CALIBRATION_RANGE))]
    budget: u64,
    /// The server to calibrate; none loads the model here [default: the one that runs from this CUESTA_HOME, if any]
    #[arg(long, value_name = "URL|none")]
    url: Option<String>,
    /// The server's key, if it has one [default: $CUESTA_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    supervision: SupervisionFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (budget, mut bar) = (Duration::from_secs(args.budget), Bar::default());
    let result = match server(args.url.as_deref())? {
        Some(url) => {
            tracing::info!("calibrating the server at {url}, with its own model and flags; --url none loads another");
            remote::calibrate(&url, args.api_key, args.serving.model.as_deref(), budget, |progress| bar.show(progress))?
        }
        None => alone(&args, budget, &mut bar)?,
    };
    drop(bar);
    let text = if args.json { serde_json::to_string_pretty(&result)? + "\n" } else { report::text(&result) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn server(url: Option<&str>) -> anyhow::Result<Option<String>> {
    if let Some(url) = url {
        return (!url.eq_ignore_ascii_case("none")).then(|| crate::remote::client::base_url(url)).transpose();
    }
    crate::remote::running::only_url()
}

fn alone(args: &Args, budget: Duration, bar: &mut Bar) -> anyhow::Result<Calibration> {
    if args.serving.no_calibration {
        bail!(CalibrationError::Off);
    }
    let model = args.supervision.load_alone(&args.serving, false)?;
    let encode = |text: &str| model.tokenizer.encode(text, false).unwrap_or_default();
    let mut show = |progress| {
        bar.show(progress);
        true
    };
    Ok(cuesta_calibration::calibrate(&model.engine, &encode, budget, &mut show)?)
}

/// A bar on a terminal, and otherwise a log line for each stage.
#[derive(Default)]
struct Bar(Option<ProgressBar>);

impl Bar {
    fn show(&mut self, CalibrationProgress { stage, share }: CalibrationProgress) {
        let bar = self.0.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg:40} {wide_bar} {percent}% {elapsed}");
            let bar = ProgressBar::new(BAR_STEPS as u64).with_style(style.expect("the template is valid"));
            bar.with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(bar.position().max((share * BAR_STEPS) as u64));
        let stage = crate::remote::client::one_line(&stage);
        if stage != bar.message() {
            if bar.is_hidden() {
                tracing::info!("{:.0}%: {stage}", 100.0 * bar.position() as f32 / BAR_STEPS);
            }
            bar.set_message(stage);
        }
    }
}
