//! The status page: one document with everything in it, and the JSON that it asks for every second.

mod describe;

use std::{collections::HashMap, sync::LazyLock};

use axum::response::{IntoResponse, Response};
use http::{
    StatusCode, Uri,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};
use serde_json::json;

use super::{context::Shared, inspect};
use crate::{
    model::{
        ErrorKind, Result, VERSION,
        overview::{Filter, Subject},
    },
    wire::{api, values::random_id},
};

const MOST_ROWS: usize = 1000;

static DOCUMENT: LazyLock<String> = LazyLock::new(|| {
    let script = [
        include_str!("dom.js"),
        include_str!("format.js"),
        include_str!("charts.js"),
        include_str!("tables.js"),
        include_str!("views.js"),
        include_str!("main.js"),
    ];
    include_str!("page.html").replace("{style}", include_str!("page.css")).replace("{script}", &script.concat())
});

/// Returns the page, which contains no cluster data. Without a valid key it is sent with status 401, and asks for one.
pub fn document(status: StatusCode) -> Response {
    let nonce = format!("{:016x}", random_id());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    );
    let headers = [(CONTENT_TYPE, "text/html; charset=utf-8"), (CONTENT_SECURITY_POLICY, &policy)];
    (status, headers, DOCUMENT.replace("{nonce}", &nonce)).into_response()
}

pub async fn data(shared: &Shared, uri: &Uri) -> Response {
    match read(shared, form_urlencoded::parse(uri.query().unwrap_or("").as_bytes()).into_owned().collect()).await {
        Ok(text) => ([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], text).into_response(),
        Err(error) if error.kind == ErrorKind::Invalid => (StatusCode::BAD_REQUEST, error.message).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.message).into_response(),
    }
}

/// The query has an `id` or a `search`, the `limit` of each list, and `tasks` if the nodes are to be asked too.
async fn read(shared: &Shared, mut query: HashMap<String, String>) -> Result<String> {
    let subject: Option<Subject> = query.get("id").map(|id| id.parse()).transpose()?;
    let filter = subject.map_or_else(|| Filter::Search(query.remove("search").unwrap_or_default()), Filter::Around);
    let limit = query.get("limit").and_then(|limit| limit.parse().ok()).unwrap_or(10).clamp(1, MOST_ROWS);
    let mut tasks = None;
    if query.contains_key("tasks") {
        let target = subject.map(|subject| api::Target { id_or_name: subject.to_string(), ..Default::default() });
        // A subject that is gone has no tasks, and the page says that it is gone.
        tasks = inspect::list_tasks(shared, api::ListTasksRequest { target, limit: limit as u32, stacks: false })
            .await
            .ok();
    }
    let read = shared.read_history(move |scheduler| Ok((scheduler.epoch().cluster, scheduler.overview(filter, limit))));
    let (id, overview) = read.await?;
    // The page keeps this key, and so never the token.
    let key = shared.token.read().for_reading();
    let cluster =
        json!({"id": id.to_string(), "version": VERSION, "leader": shared.advertise.to_string(), "key": key.text()});
    // The JSON is built on another thread, since with thousands of nodes it takes long enough to delay a probe.
    let text = tokio::task::spawn_blocking(move || describe::all(cluster, overview, tasks).to_string()).await;
    text.map_err(|error| ErrorKind::Unavailable.because(error.to_string()))
}
