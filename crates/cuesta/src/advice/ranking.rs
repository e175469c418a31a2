//! The known models in the order in which they suit a PC.

use std::fmt::Write;

use cuesta_formats::Header;
use cuesta_hub::{CatalogEntry, FileRole, Keeper, Library, LocalModel, Name, RELEASES};
use cuesta_system::{Size, disk};
use serde::Serialize;

use super::layouts;
use super::outlook::{Outlook, Verdict, default_sidecars};
use super::pc::Pc;
use crate::models::inventory;

pub const UNTRIED: &str = "No published Qwen weights have been tried with cuesta yet, only small and synthetic ones.";

#[derive(Serialize)]
pub struct Candidate {
    pub name: String,
    #[serde(skip)]
    pub source: Name,
    /// With its sidecars, or 0 if it is here.
    pub download_bytes: u64,
    /// Who has it on this machine.
    pub kept_by: Option<Keeper>,
    #[serde(flatten)]
    pub outlook: Outlook,
}

#[derive(Serialize)]
pub struct Ranking {
    pub device: String,
    pub ram_limit_bytes: Option<u64>,
    /// Unknown for a PC that the flags describe.
    pub free_disk_bytes: Option<u64>,
    pub recommended: Option<String>,
    /// Those that run well in the order of preference, tight downloads and the starter last; then the others, the
    /// fastest first.
    pub models: Vec<Candidate>,
}

struct Entrant {
    name: String,
    source: Name,
    release: Option<&'static CatalogEntry>,
    kept_by: Option<Keeper>,
    header: Header,
}

impl Entrant {
    fn local((LocalModel { name, source, release, keeper, .. }, header): (LocalModel, Header)) -> Entrant {
        Entrant { name, source, release, kept_by: Some(keeper), header }
    }
}

impl Ranking {
    /// Of the catalog's models, and the others on this machine that load.
    pub fn of_all(pc: &Pc, library: &Library, wanted: &[FileRole]) -> anyhow::Result<Ranking> {
        let (mut known, others): (Vec<_>, Vec<_>) =
            inventory::runnable(library).into_iter().map(Entrant::local).partition(|own| own.release.is_some());
        let entrant = |release: &'static CatalogEntry| {
            known.extract_if(.., |own| own.release == Some(release)).next().or_else(|| {
                let (name, source) = (release.name.into(), Name::Hub(release.into()));
                Some(Entrant { name, source, release: Some(release), kept_by: None, header: layouts::header(release)? })
            })
        };
        let (mut entrants, starter): (Vec<_>, Vec<_>) =
            RELEASES.iter().filter_map(entrant).partition(|own| own.release != Some(CatalogEntry::starter()));
        entrants.extend(others.into_iter().chain(starter));
        let free_disk_bytes = disk::free_bytes(library.settings().home.root()).ok().filter(|_| !pc.is_described());
        Ranking::new(pc, entrants, wanted, free_disk_bytes)
    }

    /// `models` are in the order of preference.
    pub fn of_local(pc: &Pc, models: Vec<(LocalModel, Header)>, wanted: &[FileRole]) -> anyhow::Result<Ranking> {
        Ranking::new(pc, models.into_iter().map(Entrant::local).collect(), wanted, None)
    }

    fn new(
        pc: &Pc,
        entrants: Vec<Entrant>,
        wanted: &[FileRole],
        free_disk_bytes: Option<u64>,
    ) -> anyhow::Result<Ranking> {
        let (mut models, mut machine, mut failure) = (Vec::new(), None, None);
        for Entrant { name, source, release, kept_by, header } in entrants {
            let (plan, outlook) = match Outlook::foresee(pc, &header, release, wanted) {
                Ok(foreseen) => foreseen,
                Err(error) => {
                    tracing::warn!("leaving out {name}: {error}");
                    failure = Some(error);
                    continue;
                }
            };
            machine.get_or_insert((plan.device, plan.ram_total));
            let sidecars = default_sidecars(release, wanted);
            let absent = release.into_iter().chain(sidecars).filter(|_| kept_by.is_none());
            models.push(Candidate {
                name,
                source,
                download_bytes: absent.map(|file| file.bytes).sum(),
                kept_by,
                outlook,
            });
        }
        let Some((device, ram_limit_bytes)) = machine else {
            return Err(failure.map_or_else(|| anyhow::anyhow!("there is no model to choose from"), Into::into));
        };
        models.sort_by_key(|Candidate { name, outlook, kept_by, .. }| match outlook.decode_tokens_per_second {
            Some([low, _]) if outlook.verdict != Verdict::RunsWell => {
                (outlook.verdict, false, false, (-1e6 * low) as i64)
            }
            _ => (outlook.verdict, name == CatalogEntry::starter().name, outlook.is_tight && kept_by.is_none(), 0),
        });
        let mut ranking = Ranking { device, ram_limit_bytes, free_disk_bytes, recommended: None, models };
        let best =
            ranking.models.iter().find(|own| own.outlook.verdict != Verdict::DoesNotFit && ranking.has_room_for(own));
        ranking.recommended = best.map(|best| best.name.clone());
        Ok(ranking)
    }

    pub fn has_room_for(&self, model: &Candidate) -> bool {
        self.free_disk_bytes.is_none_or(|free| model.download_bytes <= free)
    }

    pub fn find(&self, name: &str) -> Option<&Candidate> {
        self.models.iter().find(|model| model.name == name)
    }

    /// A numbered table, between the PC and what the figures are.
    pub fn table(&self) -> String {
        let ram =
            self.ram_limit_bytes.map_or(String::new(), |bytes| format!(", with {} of free RAM", Size::Gib(bytes)));
        let width = self.models.iter().map(|model| model.name.chars().count()).max().unwrap_or(0);
        let mut text =
            format!("On {}{ram}:\n\n    {:width$}  DOWNLOAD  ESTIMATED TOK/S  VERDICT\n", self.device, "MODEL");
        for (number, model) in (1..).zip(&self.models) {
            let Candidate { name, outlook, .. } = model;
            let size = model.kept_by.map_or(Size::Decimal(model.download_bytes).to_string(), |_| "none".into());
            let note = match self.has_room_for(model) {
                true if self.recommended.as_ref() == Some(name) => "; recommended",
                true if outlook.is_tight => ", with little memory to spare",
                true => "",
                false => "; too large for the free disk",
            };
            let speed = outlook.speed().unwrap_or_default();
            let _ = writeln!(text, "{number:>2}  {name:width$}  {size:>8}  {speed:>15}  {}{note}", outlook.verdict);
        }
        let basis = self.models.first().map_or("", |model| &model.outlook.estimate_basis);
        text + &format!("\nThe speeds are estimates for {basis}.\n{UNTRIED}")
    }
}
