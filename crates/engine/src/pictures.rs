//! A prompt's pictures: the ids that stand for them, and handing each to the backend just before it is read.

mod resize;

use std::sync::Arc;

use cuesta_conversations::Fingerprint;
use cuesta_model::{Backend, ResizedPicture, StepError, Tower};
use cuesta_picture::Picture;

use crate::EngineError;

/// A picture, and the run of pad tokens in the prompt that it replaces: one for each of its grid's.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct PlacedPicture {
    pub start: usize,
    pub picture: Picture,
}

/// Replaces pad tokens by ids that depend on the picture and on the tower.
pub(crate) struct Namer(Option<(Arc<Tower>, u128)>);

impl Namer {
    pub fn new(backend: &dyn Backend) -> Self {
        Self(backend.tower().map(|tower| (tower.clone(), Fingerprint::without_weights(&tower.file).of_files)))
    }

    pub fn name(&self, prompt: &mut [u32], pictures: &[PlacedPicture]) -> Result<(), EngineError> {
        let invalid = |problem| EngineError::Invalid { field: "pictures", problem };
        for (index, PlacedPicture { start, picture }) in pictures.iter().enumerate() {
            let (tower, weights) =
                self.0.as_ref().ok_or_else(|| invalid(format!("cannot be read: {}", StepError::no_tower())))?;
            let grid = tower.rules.grid(picture.size().0, picture.size().1);
            let next = pictures.get(index + 1).map_or(prompt.len(), |next| next.start);
            let own = prompt.get_mut(*start..next).ok_or_else(|| invalid("must lie in the prompt, in order".into()))?;
            let (found, needed) = (own.iter().take_while(|&&pad| pad == own[0]).count(), grid.tokens());
            if found != needed {
                return Err(invalid(format!(
                    "has one at token {start} that needs {needed} pads, and there are {found}"
                )));
            }
            let mut name = picture.id();
            name.iter_mut().zip(weights.to_le_bytes().iter().cycle()).for_each(|(byte, other)| *byte ^= other);
            own.iter_mut().zip(grid.ids(name)).for_each(|(pad, id)| *pad = id);
        }
        Ok(())
    }
}

/// How far the backend has come with one prompt's pictures.
#[derive(Default)]
pub(crate) struct Viewing {
    done: usize,
    current: Option<ResizedPicture>,
}

impl Viewing {
    /// Works a while on the next picture among the prompt's tokens up to `end` that the sequence has yet to read. Says
    /// whether there was one.
    pub fn advance(
        &mut self,
        backend: &mut dyn Backend,
        sequence: usize,
        (prompt, pictures): (&[u32], &[PlacedPicture]),
        end: usize,
    ) -> Result<bool, StepError> {
        while let Some(PlacedPicture { start, picture }) = pictures.get(self.done).filter(|next| next.start < end) {
            let (rules, (width, height)) = (backend.tower().ok_or_else(StepError::no_tower)?.rules, picture.size());
            let grid = rules.grid(width, height);
            if start + grid.tokens() <= backend.tokens(sequence).len() {
                self.done += 1;
                continue;
            }
            let resized = match self.current.take() {
                Some(resized) => resized,
                None => {
                    let pixels = picture.pixels().map_err(|error| StepError::Refused(format!("a picture {error}")))?;
                    let size = [grid.columns, grid.rows].map(|tokens| tokens * rules.token_side as usize);
                    let rgb = resize::resize(pixels, [width as usize, height as usize], size);
                    ResizedPicture { start: *start, ids: prompt[*start..][..grid.tokens()].to_vec(), grid, rgb }
                }
            };
            match backend.encode(sequence, &resized)? {
                true => self.done += 1,
                false => self.current = Some(resized),
            }
            return Ok(true);
        }
        Ok(false)
    }
}
