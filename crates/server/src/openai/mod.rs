//! OpenAI's chat and plain completions, with llama-server's extra fields.

mod messages;
mod request;
mod response;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::error::{Cause, Refusal};
use crate::reply::{Next, Reply};
use crate::routes::{App, json_response};
use crate::{Delta, ServedModel, Task, body};
use request::Order;
use response::Writer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Chat,
    Completions,
}

pub(crate) async fn complete(app: &App, endpoint: Endpoint, body: Body) -> Response {
    respond(app, endpoint, body).await.unwrap_or_else(|refusal| refuse(&refusal))
}

async fn respond(app: &App, endpoint: Endpoint, body: Body) -> Result<Response, Refusal> {
    let bytes = body::read(body).await?;
    let model = app.model()?;
    // A long prompt takes a while to parse and tokenize, which must not hold up other connections.
    let (writer, reply) = tokio::task::spawn_blocking(move || start(model, endpoint, bytes))
        .await
        .map_err(|_| Refusal::new(Cause::Failed, "the request could not be prepared; the server's log says why"))??;
    Ok(if writer.streams() {
        stream(writer, reply, app.keep_alive)
    } else {
        gather(writer, reply, app.keep_alive).await
    })
}

fn start(model: Arc<ServedModel>, endpoint: Endpoint, bytes: Vec<u8>) -> Result<(Writer, Reply), Refusal> {
    let Order { inputs, task, delivery } = request::parse(endpoint, &body::parse(bytes)?, &model.sampling)?;
    let field = if endpoint == Endpoint::Chat { "messages" } else { "prompt" };
    let (mut answers, mut echoes) = (Vec::new(), Vec::new());
    for input in inputs {
        let echo = if delivery.echo { response::echo(&input, &model.tokenizer) } else { String::new() };
        echoes.extend(std::iter::repeat_n(echo, task.choices));
        answers.extend(model.start(Task { input, ..task.clone() }).map_err(|error| Refusal::of_task(error, field))?);
    }
    let writer = Writer::new(model, endpoint, delivery, echoes);
    let reply = Reply::new(writer.id().into(), answers, task.choices);
    Ok((writer, reply))
}

async fn gather(mut writer: Writer, mut reply: Reply, patience: Duration) -> Response {
    loop {
        match reply.next(patience).await {
            Next::Delta(_, Delta::Failed(error)) => return error_response(&error.into()),
            Next::Delta(index, delta) => writer.gather(index, delta),
            Next::Silence => {}
            Next::End => return json_response(&writer.whole(&reply.usage)),
        }
    }
}

fn stream(writer: Writer, reply: Reply, keep_alive: Duration) -> Response {
    let opening = events(writer.opening());
    let rest = stream::unfold(Some((writer, reply)), move |state| async move {
        let (mut writer, mut reply) = state?;
        // From the last write, as the engine's events may show the client nothing for a long time.
        let deadline = Instant::now() + keep_alive;
        let text = loop {
            let now = Instant::now();
            let next = if now < deadline { reply.next(deadline - now).await } else { Next::Silence };
            match next {
                Next::Delta(_, Delta::Failed(error)) => return Some((last_events([error_body(&error.into())]), None)),
                Next::Delta(index, delta) => {
                    let usage = reply.is_complete().then_some(&reply.usage);
                    if let Some(chunk) = writer.chunk(index, delta, usage) {
                        break events([chunk]);
                    }
                }
                Next::Silence => break ": keep-alive\n\n".into(),
                Next::End => return Some((last_events(writer.closing(&reply.usage)), None)),
            }
        };
        Some((text, Some((writer, reply))))
    });
    let texts = stream::iter([opening]).chain(rest);
    let body = Body::from_stream(texts.map(Ok::<_, Infallible>));
    // The last header stops nginx from holding events back.
    ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], [("x-accel-buffering", "no")], body)
        .into_response()
}

fn events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn last_events(chunks: impl IntoIterator<Item = Value>) -> String {
    events(chunks) + "data: [DONE]\n\n"
}

/// Logs a refusal and spells it as OpenAI does.
pub(crate) fn refuse(refusal: &Refusal) -> Response {
    tracing::info!("refused a request with {}: {}", refusal.status().as_u16(), refusal.for_log());
    error_response(refusal)
}

pub(crate) fn error_response(refusal: &Refusal) -> Response {
    let mut response = json_response(&error_body(refusal));
    *response.status_mut() = refusal.status();
    if matches!(refusal.cause, Cause::Busy | Cause::Unavailable) {
        response.headers_mut().insert(RETRY_AFTER, 2.into());
    }
    response
}

fn error_body(refusal: &Refusal) -> Value {
    let kind = match refusal.cause {
        Cause::Busy => "rate_limit_error",
        Cause::Failed | Cause::Unavailable => "server_error",
        _ => "invalid_request_error",
    };
    let mut error = json!({"message": refusal.message, "type": kind, "param": refusal.field, "code": null});
    if let Cause::ContextOverflow { prompt, context } = refusal.cause {
        error["code"] = "context_length_exceeded".into();
        error["n_prompt_tokens"] = prompt.into();
        error["n_ctx"] = context.into();
    }
    json!({"error": error})
}

/// Clients look for the context under several names.
pub(crate) fn describe(model: &ServedModel, created: u64) -> Value {
    let limits = model.engine.limits();
    json!({
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "cuesta",
        "context_length": limits.context,
        "max_model_len": limits.context,
        "meta": {"n_ctx": limits.context, "n_vocab": limits.vocabulary},
    })
}
