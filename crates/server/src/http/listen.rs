//! The listening socket, its connections, and an orderly stop.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use cuesta_engine::{Engine, Life};
use futures_util::TryFutureExt;
use futures_util::future::{Either, select};

use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::{Notify, oneshot, watch};
use tokio_io_timeout::TimeoutWriter;

use crate::admin::lifecycle;
use crate::http::access::Peer;
use crate::http::app::App;
use crate::http::connections::{Connection, Connections};

use crate::http::{routes, signals};
use crate::registry::Registry;
use crate::{ServedModel, Settings};

/// The wait for a request's headers, and so the life of an idle connection.
const HEADER_DEADLINE: Duration = Duration::from_secs(120);
/// How long open connections get to send their last words.
const STOP_DEADLINE: Duration = Duration::from_secs(3);
/// The pause after a failed accept, which mostly means that the process is out of file handles.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
/// Few, to leave the cores to the model.
const THREADS: usize = 2;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("port {port} on {host} is already in use; stop the program that holds it, or choose another --port")]
    PortInUse { host: String, port: u16 },
    #[error("cannot listen on {host:?}, port {port}: {source}; check --host and --port")]
    Bind { host: String, port: u16, source: io::Error },
    #[error("cannot start the server: {0}")]
    Start(#[from] io::Error),
    #[error("{0}")]
    Engine(String),
}

/// Lets a model's loader show the server an engine that is still starting.
pub struct Starting(Arc<App>);

impl Starting {
    /// `/health` then names the engine's stage, and a stop of the server ends its start.
    pub fn show(self, engine: &Engine) {
        self.0.starting.get_or_init(|| engine.clone());
    }
}

/// Stops a server from another thread, as a signal would.
pub struct Stopper(Arc<Notify>);

impl Stopper {
    pub fn stop(&self) {
        self.0.notify_one();
    }
}

/// Answers from the moment it is bound, with 503 until it has a model. Dropping it ends all requests.
pub struct Server {
    /// Present until the drop.
    runtime: Option<Runtime>,
    address: SocketAddr,
    app: Arc<App>,
    /// Each connection holds a receiver, so this also tells when all have closed.
    stopping: watch::Sender<bool>,
    asked_to_stop: Arc<Notify>,
}

