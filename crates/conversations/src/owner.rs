//! Whose a conversation is. API keys share no reuse, or one could confirm another's prompt by what is cached.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The API key of a request or a slot action. The default is for a server without keys.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    digest: Option<[u8; 32]>,
    is_first: bool,
}

impl Owner {
    /// The server's first key also gets what was stored without a key.
    pub fn of_key(key: &str, is_first: bool) -> Self {
        Self { digest: Some(Sha256::digest(key).into()), is_first }
    }
}

/// A weak key could be guessed from its digest, so no log gets that.
impl fmt::Debug for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.digest.is_some() { "an API key" } else { "no API key" })
    }
}
