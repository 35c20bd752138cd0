//! A master's port while the master cannot run. Callers are told why, so that the leader's status
//! and a command's error give the cause.

use std::{convert::Infallible, future::ready};

use cairn_security::Guard;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tonic::{Status, body::Body, codegen::http, transport::Server};

use crate::{reception, store::SharedState};

/// Fails each call of any of the cluster's credentials, with `reason`.
pub fn refuse_calls(
    listener: TcpListener,
    guard: Guard,
    reason: String,
) -> LocalBoxFuture<'static, Infallible> {
    let refuse = tower::service_fn(move |_: http::Request<Body>| {
        ready(Ok::<_, Infallible>(Status::aborted(&reason).into_http::<Body>()))
    });
    let (connections, accepting) = reception::connections(guard, SharedState::default(), listener);
    Box::pin(async move {
        // The connections never run out.
        tokio::join!(Server::builder().serve_with_incoming(refuse, connections), accepting).1
    })
}
