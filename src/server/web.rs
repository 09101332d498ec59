//! Requests that are not gRPC: the status page and the metrics.

use std::sync::Arc;

use axum::{response::IntoResponse, routing::get};
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{AUTHORIZATION, WWW_AUTHENTICATE},
};
use tonic::{body::Body, service::Routes};

use super::{context::Shared, metrics, page, role::Role};

/// These requests only read, so the status page's key is accepted in place of the token.
pub async fn answer(shared: Arc<Shared>, request: Request<Body>) -> Response<Body> {
    let shared = &*shared;
    let header = request.headers().get(AUTHORIZATION);
    let is_admitted = header.map(HeaderValue::as_bytes).is_some_and(|header| {
        let token = shared.token.read();
        token.accepts(header) || token.all().any(|token| token.for_reading().accepts(header))
    });
    let mut response = match (request.uri().path(), is_admitted) {
        ("/", true) => page::document(StatusCode::OK),
        ("/", false) => page::document(StatusCode::UNAUTHORIZED),
        (_, false) => {
            (StatusCode::UNAUTHORIZED, "this needs the header \"authorization: Bearer TOKEN\"\n").into_response()
        }
        ("/metrics", true) => metrics::scrape(shared).await,
        ("/status.json", true) => match shared.settled_role().await {
            Role::Leader(_) => page::data(shared, request.uri()).await,
            role => match role.forward(request).await {
                Ok(response) => return response,
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.message).into_response(),
            },
        },
        (_, true) => StatusCode::NOT_FOUND.into_response(),
    };
    if !is_admitted {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response.map(Body::new)
}

/// Returns the probe port's routes: health and `/metrics`.
pub fn with_metrics(health: Routes, shared: Arc<Shared>) -> Routes {
    let router = health.into_axum_router().route("/metrics", get(async move || metrics::scrape(&shared).await));
    // Other paths get 404. tonic would answer them with HTTP's 200 and gRPC's UNIMPLEMENTED.
    router.fallback(async || StatusCode::NOT_FOUND).into()
}
