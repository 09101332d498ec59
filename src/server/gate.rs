//! What every request passes first: the check of its token, and on a standby the forwarding to the leader.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use axum::response::IntoResponse;
use futures_util::future::{BoxFuture, Either, FutureExt};
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{AUTHORIZATION, WWW_AUTHENTICATE},
};
use tonic::{Status, body::Body, service::Routes};
use tower::{Service, ServiceExt};

use super::{
    metrics, page,
    role::{Role, Shared},
};
use crate::model::{Error, ErrorKind};

/// Marks a call that a standby has forwarded, so that two standbys cannot pass it back and forth.
const FORWARDED: &str = "billet-forwarded";

#[derive(Clone)]
pub struct Gate {
    routes: Routes,
    shared: Arc<Shared>,
}

/// Whether the call needs no token. Each server answers these itself.
fn is_open(path: &str) -> bool {
    matches!(path, "/billet.v1.ClusterService/CheckAlive" | "/billet.v1.ClusterService/GetClusterMetadata")
        || path.starts_with("/grpc.health.")
        || path.starts_with("/grpc.reflection.")
}

fn refuse(error: Error) -> Response<Body> {
    Status::from(error).into_http()
}

impl Gate {
    pub fn new(routes: Routes, shared: Arc<Shared>) -> Self {
        Self { routes: routes.prepare(), shared }
    }

    /// Takes a call that has the token, on a server that is not the leader just now.
    async fn pass_on(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        match self.shared.settled_role().await {
            Role::Leader(_) => self.routes.oneshot(request).await,
            role => Ok(forward(role, request).await.unwrap_or_else(refuse)),
        }
    }

    /// The status page and the metrics. They only read, so the page's key will do in place of the token.
    async fn get(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let (shared, header) = (&self.shared, request.headers().get(AUTHORIZATION));
        let keys = [&shared.options.token, &shared.options.token.for_reading()];
        let is_admitted = header.is_some_and(|header| keys.iter().any(|key| key.accepts(header.as_bytes())));
        let mut response = match (request.uri().path(), is_admitted) {
            ("/", true) => page::document(StatusCode::OK),
            ("/", false) => page::document(StatusCode::UNAUTHORIZED),
            (_, false) => {
                (StatusCode::UNAUTHORIZED, "this needs the header \"authorization: Bearer TOKEN\"\n").into_response()
            }
            ("/metrics", true) => metrics::scrape(shared).await,
            ("/status.json", true) => match shared.settled_role().await {
                Role::Leader(_) => page::data(shared, request.uri()).await,
                role => match forward(role, request).await {
                    Ok(response) => return Ok(response),
                    Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.message).into_response(),
                },
            },
            (_, true) => StatusCode::NOT_FOUND.into_response(),
        };
        if !is_admitted {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        Ok(response.map(Body::new))
    }
}

async fn forward(role: Role, mut request: Request<Body>) -> Result<Response<Body>, Error> {
    let is_forwarded = request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1")).is_some();
    *request.version_mut() = Version::HTTP_2;
    match &role {
        Role::Standby(leader) if !is_forwarded => {
            leader.connection.channel.clone().oneshot(request).await.map_err(|_| role.refusal())
        }
        _ => Err(role.refusal()),
    }
}

impl Service<Request<Body>> for Gate {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future =
        Either<<Routes as Service<Request<Body>>>::Future, BoxFuture<'static, Result<Response<Body>, Infallible>>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        if request.method() != Method::POST {
            return Either::Right(self.clone().get(request).boxed());
        }
        if is_open(request.uri().path()) {
            return Either::Left(self.routes.call(request));
        }
        let problem = match request.headers().get(AUTHORIZATION) {
            None => "this call needs the cluster's token, as the metadata \"authorization: Bearer TOKEN\"",
            Some(header) if !self.shared.options.token.accepts(header.as_bytes()) => "the token is not this cluster's",
            Some(_) if matches!(*self.shared.role.borrow(), Role::Leader(_)) => {
                return Either::Left(self.routes.call(request));
            }
            Some(_) => return Either::Right(self.clone().pass_on(request).boxed()),
        };
        Either::Right(std::future::ready(Ok(refuse(ErrorKind::Unauthenticated.because(problem)))).boxed())
    }
}
