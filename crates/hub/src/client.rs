//! The hub's HTTP interface: listings and byte ranges.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use cuesta_formats::quoted;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::ConfigBuilder;
use ureq::http::{Response, Uri};
use ureq::tls::TlsConfig;
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, Proxy};

use crate::certificates;
use crate::listing::Entry;
use crate::{Error, HubName, Settings};

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;
const MAX_PAGES: usize = 100;
const MAX_PAGE_BYTES: u64 = 64 << 20;

pub(crate) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    endpoint: &'a str,
    origin: Origin,
}

/// Scheme, host and port: what must match for the token to be sent.
#[derive(PartialEq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Origin> {
        let uri: Uri = url.parse().ok()?;
        let secure = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let port = uri.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Some(Origin { secure, host: uri.host()?.to_ascii_lowercase(), port })
    }
}

/// The settings of a client that checks certificates, and leaves statuses and redirects to its caller.
pub fn web_client() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far sooner than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(certificates::trusted()).unversioned_rustls_crypto_provider(provider);
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("cuesta/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Result<Client<'a>, Error> {
        let endpoint = settings.endpoint.trim_end_matches('/');
        let origin = Origin::of(endpoint)
            .ok_or_else(|| Error::Setting("HF_ENDPOINT must be an address such as https://huggingface.co".into()))?;
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Setting("HF_TOKEN or the token file holds more than a token; copy it again".into()));
        }
        let connect = Some(settings.timeout.min(Duration::from_secs(15)));
        let config = web_client()
            .proxy(settings.system_proxy.then(Proxy::try_from_env).flatten())
            .timeout_resolve(connect)
            .timeout_connect(connect)
            .timeout_recv_response(Some(settings.timeout))
            .timeout_per_read(Some(settings.timeout))
            .timeout_per_write(Some(settings.timeout));
        Ok(Client { agent: config.build().new_agent(), settings, endpoint, origin })
    }

    /// The commit that `name` stands for, and its files.
    pub fn list(&self, name: &HubName) -> Result<(String, Vec<Entry>), Error> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let base = format!("{}/api/models/{}", self.endpoint, name.repo);
        let subject = format!("{} at {}", name.repo, name.revision);
        let revision = format!("{base}/revision/{}", name.revision.replace('/', "%2F"));
        let (Revision { sha: commit }, _) = self.json(&revision, &subject)?;
        if !is_hex(&commit, 40) {
            return Err(Error::Hub(format!("{} gave {} as a commit id", self.origin.host, quoted(&commit))));
        }
        let (mut files, mut query) = (Vec::new(), "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<TreeItem>, _) = self.json(&format!("{base}/tree/{commit}?{query}"), &subject)?;
            files.extend(page.into_iter().filter_map(TreeItem::into_entry));
            match next {
                Some(next) => query = next,
                None => return Ok((commit, files)),
            }
        }
        Err(Error::Hub(format!("the listing of {subject} has more than {MAX_PAGES} pages")))
    }

    /// A file's bytes from `offset` on, and the offset at which they really start: 0 if the server ignores ranges.
    pub fn read(&self, repo: &str, commit: &str, file: &Entry, offset: u64) -> Result<(impl Read + use<>, u64), Error> {
        let url = format!("{}/{repo}/resolve/{commit}/{}", self.endpoint, percent_encode(&file.path));
        let response = self.get(url, offset, &format!("{repo}/{}", file.path))?;
        let range_start = header(&response, "content-range")
            .and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse::<u64>().ok());
        match (response.status().as_u16(), range_start) {
            (200, _) => Ok((response.into_body().into_reader(), 0)),
            (206, Some(start)) if start == offset => Ok((response.into_body().into_reader(), offset)),
            _ => Err(Error::Hub(format!("{} sent another part of {} than was asked for", self.origin.host, file.path))),
        }
    }

    /// Repeats `attempt` after network errors. An attempt that sets its flag got further, so the count starts again.
    pub fn retry<T>(&self, mut attempt: impl FnMut(&mut bool) -> Result<T, Error>) -> Result<T, Error> {
        let mut retries = 0;
        loop {
            let mut advanced = false;
            let result = attempt(&mut advanced);
            if advanced {
                retries = 0;
            }
            match result {
                Err(Error::Network(cause)) if retries < MAX_RETRIES => {
                    let pause = self.settings.retry_pause * (1 << retries);
                    tracing::warn!("{cause}; trying again in {pause:?}");
                    std::thread::sleep(pause);
                    retries += 1;
                }
                Err(Error::Network(cause)) => {
                    let fix = "check the network, HTTPS_PROXY and HF_ENDPOINT, then run this again to resume";
                    return Err(Error::Network(format!("{cause}; {fix}")));
                }
                result => return result,
            }
        }
    }

    /// One page of JSON, and the query of the next page.
    fn json<T: DeserializeOwned>(&self, url: &str, subject: &str) -> Result<(T, Option<String>), Error> {
        let host = &self.origin.host;
        self.retry(|_| {
            let response = self.get(url.to_owned(), 0, subject)?;
            // Only the query is kept, as a mirror's links may name the hub behind it.
            let next = header(&response, "link")
                .and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")))
                .and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
            let body = response.into_body().into_with_config().limit(MAX_PAGE_BYTES).read_to_vec();
            let page = serde_json::from_slice(&body.map_err(|error| transport_error(host, error))?).map_err(|_| {
                Error::Hub(format!(
                    "{host} did not answer like a model hub; check HF_ENDPOINT, or sign in to the network"
                ))
            })?;
            Ok((page, next))
        })
    }

    /// Follows redirects here, so that the token goes to the endpoint's origin and nowhere else.
    fn get(&self, mut url: String, offset: u64, subject: &str) -> Result<Response<Body>, Error> {
        for _ in 0..=MAX_REDIRECTS {
            let origin = Origin::of(&url).filter(|origin| origin.secure || !self.origin.secure).ok_or_else(|| {
                Error::Hub(format!("{} redirects {subject} to an insecure or invalid address", self.origin.host))
            })?;
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = self.settings.token.as_ref().filter(|_| origin == self.origin) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|error| transport_error(&origin.host, error))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200..300, _) => return Ok(response),
                (300..400, Some(location)) => url = resolve(&url, location),
                _ => return Err(self.refusal(&origin.host, &response, subject)),
            }
        }
        Err(Error::Hub(format!("{} redirects {subject} more than {MAX_REDIRECTS} times", self.origin.host)))
    }

    fn refusal(&self, host: &str, response: &Response<Body>, subject: &str) -> Error {
        let said = header(response, "x-error-message").map(|text| format!(" {}", quoted(text))).unwrap_or_default();
        let answer = format!("{host} answered {}{said} for {subject}", response.status());
        let access = match self.settings.token {
            Some(_) => "check the name, and that your token is valid and has access to it",
            None => "check the name; a private or gated model needs HF_TOKEN",
        };
        match response.status().as_u16() {
            401 | 403 | 404 => Error::Hub(format!("{answer}; {access}")),
            408 | 429 | 500.. => Error::Network(answer),
            _ => Error::Hub(answer),
        }
    }
}

