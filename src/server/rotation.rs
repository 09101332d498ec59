//! Reads the token and the certificates again when their files change.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio_rustls::TlsAcceptor;

use super::{Options, context::Shared};
use crate::{
    system::read_file,
    transport::{Token, listener::ListenerControl, tls},
};

/// The files are polled, since Kubernetes replaces a Secret's by swapping a link, which a watch on them would miss.
const INTERVAL: Duration = Duration::from_secs(1);

/// The texts of the files. One that is not used or cannot be read is empty.
#[derive(Clone, PartialEq)]
pub struct Files {
    /// The token's file and the clients' authority, which say who is admitted.
    admitting: String,
    identity: String,
}

impl Files {
    pub fn read(options: &Options) -> Self {
        let text_of = |paths: Vec<&PathBuf>| {
            let texts: Vec<_> = paths.into_iter().map(|path| read_file("file", path).unwrap_or_default()).collect();
            String::from_utf8_lossy(&texts.join(&b'\n')).into_owned()
        };
        Self {
            admitting: text_of(options.token_file.iter().chain(&options.tls_client_ca).collect()),
            identity: text_of(options.tls.iter().flat_map(|(certificate, key)| [certificate, key]).collect()),
        }
    }

    fn withdraws_any_of(&self, earlier: &Self) -> bool {
        earlier.admitting.split_whitespace().any(|word| !self.admitting.split_whitespace().any(|it| it == word))
    }
}

pub fn acceptor(options: &Options) -> anyhow::Result<Option<TlsAcceptor>> {
    let authority = options.tls_client_ca.as_deref();
    options.tls.as_ref().map(|(certificate, key)| tls::acceptor(certificate, key, authority)).transpose()
}

pub async fn watch(shared: Arc<Shared>, listeners: Vec<Arc<ListenerControl>>, mut in_use: Files) {
    let mut refused = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let reading = shared.clone();
        let Ok(files) = tokio::task::spawn_blocking(move || Files::read(&reading.options)).await else { return };
        if files == in_use {
            continue;
        }
        if let Err(error) = load(&shared, &listeners) {
            if refused.replace(files.clone()) != Some(files) {
                tracing::warn!(error = format!("{error:#}"), "keeping the old credentials, since the new do not work");
            }
            continue;
        }
        tracing::info!("using the new credentials");
        // Streams are checked only when they open. Those who still have valid credentials reconnect and lose nothing.
        if files.withdraws_any_of(&in_use) {
            listeners.iter().for_each(|listener| listener.close_connections());
        }
        in_use = files;
    }
}

fn load(shared: &Shared, listeners: &[Arc<ListenerControl>]) -> anyhow::Result<()> {
    let token = shared.options.token_file.as_deref().map(Token::read).transpose()?;
    if let Some(acceptor) = acceptor(&shared.options)? {
        listeners.iter().for_each(|listener| listener.replace_tls(acceptor.clone()));
    }
    if let Some(token) = token {
        *shared.token.write() = token;
    }
    Ok(())
}
