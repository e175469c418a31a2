//! The system's requests to stop.

use std::io;
use std::pin::pin;

use futures_util::future::select;

/// Catches SIGTERM and Ctrl-C from now on, and gives a future for the first of them.
#[cfg(unix)]
pub(crate) fn listen() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        select(pin!(interrupt.recv()), pin!(terminate.recv())).await;
    })
}

/// Likewise for Ctrl-C, Ctrl-Break, the closing of the window and the system's shutdown.
#[cfg(windows)]
pub(crate) fn listen() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};

    let (mut interrupt, mut pause, mut close, mut shutdown) =
        (ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?);
    Ok(async move {
        let (interrupt, pause) = (pin!(interrupt.recv()), pin!(pause.recv()));
        select(select(interrupt, pause), select(pin!(close.recv()), pin!(shutdown.recv()))).await;
    })
}
