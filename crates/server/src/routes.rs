//! The paths that the server answers.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};

use crate::ServedModel;
use crate::error::{Cause, Refusal};
use crate::openai::{self, Endpoint};

const ROUTES: &str = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions";

pub(crate) struct App {
    pub loaded: OnceLock<Arc<ServedModel>>,
    pub keep_alive: Duration,
    pub started: u64,
}

impl App {
    /// The model, if a request to it would be served.
    pub fn model(&self) -> Result<Arc<ServedModel>, Refusal> {
        let model = self.loaded.get().ok_or_else(|| Refusal::new(Cause::Unavailable, "the model is loading"))?;
        model.engine.health()?;
        Ok(model.clone())
    }
}

type Shared = State<Arc<App>>;

/// Paths are as [`canonical`] leaves them.
pub(crate) fn router(app: Arc<App>) -> Router {
    let complete =
        |endpoint| post(move |app: Shared, body: Body| async move { openai::complete(&app, endpoint, body).await });
    let refuse =
        |cause, what| async move { openai::refuse(&Refusal::new(cause, format!("{what}; there are {ROUTES}"))) };
    Router::new()
        .route("/", get(async || format!("cuesta serves {ROUTES}\n")))
        .route("/health", get(health))
        .route("/models", get(list_models))
        .route("/models/{*id}", get(describe_model))
        .route("/chat/completions", complete(Endpoint::Chat))
        .route("/completions", complete(Endpoint::Completions))
        .method_not_allowed_fallback(move || refuse(Cause::WrongMethod, "wrong method"))
        .fallback(move || refuse(Cause::NotFound, "no such path"))
        .with_state(app)
}

/// Users set a base address with `/v1`, without it or with a slash after it, and clients may add another.
pub(crate) fn canonical(uri: &Uri) -> Uri {
    let parts: Vec<_> =
        uri.path().split('/').filter(|part| !part.is_empty()).skip_while(|&part| part == "v1").collect();
    let query = uri.query().map_or(String::new(), |query| format!("?{query}"));
    format!("/{}{query}", parts.join("/")).parse().unwrap_or_else(|_| uri.clone())
}

/// Answers from the model's description. Monitors poll these paths, so they are not logged.
fn about_model(app: &App, describe: impl FnOnce(&ServedModel) -> Value) -> Response {
    app.model().map_or_else(|refusal| openai::error_response(&refusal), |model| json_response(&describe(&model)))
}

async fn health(app: Shared) -> Response {
    about_model(&app, |model| {
        let (context, device) = (model.engine.limits().context, model.engine.device_name());
        json!({"status": "ok", "model": model.name, "max_context": context, "device": device})
    })
}

async fn list_models(app: Shared) -> Response {
    about_model(&app, |model| json!({"object": "list", "data": [openai::describe(model, app.started)]}))
}

/// Any id means the one model, as it does in a request.
async fn describe_model(app: Shared) -> Response {
    about_model(&app, |model| openai::describe(model, app.started))
}

pub(crate) fn json_response(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
