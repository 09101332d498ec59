//! What every request passes first: the check of its token, and on a standby the forwarding to the leader.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::{BoxFuture, Either, FutureExt};
use http::{Method, Request, Response, header::AUTHORIZATION};
use tonic::{Status, body::Body, service::Routes};
use tower::{Service, ServiceExt};

use super::{context::Shared, role::Role, web};
use crate::model::{Error, ErrorKind};

#[derive(Clone)]
pub struct Gate {
    routes: Routes,
    shared: Arc<Shared>,
}

/// Each server answers these calls itself.
fn needs_no_token(path: &str) -> bool {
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
            role => Ok(role.forward(request).await.unwrap_or_else(refuse)),
        }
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
            return Either::Right(web::answer(self.shared.clone(), request).map(Ok).boxed());
        }
        if needs_no_token(request.uri().path()) {
            return Either::Left(self.routes.call(request));
        }
        let problem = match request.headers().get(AUTHORIZATION) {
            None => "this call needs the cluster's token, as the metadata \"authorization: Bearer TOKEN\"",
            Some(header) if !self.shared.token.read().accepts(header.as_bytes()) => "the token is not this cluster's",
            Some(_) if matches!(*self.shared.role.borrow(), Role::Leader(_)) => {
                return Either::Left(self.routes.call(request));
            }
            Some(_) => return Either::Right(self.clone().pass_on(request).boxed()),
        };
        Either::Right(std::future::ready(Ok(refuse(ErrorKind::Unauthenticated.because(problem)))).boxed())
    }
}
