//! The header of a model on the hub, from range requests. Nothing is stored.

use std::io;
use std::path::Path;

use cuesta_formats::{Gguf, Header, Problem, RemoteFile};

use crate::client::HubClient;
use crate::listing::{ListedFile, Selection};
use crate::store::Snapshot;
use crate::{Error, Quant, import};

/// Far above any published config.json.
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// For a checkpoint, the header that its import with `quant` would have.
pub(crate) fn header(
    client: &HubClient,
    snapshot: &Snapshot,
    model: &Selection,
    quant: Quant,
) -> Result<Header, Error> {
    let open = |entry: &ListedFile| {
        let (client, repo, commit, file) =
            (client.clone(), snapshot.repo.clone(), snapshot.commit.clone(), entry.clone());
        let read_at = move |offset, out: &mut [u8]| client.read_at(&repo, &commit, &file, offset, out);
        RemoteFile {
            bytes: entry.bytes,
            read_at: Box::new(move |offset, out| read_at(offset, out).map_err(io::Error::other)),
        }
    };
    let place = |entry: &ListedFile| Path::new(&snapshot.repo).join(&entry.path);
    if model.is_checkpoint {
        let (entry, mut config) = (&model.files[0], vec![0; model.files[0].bytes.min(MAX_CONFIG_BYTES) as usize]);
        client.read_at(&snapshot.repo, &snapshot.commit, entry, 0, &mut config)?;
        let weights = model.files.iter().filter(|entry| entry.path.ends_with(".safetensors"));
        return import::remote_header(&place(entry), &config, weights.map(|entry| (place(entry), open(entry))), quant);
    }
    let shard = |path: &Path| {
        model.files.iter().find(|entry| place(entry) == path).map(open).ok_or_else(|| io::ErrorKind::NotFound.into())
    };
    Gguf::remote_header(&place(&model.files[0]), shard).map_err(|error| match error.problem {
        // Their usual advice is to download the file again.
        Problem::Cut(cause) | Problem::Damaged(cause) => {
            Error::Hub(format!("{} is damaged on the hub: {cause}", error.path.display()))
        }
        problem => Error::Gguf(cuesta_formats::Error { problem, ..error }),
    })
}
