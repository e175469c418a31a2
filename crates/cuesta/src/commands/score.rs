//! `cuesta score`: the best next tokens at each position of given token lists, or a text's perplexity.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use cuesta_engine::{
    DraftLayer, Perplexity, PlacedImage, check_scorable, score, score_drafts, score_with_images, special_tokens,
};
use cuesta_model::MAX_DECODE_ROWS;
use cuesta_text::Tokenizer;
use serde::{Deserialize, Serialize};

use crate::flags::drafts::DraftLayerFlag;
use crate::flags::engine::EngineFlags;
use crate::flags::numbers::{LARGE, whole};
use crate::flags::vision::{VisionFlags, read_image};
use crate::models::choice::{self, ImportFlags};

const MAX_FILE_MIB: u64 = 256;
const DEFAULT_TOP: u32 = 8;
const DEFAULT_WINDOW: usize = 2048;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("scored").required(true))]
pub struct Args {
    /// A GGUF file, a checkpoint folder, a hub name or a short name
    model: Option<String>,
    /// Print the best next tokens at each position of {"cases":[{"tokens":[...]}]}, as JSON
    #[arg(long, value_name = "FILE", group = "scored")]
    cases: Option<PathBuf>,
    /// Print the perplexity of a text file
    #[arg(long, value_name = "FILE", group = "scored")]
    text: Option<PathBuf>,
    /// Tokens to list at each position of a case
    #[arg(long, value_name = "K", conflicts_with = "text", default_value_t = DEFAULT_TOP)]
    #[arg(value_parser = whole(1..=LARGE as u32))]
    top: u32,
    /// Also print this many drafts, up to 7, after each token of a case's "continuation"; loads the draft layer
    #[arg(long, value_name = "N", conflicts_with = "text")]
    #[arg(value_parser = whole(1..=MAX_DECODE_ROWS as u8 - 1))]
    drafts: Option<u8>,
    /// The draft layer's sidecar, for --drafts [default: the model's own layer, or a sidecar near the model]
    #[arg(long, value_name = "FILE", requires = "drafts")]
    mtp: Option<PathBuf>,
    /// Tokens of the text that the model sees at once; windows overlap by half [default: 2048, or the context]
    #[arg(long, value_name = "TOKENS", conflicts_with = "cases", value_parser = whole(2..=LARGE as u32))]
    window: Option<u32>,
    /// Print the perplexity as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    import: ImportFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    vision: VisionFlags,
}

#[derive(Deserialize, Serialize)]
#[serde(expecting = "an object with the key \"cases\"")]
struct Cases<T> {
    cases: Vec<T>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with the key \"tokens\"")]
struct ScoreCase {
    tokens: Vec<u32>,
    #[serde(default, alias = "greedy")]
    continuation: Vec<u32>,
    #[serde(default, rename = "pictures")]
    images: Vec<ImageFile>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with the keys \"start\" and \"file\"")]
struct ImageFile {
    /// The index of its first pad token.
    start: usize,
    /// From the folder of the cases' file.
    file: PathBuf,
}

#[derive(Serialize)]
struct Scored {
    /// For each position, the best ids with their natural-log probabilities.
    top: Vec<Vec<(u32, f32)>>,
    /// The same from the draft layer, after each token of the continuation.
    #[serde(skip_serializing_if = "Option::is_none")]
    draft_top: Option<Vec<Vec<(u32, f32)>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    drafts: Option<Vec<Vec<u32>>>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    match (&args.cases, &args.text) {
        (Some(path), _) => score_cases(&args, path),
        (None, Some(path)) => score_text(&args, path),
        (None, None) => bail!("give --cases FILE or --text FILE"),
    }
}

