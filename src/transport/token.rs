//! The cluster's token: where it is kept, how calls carry it, and how a server proves that it knows it.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use itertools::Itertools;
use ring::hmac;
use tonic::{
    Request, Status,
    metadata::{Ascii, MetadataValue},
    service::Interceptor,
};

use crate::{
    model::{Error, ErrorKind, Result},
    system::{read_file, state_directory, write_private},
};

/// The secret that lets a caller run code on every node. It never shows in `Debug` output.
#[derive(Clone)]
pub struct Token {
    text: String,
    header: MetadataValue<Ascii>,
    /// The further lines of its file. They count too, so that a running cluster can move from one token to another.
    others: Vec<Token>,
}

impl Token {
    /// Generates a token of 256 random bits.
    pub fn generate() -> Self {
        hex::encode(crate::wire::values::random::<32>()).parse().expect("hex digits make a token")
    }

    pub fn default_file() -> Result<PathBuf> {
        Ok(state_directory()?.join("token"))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_file("token file", path)?;
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.trim().lines().filter(|line| !line.trim().is_empty());
        let parse = |line: &str| line.parse::<Self>().map_err(|error| error.within(path.display()));
        let first = parse(lines.next().unwrap_or_default())?;
        Ok(Self { others: lines.map(parse).try_collect()?, ..first })
    }

    /// This token and the others of its file.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.others)
    }

    pub(crate) fn as_file(&self) -> String {
        self.all().map(Self::text).join("\n")
    }

    pub(crate) fn read_or_create(path: &Path) -> Result<Self> {
        if !path.exists() {
            write_private(path, Self::generate().text(), false).map_err(|error| {
                ErrorKind::Other.because(format!("cannot write the token file {}: {error}", path.display()))
            })?;
        }
        Self::read(path)
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn is_short(&self) -> bool {
        self.text.len() < 16
    }

    /// Whether an `authorization` header carries one of these tokens. Takes the same time however much of it is right.
    pub(crate) fn accepts(&self, header: &[u8]) -> bool {
        let presented = header.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        presented.is_some_and(|(_, token)| {
            self.all().any(|it| subtle::ConstantTimeEq::ct_eq(token, it.text.as_bytes()).into())
        })
    }

    /// A key that only opens the status page and the metrics. The token cannot be worked out from it.
    pub fn for_reading(&self) -> Self {
        hex::encode(&hmac::sign(&self.key(), b"billet reader").as_ref()[..16]).parse().expect("hex digits make a token")
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.text.as_bytes())
    }

    pub(crate) fn proof(&self, nonce: &[u8]) -> Vec<u8> {
        hmac::sign(&self.key(), &challenge(nonce)).as_ref().to_vec()
    }

    pub(crate) fn is_proved_by(&self, nonce: &[u8], proof: &[u8]) -> bool {
        hmac::verify(&self.key(), &challenge(nonce), proof).is_ok()
    }
}

fn challenge(nonce: &[u8]) -> Vec<u8> {
    [b"billet server proof:", nonce].concat()
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let is_plain = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        let header = format!("Bearer {text}").parse().ok().filter(|_| is_plain);
        let mut header: MetadataValue<Ascii> =
            header.ok_or_else(|| Error::invalid("a token is one word of printable ASCII"))?;
        header.set_sensitive(true);
        Ok(Self { text: text.into(), header, others: Vec::new() })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(…)")
    }
}

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.header.clone());
        Ok(request)
    }
}
