//! TLS for the server's port, and for connections between value stores.

use std::{
    net::{IpAddr, TcpStream},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use tokio::{io::AsyncWriteExt, time::timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
    server::TlsStream,
};
use x509_parser::extensions::GeneralName;

use super::accepted::Accepted;
use crate::system::read_file;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The name in the certificate that a data port makes for itself.
const DATA_PORT_NAME: &str = "values.billet.invalid";

#[expect(deprecated, reason = "the alternative, for its post-quantum key exchange, is far heavier to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn certificates(what: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(&read_file(what, path)?).collect::<Result<Vec<_>, _>>()?;
    ensure!(!all.is_empty(), "{} has no certificate in PEM form", path.display());
    Ok(all)
}

/// Lists the names and the IP addresses that a server's certificate is valid for.
pub fn hosts_in(path: &Path) -> anyhow::Result<Vec<String>> {
    let chain = certificates("certificate", path)?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&chain[0])?;
    let names = certificate.subject_alternative_name()?.into_iter().flat_map(|it| &it.value.general_names);
    let host = |name: &GeneralName| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) if let Some(four) = bytes.as_array::<4>() => {
            Some(IpAddr::from(*four).to_string())
        }
        GeneralName::IPAddress(bytes) => Some(IpAddr::from(*bytes.as_array::<16>()?).to_string()),
        _ => None,
    };
    Ok(names.filter_map(host).collect())
}

/// Sets up TLS. With `client_authority`, every client needs a certificate signed by that authority.
pub fn acceptor(certificate: &Path, key: &Path, client_authority: Option<&Path>) -> anyhow::Result<TlsAcceptor> {
    let provider = provider();
    let verifier = match client_authority {
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates("certificate authority", path)?);
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let chain = certificates("certificate", certificate)?;
    let pem = read_file("key", key)?;
    let secret =
        PrivateKeyDer::from_pem_slice(&pem).with_context(|| format!("{} has no key in PEM form", key.display()))?;
    let config = builder.with_client_cert_verifier(verifier).with_single_cert(chain, secret);
    let mut config = config.with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub async fn shake_hands(acceptor: &TlsAcceptor, stream: Accepted) -> Option<TlsStream<Accepted>> {
    let handshake = async {
        let (error, mut stream) = match acceptor.accept(stream).into_fallible().await {
            Ok(stream) => return Some(stream),
            Err(refusal) => refusal,
        };
        tracing::debug!(%error, "a TLS handshake failed");
        // The rest of the input is read and discarded. Closing a socket with unread data would reset the connection,
        // and the client might never see the alert.
        stream.shutdown().await.ok()?;
        _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        None
    };
    timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?
}

/// Makes a certificate for a data port. The server hands it to the stores that dial the port.
pub fn self_signed() -> anyhow::Result<(Bytes, Arc<ServerConfig>)> {
    let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed([DATA_PORT_NAME.into()])?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let key = PrivateKeyDer::Pkcs8(signing_key.serialize_der().into());
    let config = builder.with_no_client_auth().with_single_cert(vec![cert.der().clone()], key)?;
    Ok((cert.der().to_vec().into(), config.into()))
}

pub fn accept(
    socket: TcpStream,
    config: Arc<ServerConfig>,
) -> anyhow::Result<StreamOwned<ServerConnection, TcpStream>> {
    Ok(StreamOwned::new(ServerConnection::new(config)?, socket))
}

/// Trusts only this certificate from [`self_signed`].
pub fn connect_pinned(
    socket: TcpStream,
    certificate: &[u8],
) -> anyhow::Result<StreamOwned<ClientConnection, TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into())?;
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let config = builder.with_root_certificates(roots).with_no_client_auth();
    Ok(StreamOwned::new(ClientConnection::new(config.into(), DATA_PORT_NAME.try_into()?)?, socket))
}
