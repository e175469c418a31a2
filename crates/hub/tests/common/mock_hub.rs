//! Serves files as the Hugging Face hub does, with faults on request.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

/// What goes wrong with one request for a file.
#[derive(Clone, Debug)]
pub enum Fault {
    CloseAfter(usize),
    /// Sends this many bytes, then nothing until the client leaves.
    StallAfter(usize),
    Status(u16),
    /// A status with these header lines, and a web page.
    Page(u16, &'static str),
    IgnoreRange,
    Corrupt,
    Redirect(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FileRequest {
    pub path: String,
    pub offset: usize,
    /// The end of a range that has one.
    pub last: Option<usize>,
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Used up in order, one for each request for a file.
    pub faults: VecDeque<Fault>,
    /// A status and body that answer every listing.
    pub listing_answer: Option<(u16, &'static str)>,
    /// The size that listings claim for every file.
    pub claimed_bytes: Option<u64>,
    pub requests: Vec<FileRequest>,
    pub listings: usize,
}

/// Every repository name leads to the same files. It also answers as an HTTP proxy to itself.
pub struct MockHub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl MockHub {
    pub fn start(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> MockHub {
        let files = files.into_iter().map(|(path, bytes)| (path.into(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = MockHub { address: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || serve(&stream, &state));
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The offsets at which files were asked for since the last call.
    pub fn take_offsets(&self) -> Vec<usize> {
        self.state().requests.drain(..).map(|request| request.offset).collect()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    stream.set_read_timeout(Some(Duration::from_secs(60))).ok()?;
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|x| !x.is_empty()).collect();
    if lines.first()?.starts_with("CONNECT") {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
        return serve(stream, state);
    }
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let target = lines[0].split(' ').nth(1)?;
    let mut state = state.lock().unwrap();
    let Some((_, file)) = target.split_once("/resolve/") else {
        let (status, headers, body) = list(&mut state, target);
        return respond(stream, status, &headers, body.as_bytes(), body.len());
    };

    let path = file.split_once('/')?.1.replace("%20", " ");
    let range = header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
    let (mut offset, mut last) = range.map_or((0, None), |(first, last)| (first.parse().unwrap(), last.parse().ok()));
    let (mut body, fault) = (state.files.get(&path)?.clone(), state.faults.pop_front());
    state.requests.push(FileRequest { path, offset, last, authorization: header("authorization").map(str::to_owned) });
    drop(state);
    let mut sent = usize::MAX;
    match &fault {
        Some(Fault::Status(status)) => return respond(stream, *status, "", b"", 0),
        Some(Fault::Page(status, headers)) => return respond(stream, *status, headers, b"<html>", usize::MAX),
        Some(Fault::Redirect(base)) => return respond(stream, 302, &format!("location: {base}{target}\r\n"), b"", 0),
        Some(Fault::CloseAfter(bytes) | Fault::StallAfter(bytes)) => sent = *bytes,
        Some(Fault::IgnoreRange) => (offset, last) = (0, None),
        Some(Fault::Corrupt) => body[offset] ^= 1,
        None => {}
    }
    let end = last.unwrap_or(body.len() - 1);
    let range = format!("content-range: bytes {offset}-{end}/{}\r\n", body.len());
    let (status, headers) = if (offset, last) == (0, None) { (200, "") } else { (206, range.as_str()) };
    respond(stream, status, headers, &body[offset..=end], sent)?;
    if matches!(fault, Some(Fault::StallAfter(_))) {
        stream.read_exact(&mut [0]).ok()?;
    }
    Some(())
}

fn respond(mut stream: &TcpStream, status: u16, headers: &str, body: &[u8], sent: usize) -> Option<()> {
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok()
}

/// The commit, or a page of two files.
fn list(state: &mut State, target: &str) -> (u16, String, String) {
    state.listings += 1;
    if let Some((status, body)) = state.listing_answer {
        return (status, String::new(), body.to_owned());
    }
    if target.contains("/revision/") {
        return (200, String::new(), json!({ "sha": state.commit }).to_string());
    }
    let first: usize = target.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
    let describe = |(path, bytes): (&String, &Vec<u8>)| {
        let size = state.claimed_bytes.unwrap_or(bytes.len() as u64);
        let blob = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {size}\0").as_bytes(), bytes].concat());
        let large = (!path.ends_with(".json")).then(|| json!({ "oid": sha256(bytes), "size": size }));
        json!({ "type": "file", "path": path, "size": size, "oid": hex(blob.as_ref()), "lfs": large })
    };
    let page: Vec<_> = state.files.iter().skip(first).take(2).map(describe).collect();
    let link = format!("link: </tree?recursive=true&cursor={}>; rel=\"next\"\r\n", first + 2);
    (200, if first + 2 < state.files.len() { link } else { String::new() }, json!(page).to_string())
}
