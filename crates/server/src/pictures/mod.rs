//! From the part of a message that holds a picture to a checked [`Picture`], and its place among a prompt's tokens.

mod source;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use cuesta_engine::{Owner, PictureRules, PlacedPicture};
use cuesta_picture::{Picture, PictureError};

pub use self::source::PictureSources;
use self::source::{FETCH_DEADLINE, Fetched};
use crate::error::Refusal;
use crate::exchange::Call;
use crate::field::Field;

/// In one request, its history included.
pub(crate) const MOST_PICTURES: usize = 4096;
/// At 100 bytes each.
const MOST_VERDICTS: usize = 16 * MOST_PICTURES;
const NO_TOWER: &str = "is a picture, but this model has no vision tower; put its mmproj file beside it or give \
                        --mmproj, or send text only";

type Verdict = Result<(), PictureError>;

/// What the server remembers of pictures, as a conversation brings all of its own again with every turn.
#[derive(Default)]
pub(crate) struct Gallery {
    /// Whether the file with this id decodes. By owner, or the time of a check would tell what another has sent.
    verdicts: Mutex<HashMap<(Owner, [u8; 32]), Verdict>>,
    fetched: Fetched,
    decoded: AtomicU64,
}

impl Gallery {
    /// Decodes a picture the first time that it is seen, so that the engine gets no damaged one.
    fn check(&self, picture: &Picture, owner: Owner) -> Verdict {
        let verdicts = || self.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(verdict) = verdicts().get(&(owner, picture.id())) {
            return verdict.clone();
        }
        self.decoded.fetch_add(1, Ordering::Relaxed);
        let verdict = picture.pixels().map(drop);
        let mut verdicts = verdicts();
        if verdicts.len() == MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert((owner, picture.id()), verdict.clone());
        verdict
    }

    /// Pictures that have been decoded to check them.
    pub fn decoded(&self) -> u64 {
        self.decoded.load(Ordering::Relaxed)
    }
}

/// What one request's pictures have taken so far.
#[derive(Default)]
pub(crate) struct Tally {
    pictures: Cell<usize>,
    tokens: Cell<usize>,
    /// For all that it fetches.
    deadline: Cell<Option<Instant>>,
}

impl Tally {
    /// Counts a part that holds a picture.
    pub fn count(&self, part: &Field<'_>) -> Result<(), Refusal> {
        match self.pictures.replace(self.pictures.get() + 1) {
            ..MOST_PICTURES => Ok(()),
            _ => Err(part.invalid(format!("is over the limit of {MOST_PICTURES} pictures in a request"))),
        }
    }
}

/// The picture in a part of any protocol. The error continues a sentence that begins with the part. An address in a
/// message that `is_new` is read anew; in older ones it means what it meant then.
pub(crate) fn read(call: &Call, part: &Field<'_>, is_new: bool) -> Result<Picture, String> {
    let (gallery, tally, part) = (&call.app.gallery, &call.tally, part.value);
    let rules = call.model.pictures.ok_or(NO_TOWER)?;
    let places = [&part["image_url"]["url"], &part["image_url"], &part["source"]["url"], &part["source"]["data"]];
    let address = places.into_iter().chain([&part["data"]]).find_map(|place| place.as_str());
    let address = address.ok_or("holds no picture; send its bytes in base64, as no uploaded file is stored")?;
    let picture = source::inline(address).unwrap_or_else(|| {
        let deadline = tally.deadline.get().unwrap_or_else(|| Instant::now() + FETCH_DEADLINE);
        tally.deadline.set(Some(deadline));
        gallery.fetched.get(call.owner, address, is_new, || call.app.settings.picture_sources.read(address, deadline))
    })?;
    // Past the context the request is refused anyway, and small files can take long to decode.
    let before = tally.tokens.replace(tally.tokens.get() + tokens(&rules, &picture));
    if before < call.model.engine.limits().context {
        gallery.check(&picture, call.owner).map_err(|error| error.to_string())?;
    }
    Ok(picture)
}

fn tokens(rules: &PictureRules, picture: &Picture) -> usize {
    let (width, height) = picture.size();
    rules.grid(width, height).tokens()
}

/// Repeats each `pad` of a prompt once for each token of its picture.
pub(crate) fn place(
    prompt: &mut Vec<u32>,
    pad: u32,
    pictures: Vec<Picture>,
    rules: &PictureRules,
) -> Vec<PlacedPicture> {
    let (mut pictures, mut placed) = (pictures.into_iter(), Vec::new());
    for text in std::mem::take(prompt).split(|&token| token == pad) {
        prompt.extend(text);
        if let Some(picture) = pictures.next() {
            let start = prompt.len();
            prompt.resize(start + tokens(rules, &picture), pad);
            placed.push(PlacedPicture { start, picture });
        }
    }
    placed
}
