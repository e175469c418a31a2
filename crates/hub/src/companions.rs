//! The draft layer and the vision encoder that go with a model on the hub.

use std::path::PathBuf;

use crate::listing::{self, Selection};
use crate::store::{Inventory, Located};
use crate::{Error, FileRole, Freshness, HubName, Keeper, Library, Name};

impl Library {
    /// Gets the file with this role for a model that is here, if one is published with it.
    pub fn companion(&self, model: &HubName, role: FileRole, freshness: Freshness) -> Result<Option<PathBuf>, Error> {
        let inventory = Inventory::take(self.settings());
        let name = match model.release {
            Some(release) => {
                // Any that the user already has will do.
                let fitting: Vec<_> = release.companions(role).map(HubName::from).collect();
                fitting.iter().find(|name| inventory.find(name).is_some()).or(fitting.first()).cloned()
            }
            None => beside(&inventory, model, role),
        };
        name.map(|name| self.get(&Name::Hub(name), None, freshness)).transpose()
    }
}

/// One in the model's own repository, in a place where a load looks for it.
fn beside(inventory: &Inventory<'_>, model: &HubName, role: FileRole) -> Option<HubName> {
    let Located { keeper: Keeper::Cuesta, folder, selection } = inventory.find(model)? else { return None };
    let snapshot = inventory.own.iter().find(|snapshot| snapshot.folder == folder)?;
    let folder_of = |set: &Selection| PathBuf::from(set.files[0].path.to_lowercase()).with_file_name("");
    let own = folder_of(&selection);
    let is_near = |folder: PathBuf| {
        own.ancestors().take(2).any(|near| folder == near || (role == FileRole::Draft && folder == near.join("mtp")))
    };
    let mut sets = listing::selections(&snapshot.files);
    sets.retain(|set| set.role() == Some(role) && is_near(folder_of(set)));
    // A coarse draft layer guesses as well as a fine one. Encoders are trained in 16 bits.
    let is_coarse_encoder =
        |set: &Selection| role == FileRole::Vision && !set.files[0].path.to_lowercase().contains("f16");
    let best = sets.iter().min_by_key(|set| (!snapshot.holds(set), is_coarse_encoder(set), set.bytes()))?;
    let is_for_a_gguf_model = selection.is_model() && !selection.is_checkpoint;
    is_for_a_gguf_model.then(|| HubName { selector: Some(best.files[0].path.clone()), ..model.clone() })
}