impl Server {
    pub fn bind(mut settings: Settings) -> Result<Self, ServerError> {
        let (host, port) = (settings.host.clone(), settings.port);
        settings.access.allowed_hosts.push(host.clone());
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(THREADS).max_blocking_threads(2 * THREADS).enable_all().build()?;
        let listener = match runtime.block_on(TcpListener::bind((host.trim_matches(['[', ']']), port))) {
            Ok(listener) => listener,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return Err(ServerError::PortInUse { host, port });
            }
            Err(source) => return Err(ServerError::Bind { host, port, source }),
        };
        let address = listener.local_addr()?;
        let app = Arc::new(App::new(settings));
        let (stopping, stop) = watch::channel(false);
        runtime.spawn(accept(listener, app.clone(), stop));
        Ok(Self { runtime: Some(runtime), address, app, stopping, asked_to_stop: Arc::default() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn starting(&self) -> Starting {
        Starting(self.app.clone())
    }

    pub fn stopper(&self) -> Stopper {
        Stopper(self.asked_to_stop.clone())
    }

    /// Starts serving a model. Only the first one counts.
    pub fn publish(&self, model: ServedModel) {
        self.app.loaded.get_or_init(|| Registry::new(vec![model]));
    }

    /// Loads at least one model, the default first, on a thread of its own, and serves them until a signal to stop,
    /// which also ends the wait for them. It ends with an error when all have failed for good.
    pub fn run<E>(self, load: impl FnOnce() -> Result<Vec<ServedModel>, E> + Send + 'static) -> Result<(), E>
    where
        E: From<ServerError> + Send + 'static,
    {
        self.run_and_tell(load, || {})
    }

    /// The same, and calls `ready` once requests are answered.
    pub fn run_and_tell<E>(
        self,
        load: impl FnOnce() -> Result<Vec<ServedModel>, E> + Send + 'static,
        ready: impl FnOnce(),
    ) -> Result<(), E>
    where
        E: From<ServerError> + Send + 'static,
    {
        let Some(runtime) = &self.runtime else { return Ok(()) };
        runtime.block_on(async {
            let (signal, asked) =
                (pin!(signals::listen().map_err(ServerError::Start)?), pin!(self.asked_to_stop.notified()));
            let mut signal = pin!(select(signal, asked));
            tracing::info!("listening on http://{}; loading the model", self.address);
            let access = &self.app.settings.access;
            if !(self.address.ip().is_loopback() || access.has_keys() || access.keyless_on_purpose) {
                tracing::warn!("anyone who can reach {} can use the server; set --api-key", self.address);
            }
            let (sender, loading) = oneshot::channel();
            let loader = std::thread::Builder::new().name("loader".into());
            loader.spawn(move || drop(sender.send(load()))).map_err(ServerError::Start)?;
            if let Either::Left((loaded, _)) = select(loading, signal.as_mut()).await {
                let models =
                    loaded.map_err(|_| ServerError::Start(io::Error::other("loading the model panicked")))??;
                let (about, engines): (_, Vec<_>) =
                    (describe(&models), models.iter().map(|model| model.engine.clone()).collect());
                self.app.loaded.get_or_init(|| Registry::new(models));
                tracing::info!("ready at http://{}/v1: {about}", self.address);
                ready();
                if let Either::Left((diagnosis, _)) = select(pin!(lifecycle::ended(&engines)), signal).await {
                    return Err(ServerError::Engine(diagnosis).into());
                }
            }
            tracing::info!("stopping");
            Ok(())
        })
    }
}

fn describe(models: &[ServedModel]) -> String {
    match models {
        [ServedModel { name, engine, .. }] if engine.life() == Life::Ready => {
            let (device, limits) = (engine.device_name(), engine.limits());
            format!("{name:?} on {device}, context {}, parallel {}", limits.context, limits.sequences)
        }
        _ => {
            let names: Vec<_> = models.iter().map(|model| format!("{:?}", model.name)).collect();
            format!("{}, loaded on request", names.join(", "))
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopping.send_replace(true);
        let models = self.app.loaded.get().into_iter().flat_map(|registry| &registry.models);
        for engine in models.map(|model| &model.engine).chain(self.app.starting.get()) {
            engine.stop("the server is shutting down");
        }
        if let Some(runtime) = self.runtime.take() {
            if runtime.block_on(async { tokio::time::timeout(STOP_DEADLINE, self.stopping.closed()).await }).is_err() {
                tracing::warn!("closing connections that are still open after {} s", STOP_DEADLINE.as_secs());
            }
            runtime.shutdown_timeout(Duration::from_secs(1));
        }
    }
}

async fn stopped(mut stop: watch::Receiver<bool>) {
    // An error means that the server is gone, which is a stop too.
    let _ = stop.wait_for(|&stopping| stopping).await;
}

async fn accept(listener: TcpListener, app: Arc<App>, stop: watch::Receiver<bool>) {
    let (router, mut connections) = (routes::router(app.clone()), Connections::new(app.settings.max_connections));
    while let Either::Right((accepted, _)) = select(pin!(stopped(stop.clone())), pin!(listener.accept())).await {
        match accepted {
            Ok((socket, peer)) => {
                // Each token is a small packet that should leave at once.
                if let Err(error) = socket.set_nodelay(true) {
                    tracing::debug!("cannot set TCP_NODELAY: {error}");
                }
                let (mut socket, place) = (TimeoutWriter::new(socket), connections.admit().await);
                socket.set_timeout(Some(app.settings.write_deadline));
                let conversation = converse(socket, Peer(peer.ip()), place.clone(), router.clone(), stop.clone());
                tokio::spawn(async move {
                    select(pin!(conversation), pin!(place.evicted.notified())).await;
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn converse(
    socket: TimeoutWriter<TcpStream>,
    peer: Peer,
    place: Arc<Connection>,
    router: Router,
    stop: watch::Receiver<bool>,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        *request.uri_mut() = routes::canonical(request.uri());
        request.extensions_mut().insert(peer);
        let busy = place.begin();
        router.call(request).map_ok(|response| response.map(|body| busy.until_sent(body)))
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
    let mut connection = pin!(http.serve_connection(TokioIo::new(Box::pin(socket)), service));
    let outcome = match select(connection.as_mut(), pin!(stopped(stop.clone()))).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(((), mut connection)) => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!("a connection ended: {error}");
    }
}
