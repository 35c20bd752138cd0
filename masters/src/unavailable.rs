//! Answers on a master's port while the master cannot run. Every call gets the reason, so that
//! `cairn status` and other commands can show it.

use std::{convert::Infallible, future::ready};

use cairn_security::Guard;
use futures_util::{future::LocalBoxFuture, stream};
use tokio::net::TcpListener;
use tonic::{Status, body::Body, codegen::http, transport::Server};

use crate::{acceptor, store::SharedState};

/// Accepts any of the cluster's credentials, and fails every call with `reason`.
pub fn refuse_calls(
    listener: TcpListener,
    guard: Guard,
    reason: String,
) -> LocalBoxFuture<'static, Infallible> {
    let refuse = tower::service_fn(move |_: http::Request<Body>| {
        ready(Ok::<_, Infallible>(Status::aborted(&reason).into_http::<Body>()))
    });
    let (masters, rest, accepting) = acceptor::connections(guard, SharedState::default(), listener);
    let connections = stream::select(masters, rest);
    Box::pin(async move {
        // The stream of connections never ends.
        tokio::join!(Server::builder().serve_with_incoming(refuse, connections), accepting).1
    })
}
