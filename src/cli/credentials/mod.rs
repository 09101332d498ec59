//! `billet credentials`.

mod rotation;

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use itertools::Itertools;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

use self::rotation::Step;
use super::{ExitCode, SUCCESS, Usage, output::hint};
use crate::{
    client::credential_files as files,
    model::Address,
    system,
    transport::{Token, tls},
    wire::values::random_id,
};

/// The certificate names these too, so that it works on the server's own machine and through a forwarded port.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

const ROLES: [&str; 2] = ["server", "client"];

#[derive(Args)]
#[command(after_help = "\
Example:
  billet credentials secrets --host head.example.org
  billet serve --listen 0.0.0.0:7380 --credentials secrets/server
  billet agent --address head.example.org:7380 --credentials secrets/client")]
pub struct Credentials {
    /// Where to make the folders `server` and `client`
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// A name or IP address at which clients or standbys reach a server. Can be repeated, and can start with "*."
    #[arg(long, required_unless_present = "rotate", value_parser = parse_host)]
    host: Vec<String>,
    /// How long the certificates are valid
    #[arg(long, default_value_t = 3650, value_parser = clap::value_parser!(u16).range(1..))]
    days: u16,
    /// Replace the credentials in DIR while a cluster uses them. Copy the folders out after each of the three steps
    #[arg(long, value_enum, value_name = "STEP")]
    rotate: Option<Step>,
}

fn parse_host(host: &str) -> Result<String, &'static str> {
    let address = Address { host: host.strip_prefix("*.").unwrap_or(host).into(), port: 1, tls: None };
    let is_valid = address.to_string().parse::<Address>().is_ok();
    is_valid.then(|| host.into()).ok_or("give a name or an IP address, with no port")
}

impl Credentials {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.rotate {
            Some(Step::Switch | Step::Finish) if !self.host.is_empty() => {
                return Err(Usage("give --host with --rotate begin".into()).into());
            }
            Some(step) => rotation::take_step(step, &self.directory, |next| self.renew_into(next))?,
            None => {
                self.generate(&self.directory, &self.host)?;
                self.print_next_steps();
            }
        }
        Ok(SUCCESS)
    }

    /// The hosts stay the same unless others are given.
    fn renew_into(&self, directory: &Path) -> anyhow::Result<()> {
        let present = tls::hosts_in(&self.directory.join("server").join(files::SERVER_CERTIFICATE))?;
        self.generate(directory, if self.host.is_empty() { &present } else { &self.host })
    }

    fn generate(&self, directory: &Path, hosts: &[String]) -> anyhow::Result<()> {
        let [server, client] = ROLES.map(|role| directory.join(role));
        if let Some(taken) = [&server, &client].into_iter().find(|folder| folder.exists()) {
            let message = format!(
                "{} exists, and a cluster may depend on it; choose another DIR, or see --rotate",
                taken.display()
            );
            return Err(Usage(message).into());
        }
        // The authority's key is not kept, so nothing can be signed later. Its name is unique, since OpenSSL tells two
        // authorities in one file apart by that.
        let mut authority = self.parameters(&format!("Billet authority {:016x}", random_id()), Vec::new(), &[])?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let issue = |parameters: CertificateParams| {
            let key = KeyPair::generate()?;
            anyhow::Ok((parameters.signed_by(&key, &authority)?.pem(), key.serialize_pem()))
        };
        let hosts = hosts.iter().cloned().chain(LOOPBACK.map(Into::into)).unique().collect();
        // The server's certificate is valid for clients too, since etcd members also use theirs to call each other.
        let both = [ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let (certificate, key) = issue(self.parameters("Billet server", hosts, &both)?)?;
        let identity = issue(self.parameters("Billet client", Vec::new(), &both[1..])?)?;

        let token = Token::generate();
        let authority = authority.pem();
        let identity = identity.0 + &identity.1;
        let common = [(files::TOKEN, token.text()), (files::AUTHORITY, &authority), (files::IDENTITY, &identity)];
        write(&client, &common)?;
        write(&server, &common)?;
        write(&server, &[(files::SERVER_CERTIFICATE, &certificate), (files::SERVER_KEY, &key)])
    }

    fn parameters(
        &self,
        name: &str,
        hosts: Vec<String>,
        purposes: &[ExtendedKeyUsagePurpose],
    ) -> anyhow::Result<CertificateParams> {
        let mut parameters = CertificateParams::new(hosts)?;
        let now = OffsetDateTime::now_utc();
        parameters.distinguished_name.push(DnType::CommonName, name);
        // It is valid from yesterday, for machines whose clocks are behind.
        parameters.not_before = now - Duration::DAY;
        parameters.not_after = now + Duration::days(self.days.into());
        parameters.extended_key_usages = purposes.into();
        parameters.use_authority_key_identifier_extension = true;
        Ok(parameters)
    }

    fn print_next_steps(&self) {
        let [server, client] =
            ROLES.map(|role| shell_words::quote(&self.directory.join(role).to_string_lossy()).into_owned());
        let address = Address { host: self.host[0].replace('*', "NAME"), port: 7380, tls: None };
        hint(&format!(
            "Whoever has either folder can run code on every node.\n\n\
             On the server:\n  billet serve --listen 0.0.0.0:7380 --credentials {server}\n\
             On nodes and clients, with a copy of {client}:\n  \
             export BILLET_ADDRESS={address} BILLET_CREDENTIALS={client}\n  billet agent\n\
             On Kubernetes:\n  kubectl -n billet create secret generic billet-server --from-file={server}\n  \
             kubectl -n billet create secret generic billet-client --from-file={client}\n"
        ));
    }
}

fn write(folder: &Path, files: &[(&str, &str)]) -> anyhow::Result<()> {
    files.iter().try_for_each(|(name, text)| {
        let path = folder.join(name);
        system::write_private(&path, text.trim_end(), false).with_context(|| format!("cannot write {}", path.display()))
    })
}
