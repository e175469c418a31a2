//! What a user needs once the server is ready: the page, and the command for an agent.

use std::net::SocketAddr;

pub fn greet(address: SocketAddr, opens_page: bool) {
    tracing::info!("chat at http://{address}/, or set up a coding agent: cuesta connect claude (or codex, opencode)");
    if opens_page {
        open_page(address);
    }
}

pub fn open_page(address: SocketAddr) {
    if let Err(error) = open::that_detached(format!("http://{address}/")) {
        tracing::warn!("cannot start a browser, so open http://{address}/ yourself: {error}");
    }
}
