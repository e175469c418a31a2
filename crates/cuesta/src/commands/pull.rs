//! `cuesta pull`: downloads a model with its sidecars, or lists the short names.

use cuesta_formats::Gguf;
use cuesta_hub::{FileRole, Freshness, Keeper, Library, Name, RELEASES};
use cuesta_model::{ModelError, ModelOptions};
use cuesta_system::Size;
use serde::Serialize;
use serde_json::json;

use crate::advice::outlook::{Outlook, Verdict};
use crate::advice::ranking::Ranking;
use crate::models::choice::ImportFlags;
use crate::models::fetch::{self, Purpose};

#[derive(clap::Args)]
pub struct Args {
    /// A short name, owner/repo[@revision][:file or quant], or a checkpoint folder to import; without it, lists names
    model: Option<String>,
    /// Hash the files that are already downloaded, and fetch damaged ones again
    #[arg(long, requires = "model")]
    verify: bool,
    /// Leave out the draft layer
    #[arg(long, value_name = "none", value_parser = ["none"], ignore_case = true, hide_possible_values = true)]
    mtp: Option<String>,
    /// Leave out the vision encoder
    #[arg(long)]
    no_mmproj: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    import: ImportFlags,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    role: FileRole,
    bytes: u64,
    /// Whether it runs without reading experts from the disk; known only for models.
    fits_memory: Option<bool>,
    #[serde(flatten)]
    outlook: Option<Outlook>,
    repo: String,
    /// Where it is, if downloaded.
    path: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let purpose = Purpose::with(fetch::sidecars(args.mtp.is_none(), !args.no_mmproj));
    let library = purpose.library()?;
    let Some(model) = &args.model else { return list(&purpose, &library, args.json) };
    let freshness = if args.verify { Freshness::Verified } else { Freshness::Latest };
    let name = library.resolve(model)?;
    let file = Gguf::open(&library.get(&name, args.import.quant, freshness)?)?;
    let paths: Vec<String> = file.paths().iter().map(|path| path.display().to_string()).collect();
    match cuesta_model::build(file.header(), &ModelOptions::default()) {
        Ok(_) | Err(ModelError::Companion(_)) => {}
        Err(error) => tracing::warn!("{} is whole, but does not load: {error}", paths[0]),
    }
    let freshness = if args.verify { Freshness::Verified } else { Freshness::Any };
    let sidecars =
        if let Name::Hub(name) = &name { purpose.fetch_sidecars(&library, name, freshness) } else { Vec::new() };
    if args.json {
        let sidecar = |role| sidecars.iter().find(|own| own.0 == role).map(|own| own.1.display().to_string());
        let [draft, vision] = FileRole::COMPANIONS.map(sidecar);
        let bytes: u64 = (0..paths.len()).map(|shard| file.shard_bytes(shard)).sum();
        let report =
            json!({"model": model, "path": paths[0], "files": paths, "bytes": bytes, "draft": draft, "vision": vision});
        say!("{report:#}");
    } else {
        say!("{}", paths[0]);
    }
    Ok(())
}

fn list(purpose: &Purpose, library: &Library, as_json: bool) -> anyhow::Result<()> {
    let (local, ranking) = (library.local(), Ranking::of_all(&purpose.pc(), library, &purpose.sidecars)?);
    let listed = |name: &str, role, bytes, repo: &str| {
        let outlook = ranking.find(name).map(|model| model.outlook.clone());
        let fits_memory = outlook.as_ref().map(|outlook| outlook.verdict < Verdict::ReadsFromDisk);
        let path = local.iter().find(|model| model.name == name).map(|model| model.path.display().to_string());
        Listed { name: name.into(), role, bytes, fits_memory, outlook, repo: repo.into(), path }
    };
    let releases = RELEASES.iter().map(|release| listed(release.name, release.role, release.bytes, release.repo));
    let others = local.iter().filter_map(|model| match &model.source {
        Name::Hub(name) if model.keeper == Keeper::Cuesta && model.release.is_none() => {
            Some(listed(&model.name, model.role, model.bytes, name.repo()))
        }
        _ => None,
    });
    let models: Vec<Listed> = releases.chain(others).collect();
    let home = library.settings().home.root().display().to_string();
    if as_json {
        say!("{:#}", json!({ "home": home, "recommended": ranking.recommended, "models": models }));
        return Ok(());
    }
    say!("{:<28}  {:<6}  {:>8}  {:<10}  {:<27}  REPOSITORY", "NAME", "KIND", "SIZE", "STATE", "ON THIS PC");
    for Listed { name, role, bytes, outlook, repo, path, .. } in models {
        let (state, size) = (path.map_or("", |_| "downloaded"), Size::Decimal(bytes));
        let verdict = outlook.map(|outlook| outlook.verdict.to_string()).unwrap_or_default();
        say!("{name:<28}  {role:<6}  {size:>8}  {state:<10}  {verdict:<27}  {repo}");
    }
    say!("\n`cuesta pull NAME` or `cuesta pull OWNER/REPO[:QUANT]` downloads to {home}");
    ranking.recommended.inspect(|name| say!("Recommended: {name}. `cuesta plan` estimates the speed of each."));
    Ok(())
}
