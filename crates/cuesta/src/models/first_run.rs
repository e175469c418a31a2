//! The questions before the first download: which model, and where to keep it.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cuesta_hub::{CatalogEntry, HubSettings, Library};
use cuesta_system::{Size, console, disk};

use crate::advice::ranking::Ranking;

/// A terminal that nobody watches, as under `docker run -it`, must not hold up the start for ever.
const FIRST_ANSWER_TIME: Duration = Duration::from_secs(60);
/// Once somebody is there.
const ANSWER_TIME: Duration = Duration::from_secs(1800);

/// It ends the command, and is no failure.
#[derive(Debug, derive_more::Display)]
#[display(
    "Nothing was downloaded. `cuesta plan` lists the models again, and `cuesta serve FILE` runs one of your own."
)]
pub struct Declined;

impl std::error::Error for Declined {}

/// The model to download. Where nobody answers, that is the starter.
pub fn choose(
    library: &Library,
    ranking: impl FnOnce() -> anyhow::Result<Ranking>,
) -> anyhow::Result<&'static CatalogEntry> {
    let starter = CatalogEntry::starter();
    if io::stdin().is_terminal() && io::stderr().is_terminal() {
        let ranking = ranking()?;
        writeln!(io::stderr(), "\nThere is no model on this PC yet. {}\n", ranking.table())?;
        if let Some((release, bytes)) = which_model(&ranking)? {
            where_to_keep(library.settings().home.root(), bytes)?;
            return Ok(release);
        }
    }
    tracing::info!("no MODEL given; using the starter, {} (`cuesta plan` ranks the others)", starter.repo);
    Ok(starter)
}

/// With the bytes of its download. `None` if nobody is there.
fn which_model(ranking: &Ranking) -> anyhow::Result<Option<(&'static CatalogEntry, u64)>> {
    let offered = ranking.recommended.as_deref().unwrap_or(CatalogEntry::starter().name);
    let question = format!("Which one? Give its number or name, Enter for {offered}, or no:");
    let mut time = FIRST_ANSWER_TIME;
    while let Some(answer) = ask(&question, time)? {
        let chosen = match answer.parse::<usize>() {
            Ok(number) => ranking.models.get(number.wrapping_sub(1)),
            Err(_) if answer.is_empty() => ranking.find(offered),
            Err(_) => CatalogEntry::find(&answer).and_then(|release| ranking.find(release.name)),
        };
        match chosen.and_then(|model| Some((CatalogEntry::find(&model.name)?, model.download_bytes))) {
            Some(chosen) => return Ok(Some(chosen)),
            None => writeln!(io::stderr(), "That is none of the {} models above.", ranking.models.len())?,
        }
        time = ANSWER_TIME;
    }
    if time == FIRST_ANSWER_TIME { Ok(None) } else { Err(Declined.into()) }
}

fn where_to_keep(default: &Path, bytes: u64) -> anyhow::Result<()> {
    let free = |folder: &Path| disk::free_bytes(folder).ok();
    let room = free(default).map_or(String::new(), |free| format!(" ({} free)", Size::Decimal(free)));
    let question = format!(
        "Where to keep its {}? Give a folder, Enter for {}{room}, or no:",
        Size::Decimal(bytes),
        default.display()
    );
    loop {
        let answer = ask(&question, ANSWER_TIME)?.ok_or(Declined)?;
        let folder = if answer.is_empty() { default.into() } else { own_folder_in(&answer) };
        let problem = match free(&folder).filter(|&free| free < bytes) {
            _ if !answer.is_empty() && !folder.is_absolute() => "Give the folder's whole path".into(),
            Some(free) => format!("That disk has only {} free", Size::Decimal(free)),
            None if answer.is_empty() => return Ok(()),
            None => match HubSettings::keep_models_in(&folder) {
                Ok(()) => return Ok(writeln!(io::stderr(), "Models are kept in {} from now on.", folder.display())?),
                Err(error) => format!("That folder cannot be used: {error}"),
            },
        };
        writeln!(io::stderr(), "{problem}.")?;
    }
}

/// A folder of our own, so that our files never mix with the user's.
fn own_folder_in(answer: &str) -> PathBuf {
    // A terminal quotes the name of a folder that is dropped on it. `D:` alone would be that drive's working folder.
    let text = answer.trim_matches(['"', '\'']);
    let path = PathBuf::from(if text.ends_with(':') { format!("{text}\\") } else { text.into() });
    let path =
        path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or(path.clone(), |(rest, user)| user.join(rest));
    if path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("cuesta")) { path } else { path.join("cuesta") }
}

/// A yes is an empty answer, and a no or the end of the input is [`Declined`]. `None` if nothing is typed in time.
fn ask(question: &str, time: Duration) -> anyhow::Result<Option<String>> {
    write!(io::stderr(), "{question} ")?;
    if !console::input_comes_within(time) {
        writeln!(io::stderr())?;
        return Ok(None);
    }
    let mut line = String::new();
    let has_ended = io::stdin().read_line(&mut line)? == 0;
    match &*line.trim().to_lowercase() {
        "" if has_ended => Err(Declined.into()),
        "n" | "no" | "q" | "quit" | "exit" => Err(Declined.into()),
        "y" | "yes" => Ok(Some(String::new())),
        _ => Ok(Some(line.trim().into())),
    }
}