fn score_cases(args: &Args, path: &Path) -> anyhow::Result<()> {
    let Cases::<ScoreCase> { cases } = serde_json::from_str(&read_text(path)?)
        .with_context(|| format!(r#"{} is not of the form {{"cases":[{{"tokens":[1,2,3]}}]}}"#, path.display()))?;
    let name = |index: usize| format!("cannot score case {} of {}", index + 1, path.display());
    let place = |ImageFile { start, file }: &ImageFile| {
        anyhow::Ok(PlacedImage { start: *start, image: read_image(&path.with_file_name("").join(file))? })
    };
    let images = cases.iter().map(|case| case.images.iter().map(place).collect());
    let images: Vec<Vec<_>> = images.collect::<anyhow::Result<_>>()?;
    let file = choice::open(args.model.as_deref(), &args.import)?;
    let check = |context: usize, vocabulary: usize| {
        let mut cases = cases.iter().enumerate();
        cases.try_for_each(|(index, case)| {
            let mut tokens = case.tokens.clone();
            if let Some(drafts) = args.drafts.filter(|_| !case.continuation.is_empty()) {
                ensure!(!tokens.is_empty(), "{}: a continuation needs tokens before it", name(index));
                tokens.extend(case.continuation.iter().copied().chain(std::iter::repeat_n(0, drafts.into())));
            }
            check_scorable(&tokens, context, vocabulary).with_context(|| name(index))
        })
    };
    // A load can take minutes, so what the header rules out is refused first. The load reports a bad header.
    let mut options = args.engine.options();
    if images.iter().any(|own| !own.is_empty()) {
        options = args.vision.required_in(options, &file)?;
    }
    if let Ok(program) = cuesta_model::build(file.header(), &options.model) {
        check(options.backend.context.unwrap_or(program.context), program.logits.width)?;
    }
    let special = special_tokens(file.header().metadata());
    let mut backend = DraftLayerFlag { mtp: args.mtp.clone() }.load(file, &options, args.drafts.is_some())?;
    ensure!(args.drafts.is_none() || backend.drafting().is_some(), "--drafts needs a draft layer; give one with --mtp");
    let mut layer = DraftLayer::new(backend.limits().vocabulary, &special);
    check(backend.limits().context, backend.limits().vocabulary)?;

    let mut progress = ScoreProgress::new(cases.iter().map(|case| case.tokens.len()).sum());
    let mut results = Vec::with_capacity(cases.len());
    for (index, case) in cases.iter().enumerate() {
        let mut top = Vec::with_capacity(case.tokens.len());
        score_with_images(&mut *backend, &case.tokens, &images[index], 0, args.top as usize, |_, logprobs| {
            top.push(logprobs.top);
            progress.advance();
        })
        .with_context(|| name(index))?;
        let scored =
            |count: u8| score_drafts(&mut *backend, &mut layer, &case.continuation, count.into(), args.top as usize);
        let scored = args.drafts.map(scored).transpose().with_context(|| name(index))?;
        let (draft_top, drafts) = scored.map(|all| all.into_iter().map(|one| (one.top, one.chain)).unzip()).unzip();
        results.push(Scored { top, draft_top, drafts });
    }
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer(&mut out, &Cases { cases: results })?;
    writeln!(out)?;
    Ok(out.flush()?)
}

fn score_text(args: &Args, path: &Path) -> anyhow::Result<()> {
    let text = read_text(path)?;
    let file = choice::open(args.model.as_deref(), &args.import)?;
    let tokenizer = Tokenizer::from_metadata(file.header().metadata())
        .with_context(|| format!("cannot read the tokenizer of {}", file.paths()[0].display()))?;
    let tokens: Vec<u32> = tokenizer.bos().into_iter().chain(tokenizer.encode(&text, false)?).collect();
    ensure!(tokens.len() >= 2, "{} is too short: perplexity needs at least two tokens", path.display());

    let mut backend = args.engine.load(file)?;
    let context = backend.limits().context;
    let window = args.window.map_or(DEFAULT_WINDOW.min(context), |window| window as usize);
    ensure!(window <= context, "--window {window} is more than the context of {context}; raise --max-context");

    let (mut totals, mut progress) = (Perplexity::default(), ScoreProgress::new(tokens.len() - 1));
    while totals.tokens + 1 < tokens.len() {
        // Each window after the first begins with half a window that is already scored.
        let first = totals.tokens.min((window - 1) / 2);
        let mut seen = tokens[totals.tokens - first..].iter().copied().take(window).collect::<Vec<_>>();
        if let Some(bos) = tokenizer.bos() {
            seen[0] = bos;
        }
        score(&mut *backend, &seen, first, 0, |position, logprobs| {
            if position + 1 < seen.len() {
                totals.add(logprobs.chosen);
                progress.advance();
            }
        })?;
    }
    let (perplexity, error, tokens) = (totals.value(), totals.standard_error(), totals.tokens);
    if args.json {
        let report = serde_json::json!({
            "perplexity": perplexity,
            "standard_error": error,
            "loss": totals.loss(),
            "tokens": tokens,
            "window": window,
        });
        say!("{report}");
    } else {
        say!("perplexity {perplexity:.4} ± {error:.4} over {tokens} tokens, in windows of {window}");
    }
    Ok(())
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = cuesta_system::disk::read_up_to(path, (MAX_FILE_MIB << 20) + 1);
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_MIB << 20, "{} is over {MAX_FILE_MIB} MiB; split it", path.display());
    crate::config::decode_text(&bytes)
        .with_context(|| format!("{} is not UTF-8 text; save it as UTF-8", path.display()))
}

/// Logs now and then during a long run.
struct ScoreProgress {
    done: usize,
    total: usize,
    logged: Instant,
}

impl ScoreProgress {
    fn new(total: usize) -> ScoreProgress {
        ScoreProgress { done: 0, total, logged: Instant::now() }
    }

    fn advance(&mut self) {
        self.done += 1;
        if self.logged.elapsed() >= PROGRESS_INTERVAL {
            tracing::info!("scored {} of {} tokens", self.done, self.total);
            self.logged = Instant::now();
        }
    }
}
