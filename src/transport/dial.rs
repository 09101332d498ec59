//! One connection to a server. The server must prove that it knows the token before the token is sent to it.

use std::{
    io,
    net::{IpAddr, Shutdown},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::net::TcpStream;
use tonic::{
    Code, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::{frames, token::Token};
use crate::{
    model::{Address, Error, ErrorKind, Result},
    system::read_file,
    wire::{
        api::{GetClusterMetadataRequest, cluster_service_client::ClusterServiceClient},
        check_release, check_revision, root_cause, values,
    },
};

/// How connections are protected.
#[derive(Clone, Debug, Default)]
pub struct Security {
    /// Turns TLS on, with this authority in place of the system's.
    pub tls_ca: Option<PathBuf>,
    /// A certificate with its key, in one file, for servers that ask clients for one.
    pub tls_identity: Option<PathBuf>,
    /// Lets the token leave this machine unencrypted.
    pub allow_plaintext: bool,
}

impl Security {
    pub fn uses_tls(&self, address: &Address) -> bool {
        address.tls.unwrap_or(self.tls_ca.is_some())
    }

    /// Refuses to send secrets to this address in the clear. `remedy` is the option that turns TLS on.
    pub fn check(&self, address: &Address, remedy: &str) -> Result<()> {
        if self.uses_tls(address) || address.is_loopback() || self.allow_plaintext {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{address} is not on loopback, so secrets would cross the network unencrypted; use TLS ({remedy}), or pass \
             --allow-plaintext on a network that you trust"
        )))
    }
}

fn read_authority(path: &Path) -> Result<Certificate> {
    let pem = read_file("certificate authority", path)?;
    if !String::from_utf8_lossy(&pem).contains("BEGIN CERTIFICATE") {
        return Err(Error::invalid(format!("{} has no certificate in PEM form", path.display())));
    }
    Ok(Certificate::from_pem(pem))
}

/// Trusts the given authority, or else the system's.
pub fn tls_config(address: &Address, security: &Security) -> Result<ClientTlsConfig> {
    let mut config = ClientTlsConfig::new().domain_name(&address.host);
    if let Some(path) = &security.tls_identity {
        let pem = read_file("client certificate", path)?;
        if !["BEGIN CERTIFICATE", "PRIVATE KEY"].iter().all(|part| String::from_utf8_lossy(&pem).contains(part)) {
            return Err(Error::invalid(format!("{} must have a certificate and its key, in PEM form", path.display())));
        }
        config = config.identity(Identity::from_pem(&pem, &pem));
    }
    Ok(match &security.tls_ca {
        Some(path) => config.ca_certificate(read_authority(path)?),
        None => config.with_native_roots(),
    })
}

pub fn endpoint(address: &Address, tls: Option<ClientTlsConfig>) -> Result<Endpoint> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let unusable =
        |error: tonic::transport::Error| Error::invalid(format!("cannot use {address}: {}", root_cause(&error)));
    let endpoint = Endpoint::from_shared(format!("{scheme}://{}", address.authority())).map_err(unusable)?;
    let endpoint = endpoint
        .initial_stream_window_size(frames::STREAM_WINDOW_BYTES)
        .initial_connection_window_size(frames::CONNECTION_WINDOW_BYTES);
    let endpoint = endpoint.max_frame_size(frames::HTTP_FRAME_BYTES);
    match tls {
        Some(tls) => endpoint.tls_config(tls).map_err(unusable),
        None => Ok(endpoint),
    }
}

