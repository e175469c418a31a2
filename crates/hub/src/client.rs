//! The hub's HTTP interface: listings and byte ranges.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cuesta_formats::quoted;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::ConfigBuilder;
use ureq::http::{Response, Uri};
use ureq::tls::TlsConfig;
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, Proxy};

use crate::listing::{ListedFile, is_hex};
use crate::{Error, HubName, HubSettings, certificates};

const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'/');
const MAX_REDIRECTS: usize = 10;
/// The pause doubles up to 64 times the first, so by default these take 7.5 s and about 10 minutes.
const BRIEF_RETRIES: u32 = 4;
const LONG_RETRIES: u32 = 24;
const MAX_DOUBLINGS: u32 = 6;
/// For rate limits, in all since the last progress. The hub counts in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(30 * 60);
const MAX_PAGES: usize = 100;
const MAX_PAGE_BYTES: u64 = 64 << 20;

/// Which failures are worth minutes of waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RetryPolicy {
    /// None, as an earlier download can be used.
    Brief,
    /// A rate limit. Any other failure before the first byte is likely a wrong setting.
    ForLimits,
    Long,
}

#[derive(Clone)]
pub(crate) struct HubClient {
    agent: Agent,
    settings: HubSettings,
    endpoint: String,
    origin: UrlOrigin,
}

/// Scheme, host and port: what must match for the token to be sent.
#[derive(Clone, PartialEq)]
struct UrlOrigin {
    secure: bool,
    host: String,
    port: u16,
}

impl UrlOrigin {
    fn of(url: &str) -> Option<UrlOrigin> {
        let uri: Uri = url.parse().ok()?;
        let secure = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let port = uri.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Some(UrlOrigin { secure, host: uri.host()?.to_ascii_lowercase(), port })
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

impl HubClient {
    pub fn new(settings: &HubSettings) -> Result<HubClient, Error> {
        let endpoint = settings.endpoint.trim_end_matches('/');
        let origin = UrlOrigin::of(endpoint)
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
        Ok(HubClient {
            agent: config.build().new_agent(),
            settings: settings.clone(),
            endpoint: endpoint.into(),
            origin,
        })
    }

    /// The commit that `name` stands for, and its files.
    pub fn list(&self, name: &HubName, retry_policy: RetryPolicy) -> Result<(String, Vec<ListedFile>), Error> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let base = format!("{}/api/models/{}", self.endpoint, name.repo);
        let subject = format!("{} at {}", name.repo, name.revision);
        let revision = format!("{base}/revision/{}", name.revision.replace('/', "%2F"));
        let (Revision { sha: commit }, _) = self.json(&revision, &subject, retry_policy)?;
        if !is_hex(&commit, 40) {
            return Err(Error::Hub(format!("{} gave {} as a commit id", self.origin.host, quoted(&commit))));
        }
        let (mut files, mut query) = (Vec::new(), "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<TreeItem>, _) =
                self.json(&format!("{base}/tree/{commit}?{query}"), &subject, retry_policy)?;
            files.extend(page.into_iter().filter_map(TreeItem::into_entry));
            match next {
                Some(next) => query = next,
                None => return Ok((commit, files)),
            }
        }
        Err(Error::Hub(format!("the listing of {subject} has more than {MAX_PAGES} pages")))
    }

    /// Fills `out` from `offset` bytes into a file.
    pub fn read_at(
        &self,
        repo: &str,
        commit: &str,
        file: &ListedFile,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let Some(length) = out.len().checked_sub(1) else { return Ok(()) };
        self.retry(RetryPolicy::ForLimits, |_| {
            let (mut body, start) = self.read(repo, commit, file, offset, Some(offset + length as u64))?;
            let read =
                io::copy(&mut body.by_ref().take(offset - start), &mut io::sink()).and_then(|_| body.read_exact(out));
            read.map_err(|error| Error::Network(format!("reading the header of {} stopped: {error}", file.path)))
        })
    }

    /// A file's bytes from `offset` to `last` or its end, and the offset at which they really start: 0 if the server
    /// ignores ranges.
    pub fn read(
        &self,
        repo: &str,
        commit: &str,
        file: &ListedFile,
        offset: u64,
        last: Option<u64>,
    ) -> Result<(impl Read + use<>, u64), Error> {
        let url =
            format!("{}/{repo}/resolve/{commit}/{}", self.endpoint, utf8_percent_encode(&file.path, ESCAPED_IN_PATH));
        let range =
            last.map(|last| format!("bytes={offset}-{last}")).or((offset > 0).then(|| format!("bytes={offset}-")));
        let response = self.get(url, range.as_deref(), &format!("{repo}/{}", file.path))?;
        let range_start = header(&response, "content-range")
            .and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse::<u64>().ok());
        let length = header(&response, "content-length").and_then(|length| length.parse::<u64>().ok());
        let is_page =
            header(&response, "content-type").is_some_and(|kind| kind.to_lowercase().starts_with("text/html"));
        match (response.status().as_u16(), range_start) {
            // A sign-in page or a proxy's error must not take the place of what has been downloaded.
            (200, _) if length.map_or(is_page, |length| length != file.bytes) => {
                Err(Error::Network(format!("{} sent a web page or another file for {}", self.origin.host, file.path)))
            }
            (200, _) => Ok((response.into_body().into_reader(), 0)),
            (206, Some(start)) if start == offset => Ok((response.into_body().into_reader(), offset)),
            _ => Err(Error::Hub(format!("{} sent another part of {} than was asked for", self.origin.host, file.path))),
        }
    }