fn transport_error(host: &str, error: ureq::Error) -> Error {
    let cause = format!("cannot reach {host}: {error}");
    if cause.contains("certificate") {
        Error::Hub(format!("{cause}; add the issuer to the system's certificates, or name it in SSL_CERT_FILE"))
    } else {
        Error::Network(cause)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The address that `location` means on the page `base`.
fn resolve(base: &str, location: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{}{location}", rest.split('/').next().unwrap_or(rest))
    } else if location.split(['/', '?']).next().is_some_and(|first| first.ends_with(':')) {
        location.to_owned()
    } else {
        format!("{scheme}://{}/{location}", rest.rsplit_once('/').map_or(rest, |(folder, _)| folder))
    }
}

fn percent_encode(path: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~/".contains(&byte);
    path.bytes().map(|byte| if plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") }).collect()
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[derive(Deserialize)]
struct TreeItem {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
    size: u64,
}

impl TreeItem {
    fn into_entry(self) -> Option<Entry> {
        // A gated repository shows asterisks in place of its hashes.
        let (bytes, digest) = match self.lfs {
            Some(LargeFile { oid, size }) => (size, Some(oid).filter(|oid| is_hex(oid, 64))),
            None => (self.size, self.oid.filter(|oid| is_hex(oid, 40))),
        };
        (self.kind == "file").then_some(Entry { path: self.path, bytes, digest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_against_their_page() {
        let at = |location| resolve("https://hub.test:8/a/b?c=/d", location);
        assert_eq!(at("/x?u=http://y"), "https://hub.test:8/x?u=http://y");
        assert_eq!(at("x?u=http://y"), "https://hub.test:8/a/x?u=http://y");
        assert_eq!(at("//cdn.test/x"), "https://cdn.test/x");
        assert_eq!(at("http://cdn.test/x"), "http://cdn.test/x");
    }
}