/// A connection never reconnects, since the next server to answer would not have proved itself. Dropping it ends its
/// calls and streams.
pub struct Connection {
    pub channel: Channel,
    /// This machine's address toward the server.
    pub local_ip: IpAddr,
    address: Address,
    pub uses_tls: bool,
    socket: std::net::TcpStream,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

impl Connection {
    /// Connects with no time-out, so the caller must set one. Each `round` tries another of the host's IP addresses
    /// first.
    pub async fn open(address: &Address, security: &Security, round: usize) -> Result<Self> {
        let uses_tls = security.uses_tls(address);
        let tls = uses_tls.then(|| tls_config(address, security)).transpose()?;
        let endpoint = endpoint(address, tls)?
            .http2_keep_alive_interval(Duration::from_secs(5))
            .keep_alive_timeout(Duration::from_secs(10));

        let unreachable = |message: String| ErrorKind::Unavailable.because(message);
        let resolved = tokio::net::lookup_host((address.host.as_str(), address.port)).await;
        let mut sockets: Vec<_> =
            resolved.map_err(|error| unreachable(format!("cannot resolve {}: {error}", address.host)))?.collect();
        let first = round % sockets.len().max(1);
        sockets.rotate_left(first);
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                unreachable(format!("connection refused at {address}; is the server running?"))
            }
            _ => unreachable(format!("cannot connect to {address}: {error}")),
        };
        let stream = TcpStream::connect(sockets.as_slice()).await.map_err(failed)?;
        stream.set_nodelay(true).map_err(failed)?;
        let socket = std::net::TcpStream::from(stream.as_fd().try_clone_to_owned().map_err(failed)?);
        let local_ip = stream.local_addr().map_err(failed)?.ip();

        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or_else(|| io::Error::other("it was closed")))
        });
        let channel = endpoint.connect_with_connector(once).await.map_err(|error| match root_cause(&error) {
            cause if !uses_tls => unreachable(format!("cannot connect to {address}: {cause}")),
            cause if let Some(refusal) = refusal_of_client(address, &cause) => refusal,
            cause if cause.contains("CaUsedAsEndEntity") => ErrorKind::Unauthenticated.because(format!(
                "TLS mismatch at {address}: the server's certificate is marked as an authority; issue it with CA:FALSE"
            )),
            cause if cause.contains("certificate") => ErrorKind::Unauthenticated.because(format!(
                "TLS mismatch at {address}: {cause}; check --credentials or --tls-ca, and the host name"
            )),
            cause if cause.contains("reset by peer") || cause.contains("eof") => unreachable(format!(
                "the connection to {address} was closed during the TLS handshake; the server is stopping, or uses no TLS"
            )),
            cause => unreachable(format!(
                "TLS mismatch at {address}: the handshake failed ({cause}); does the server use TLS?"
            )),
        })?;
        Ok(Self { channel, local_ip, address: address.clone(), uses_tls, socket })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// False once either end has closed it.
    pub fn is_open(&self) -> bool {
        let mut events = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        rustix::event::poll(&mut events, Some(&Timespec::default())) == Ok(0)
    }

    pub fn close(&self) {
        // An error means that it is closed already.
        _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Checks that the server speaks this protocol and knows one of the tokens, without giving any away. Returns that one.
    pub async fn prove(&self, token: &Token) -> Result<Token> {
        let nonce = values::random::<32>();
        let request = GetClusterMetadataRequest { nonce: nonce.to_vec().into() };
        let metadata = match ClusterServiceClient::new(self.channel.clone()).get_cluster_metadata(request).await {
            Ok(response) => response.into_inner(),
            Err(status) => return Err(self.diagnose(status).await),
        };
        let server = format!("the server at {}, version {},", self.address, metadata.version.escape_debug());
        check_revision(&server, metadata.protocol_revision)?;
        check_release(&server, &metadata.version)?;
        if let Some(proved) = token.all().find(|token| token.is_proved_by(&nonce, &metadata.proof)) {
            return Ok(proved.clone());
        }
        Err(ErrorKind::Unauthenticated.because(format!(
            "the server at {} has another token, so ours was not sent; check the address, and BILLET_TOKEN or --token-file",
            self.address
        )))
    }

    /// Says why the first call on the connection failed.
    pub async fn diagnose(&self, status: Status) -> Error {
        let address = &self.address;
        let is_from_transport = std::error::Error::source(&status).is_some();
        if status.code() == Code::Unavailable && !is_from_transport {
            return ErrorKind::Unavailable
                .because(format!("the server at {address} is not ready: {}", status.message()));
        }
        if is_from_transport && !self.uses_tls && answers_with_tls(address).await {
            return ErrorKind::Unavailable.because(format!(
                "TLS mismatch at {address}: the server uses TLS; pass --credentials or --tls-ca, or use https://"
            ));
        }
        let cause =
            std::error::Error::source(&status).map_or_else(|| format!("gRPC status {:?}", status.code()), root_cause);
        refusal_of_client(address, &cause).unwrap_or_else(|| {
            ErrorKind::Unavailable
                .because(format!("{address} is not a Billet server, or is stopping ({})", cause.escape_debug()))
        })
    }
}

/// Returns an error if the cause is the server's TLS alert about this client's certificate.
fn refusal_of_client(address: &Address, cause: &str) -> Option<Error> {
    let problem = match cause.split_once("received fatal alert: ")?.1 {
        "CertificateRequired" => "the server wants a client certificate; pass --tls-identity or --credentials".into(),
        alert if ["Certificate", "UnknownCA", "DecryptError"].iter().any(|word| alert.contains(word)) => {
            format!("the server refuses this client's certificate ({alert})")
        }
        _ => return None,
    };
    Some(ErrorKind::Unauthenticated.because(format!("TLS mismatch at {address}: {problem}")))
}

/// Whether plaintext is answered with a TLS alert. gRPC's own error for that says nothing of TLS.
async fn answers_with_tls(address: &Address) -> bool {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    const ALERT: u8 = 21;
    let exchange = async {
        let mut stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await?;
        stream.read_u8().await
    };
    matches!(tokio::time::timeout(Duration::from_millis(500), exchange).await, Ok(Ok(ALERT)))
}