    /// Repeats `attempt` after network errors. An attempt that sets its flag got further, so the count starts again.
    pub fn retry<T>(
        &self,
        mut retry_policy: RetryPolicy,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mut retries, mut waited) = (0, Duration::ZERO);
        loop {
            let mut advanced = false;
            let result = attempt(&mut advanced);
            if advanced {
                (retries, waited, retry_policy) = (0, Duration::ZERO, RetryPolicy::Long);
            }
            let (cause, asked, may_wait, fix) = match result {
                Err(Error::Network(cause)) => {
                    (cause, None, retry_policy == RetryPolicy::Long, "check the network, HTTPS_PROXY and HF_ENDPOINT")
                }
                Err(Error::Limited { cause, wait }) => {
                    (cause, wait, retry_policy != RetryPolicy::Brief, "wait a while")
                }
                result => return result,
            };
            let backoff = self.settings.retry_pause * (1 << retries.min(MAX_DOUBLINGS));
            let pause = backoff.max(asked.unwrap_or_default());
            waited = waited.saturating_add(pause);
            let is_over = match may_wait {
                true => retries >= LONG_RETRIES || waited > LONGEST_WAIT,
                false => retries >= BRIEF_RETRIES || pause > backoff,
            };
            if is_over {
                return Err(Error::Network(format!("{cause}; {fix}, then run this again to resume")));
            }
            tracing::warn!("{cause}; trying again in {pause:?}");
            std::thread::sleep(pause);
            retries += 1;
        }
    }

    /// One page of JSON, and the query of the next page.
    fn json<T: DeserializeOwned>(
        &self,
        url: &str,
        subject: &str,
        retry_policy: RetryPolicy,
    ) -> Result<(T, Option<String>), Error> {
        let host = &self.origin.host;
        self.retry(retry_policy, |_| {
            let response = self.get(url.to_owned(), None, subject)?;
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
    fn get(&self, mut url: String, range: Option<&str>, subject: &str) -> Result<Response<Body>, Error> {
        for _ in 0..=MAX_REDIRECTS {
            let origin =
                UrlOrigin::of(&url).filter(|origin| origin.secure || !self.origin.secure).ok_or_else(|| {
                    Error::Hub(format!("{} redirects {subject} to an insecure or invalid address", self.origin.host))
                })?;
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = self.settings.token.as_ref().filter(|_| origin == self.origin) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call().map_err(|error| transport_error(&origin.host, error))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200..300, _) => return Ok(response),
                (300..400, Some(location)) => url = resolve_redirect(&url, location),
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
        let wait = asked_wait(header(response, "retry-after"), header(response, "ratelimit"), SystemTime::now());
        let asks = wait.map_or(String::new(), |wait| format!(", and asks for a wait of {} s", wait.as_secs()));
        match response.status().as_u16() {
            429 if self.settings.token.is_none() => {
                Error::Limited { cause: format!("{answer}{asks} (with HF_TOKEN set, its limit is higher)"), wait }
            }
            status @ (429 | 503) if status == 429 || wait.is_some() => Error::Limited { cause: answer + &asks, wait },
            401 | 403 | 404 => Error::Hub(format!("{answer}; {access}")),
            408 | 500.. => Error::Network(answer),
            _ => Error::Hub(answer),
        }
    }
}

/// The longer of `Retry-After`, as seconds or a date, and the time left in a window, as in `RateLimit: "api";r=0;t=55`.
fn asked_wait(retry_after: Option<&str>, rate_limit: Option<&str>, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date: &str| httpdate::parse_http_date(date.trim()).ok()?.duration_since(now).ok();
    let parameters = rate_limit.unwrap_or_default().split([';', ',']);
    let windows = parameters.filter_map(|parameter| seconds(parameter.trim().strip_prefix("t=")?));
    windows.chain(retry_after.and_then(|text| seconds(text).or_else(|| until(text)))).max()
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
pub fn resolve_redirect(base: &str, location: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{}{location}", rest.split('/').next().unwrap_or(rest))
    } else if location.split(['/', '?']).next().is_some_and(|first| first.contains(':')) {
        location.to_owned()
    } else {
        format!("{scheme}://{}/{location}", rest.rsplit_once('/').map_or(rest, |(folder, _)| folder))
    }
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
    fn into_entry(self) -> Option<ListedFile> {
        // A gated repository shows asterisks in place of its hashes.
        let (bytes, digest) = match self.lfs {
            Some(LargeFile { oid, size }) => (size, Some(oid).filter(|oid| is_hex(oid, 64))),
            None => (self.size, self.oid.filter(|oid| is_hex(oid, 40))),
        };
        (self.kind == "file").then_some(ListedFile { path: self.path, bytes, digest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_from_either_header() {
        let wait = |after, limit| asked_wait(after, limit, SystemTime::UNIX_EPOCH).map(|wait| wait.as_secs());
        assert_eq!(wait(Some("20"), None), Some(20));
        assert_eq!(wait(Some("Thu, 01 Jan 1970 00:01:00 GMT"), None), Some(60));
        assert_eq!(wait(Some("20"), Some(r#""resolvers";r=0;t=55"#)), Some(55));
        assert_eq!(wait(Some("soon"), Some("t=-1")), None);
    }

    #[test]
    fn locations_resolve_against_their_page() {
        let at = |location| resolve_redirect("https://hub.test:8/a/b?c=/d", location);
        assert_eq!(at("/x?u=http://y"), "https://hub.test:8/x?u=http://y");
        assert_eq!(at("x?u=http://y"), "https://hub.test:8/a/x?u=http://y");
        assert_eq!(at("//cdn.test/x"), "https://cdn.test/x");
        assert_eq!(at("http://cdn.test/x"), "http://cdn.test/x");
    }
}
