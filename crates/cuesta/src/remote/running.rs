//! How a command finds the servers that run from this home folder: each holds a lock on a file with its address.
//!
//! Two more files have that one's name and another ending. In one the server lists its models' files. The other asks it
//! to stop, which so needs no key and no signal, and is open to just those who may write to the folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use cuesta_server::Stopper;
use cuesta_system::{Home, disk};
use parking_lot::Mutex;

/// It names the format.
const EXTENSION: &str = "address1";
const MODELS_EXTENSION: &str = "models1";
const STOP_EXTENSION: &str = "stop";
const POLL: Duration = Duration::from_millis(100);
/// For a server to see that it is asked to stop, and then to save its conversations and end.
const NOTICE_DEADLINE: Duration = Duration::from_secs(10);
const STOP_DEADLINE: Duration = Duration::from_secs(120);

/// This process's notice, and its models' files.
static OWN: Mutex<Option<(PathBuf, Vec<String>)>> = Mutex::new(None);

pub struct RunningServer {
    pub address: SocketAddr,
    notice: PathBuf,
}

/// Lasts until it is dropped, or the process ends.
pub struct Notice {
    path: PathBuf,
    _locked: File,
}

fn folder() -> io::Result<PathBuf> {
    Ok(Home::from_env()?.running())
}

/// The address at which this machine reaches a server that is bound to `address`.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::V4(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

/// Tells other commands where this server listens, and lets them stop it.
pub fn announce(address: SocketAddr, stopper: Stopper) -> Option<Notice> {
    let post = || {
        fs::create_dir_all(folder()?)?;
        servers();
        let path = folder()?.join(format!("{:016x}.{EXTENSION}", fastrand::u64(..)));
        // It gets its name once it is locked, or it would be cleared away. The lock is shared, as Windows lets nobody
        // read past any other, and is taken after the write, which it would refuse too.
        let aside = path.with_extension("part");
        let mut file = File::create_new(&aside)?;
        write!(file, "{}", reachable(address))?;
        file.try_lock_shared()?;
        fs::rename(aside, &path)?;
        *OWN.lock() = Some((path.clone(), Vec::new()));
        let request = path.with_extension(STOP_EXTENSION);
        thread::Builder::new().name("stop requests".into()).spawn(move || {
            while !request.exists() {
                thread::sleep(POLL);
            }
            // This tells the asker that it was heard.
            let _ = fs::remove_file(request);
            stopper.stop();
        })?;
        io::Result::Ok(Notice { path, _locked: file })
    };
    post().inspect_err(|error| tracing::info!("other commands will not find this server by themselves: {error}")).ok()
}

/// Notes that this server offers the model in this file.
pub fn note_model(path: &Path) {
    let mut own = OWN.lock();
    let Some((notice, models)) = own.as_mut() else { return };
    models.push(identity(path));
    let list = serde_json::json!(models).to_string();
    if let Err(error) = disk::replace(&notice.with_extension(MODELS_EXTENSION), list.as_bytes()) {
        tracing::info!("`cuesta rm` will not know that {} is in use: {error}", path.display());
    }
}

fn identity(path: &Path) -> String {
    path.canonicalize().as_deref().unwrap_or(path).to_string_lossy().into()
}

/// The servers that run, by port. It clears away the files of those that were killed.
pub fn servers() -> Vec<RunningServer> {
    let paths = folder().and_then(fs::read_dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let server = |notice: PathBuf| {
        let address = is_held(&notice).then(|| fs::read_to_string(&notice))?.ok()?.parse().ok()?;
        Some(RunningServer { address, notice })
    };
    let mut servers: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|ending| ending == EXTENSION)).filter_map(server).collect();
    servers.sort_by_key(|server| server.address.port());
    servers
}

fn is_held(notice: &Path) -> bool {
    let Ok(file) = File::open(notice) else { return false };
    let locked = file.try_lock();
    if locked.is_ok() {
        clear_away(notice);
    }
    matches!(locked, Err(TryLockError::WouldBlock))
}

fn clear_away(notice: &Path) {
    for extension in [STOP_EXTENSION, MODELS_EXTENSION, EXTENSION] {
        // The next look clears it away otherwise.
        let _ = fs::remove_file(notice.with_extension(extension));
    }
}

/// The address of the one server that runs, if any does.
pub fn only_url() -> anyhow::Result<Option<String>> {
    let servers = servers();
    ensure!(servers.len() < 2, several(&servers));
    Ok(servers.first().map(RunningServer::url))
}

pub fn several(servers: &[RunningServer]) -> String {
    let urls: Vec<_> = servers.iter().map(RunningServer::url).collect();
    format!("several servers are running; choose one with --url: {}", urls.join(", "))
}

impl RunningServer {
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Whether it offers the model whose first shard this is.
    pub fn serves(&self, path: &Path) -> bool {
        let list = fs::read(self.notice.with_extension(MODELS_EXTENSION)).unwrap_or_default();
        serde_json::from_slice::<Vec<String>>(&list).is_ok_and(|models| models.contains(&identity(path)))
    }

    /// Returns when it has ended.
    pub fn stop(&self) -> anyhow::Result<()> {
        let (request, url, start) = (self.notice.with_extension(STOP_EXTENSION), self.url(), Instant::now());
        File::create(&request).with_context(|| format!("cannot ask the server at {url} to stop"))?;
        while is_held(&self.notice) {
            if start.elapsed() > NOTICE_DEADLINE && fs::remove_file(&request).is_ok() {
                bail!("the server at {url} does not answer, as if suspended or of 0.1.0; press Ctrl-C in its window");
            }
            ensure!(
                start.elapsed() < STOP_DEADLINE,
                "the server at {url} is still stopping after {STOP_DEADLINE:?}; see its log"
            );
            thread::sleep(POLL / 4);
        }
        Ok(())
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        clear_away(&self.path);
    }
}
