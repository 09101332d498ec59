//! What a server that has started says about how to use it and join it.

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
};

use crate::{
    client::{Settings, credential_files},
    model::Address,
    server::Options,
    system,
    transport::{Token, tls},
};

pub fn page_link(address: &Address, uses_tls: bool, token: &Token) -> String {
    format!("{}/#key={}", Address { tls: Some(uses_tls), ..address.clone() }, token.for_reading().text())
}

/// Where a client on this machine finds the server.
pub fn local_address(options: &Options, bound: SocketAddr) -> Address {
    let host = match (&options.advertise, bound.ip()) {
        (Some(advertised), _) if options.tls.is_some() => return Address { tls: Some(true), ..advertised.clone() },
        (_, ip) if !ip.is_unspecified() => options.listen.host.clone(),
        _ if options.tls.is_some() => "localhost".into(),
        (_, ip) => if ip.is_ipv4() { "127.0.0.1" } else { "::1" }.into(),
    };
    Address { host, port: bound.port(), tls: options.tls.as_ref().map(|_| true) }
}

/// The host at which other machines find it.
pub fn public_host(options: &Options, bound: SocketAddr) -> String {
    match &options.advertise {
        Some(advertised) => advertised.host.clone(),
        None if bound.ip().is_unspecified() => system::host_name(),
        None => options.listen.host.clone(),
    }
}

/// Returns the host, unless the server's certificate lacks it and has another that is not on loopback.
fn certified_host(options: &Options, host: String) -> String {
    let hosts = options.tls.as_ref().and_then(|(certificate, _)| tls::hosts_in(certificate).ok()).unwrap_or_default();
    if hosts.contains(&host) {
        return host;
    }
    let is_usable =
        |it: &String| !it.starts_with('*') && !Address { host: it.clone(), port: 1, tls: None }.is_loopback();
    hosts.into_iter().find(is_usable).unwrap_or(host)
}

fn uses_credentials(options: &Options) -> bool {
    options.tls.as_ref().is_some_and(|(certificate, _)| certificate.ends_with(credential_files::SERVER_CERTIFICATE))
        && options.security.tls_identity.is_some()
}

/// Returns instructions for adding a machine, or an empty string if no other machine can reach the server.
pub fn how_to_join(options: &Options, settings: &Settings, bound: SocketAddr) -> String {
    if bound.ip().is_loopback() {
        return String::new();
    }
    let port = options.advertise.as_ref().map_or(bound.port(), |advertised| advertised.port);
    let address = Address { host: certified_host(options, public_host(options, bound)), port, tls: None };
    let token = settings.token.file().map_or("the token, as a file,".into(), |path| path.display().to_string());
    let (files, flags) = match options.tls {
        Some(_) if uses_credentials(options) => {
            ("the `client` folder of the credentials".into(), "--credentials client")
        }
        Some(_) => (format!("{token} and the authority's certificate"), "--token-file token --tls-ca ca.pem"),
        None => (token, "--token-file token --allow-plaintext"),
    };
    format!("To add a machine, copy {files} there and run:\n\n  billet agent --address {address} {flags}\n\n")
}

pub fn first_steps(options: &Options, settings: &Settings, bound: SocketAddr) -> String {
    let address = local_address(options, bound);
    let billet = std::env::args().next();
    // The hint names the command as it was called, since under `cargo run` it is not on the PATH. From the Python
    // package, the program is the interpreter instead.
    let billet = billet.filter(|program| program.ends_with("/billet")).unwrap_or("billet".into());
    let mut exports = String::new();
    if address.to_string() != Address::DEFAULT {
        exports += &format!("  export BILLET_ADDRESS={address}\n");
    }
    if uses_credentials(options) {
        exports += "  export BILLET_CREDENTIALS=DIR   # the `client` folder\n";
    } else if options.tls.is_some() {
        exports += "  export BILLET_TLS_CA=FILE   # the authority that signed the certificate\n";
    }
    // Output that is not a terminal may go to a log, so the status page's key is left out of it.
    let page = match io::stdout().is_terminal() {
        true => format!("The status page is at {}", page_link(&address, options.tls.is_some(), &options.token)),
        false => format!("`{billet} status --page` prints a link to the status page."),
    };
    format!(
        "\nBillet is up at {address}. In another terminal, try:\n\n{exports}  \
         {billet} run --array 1-10 -- echo task {{}}\n  \
         {billet} group create-or-get demo --bundle CPU=1\n  \
         {billet} run --group demo -- hostname\n  \
         {billet} status\n\n{}{page}\nCtrl-C stops it.\n\n",
        how_to_join(options, settings, bound)
    )
}
