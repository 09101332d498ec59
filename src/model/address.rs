//! The one parser of network addresses.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use super::{Error, Result};

/// `HOST:PORT`, with `http://` or `https://` in front if wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    /// What the scheme says, if there is one.
    pub tls: Option<bool>,
}

impl Address {
    pub const DEFAULT: &str = "127.0.0.1:7380";

    /// Whether it is known, without asking DNS, never to leave this machine.
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    }

    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self { host: socket.ip().to_string(), port: socket.port(), tls: None }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let problem = |problem: String| Error::invalid(format!("the address {text:?} {problem}"));
        let (tls, rest) = match text.trim().split_once("://") {
            None => (None, text.trim()),
            Some(("http", rest)) => (Some(false), rest),
            Some(("https", rest)) => (Some(true), rest),
            Some((scheme, _)) => {
                return Err(problem(format!("has the scheme {scheme}; use http://, https:// or none")));
            }
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let no_port = |host: &str| problem(format!("has no port; write it as HOST:PORT, such as {host}:7380"));
        if rest.parse::<Ipv6Addr>().is_ok() {
            return Err(no_port(&format!("[{rest}]")));
        }
        let (host, port) = match rest.rsplit_once(':') {
            _ if rest.is_empty() => return Err(no_port("127.0.0.1")),
            Some((host, "")) => return Err(no_port(host)),
            Some(parts) if !rest.ends_with(']') => parts,
            _ => return Err(no_port(rest)),
        };
        let port =
            port.parse().map_err(|_| problem(format!("has the port {port:?}, which is not a number up to 65535")))?;
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match bracketed.filter(|host| host.parse::<Ipv6Addr>().is_ok()).or(is_name.then_some(host)) {
            Some(host) => Ok(Self { host: host.into(), port, tls }),
            None => Err(problem(format!(
                "has no valid host; write it as HOST:PORT, such as 127.0.0.1:{port} or [::1]:{port}"
            ))),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = self.tls.map_or("", |tls| if tls { "https://" } else { "http://" });
        write!(f, "{scheme}{}", self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_they_were_written() {
        for text in ["127.0.0.1:7380", "[::1]:7380", "https://head.example:1", "http://[::]:0"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_missing_port_shows_the_right_form() {
        for (text, form) in [
            ("head", "head:7380"),
            ("http://head/", "head:7380"),
            ("::1", "[::1]:7380"),
            ("[::1]", "[::1]:7380"),
            ("a:", "a:7380"),
        ] {
            let message = text.parse::<Address>().unwrap_err().message;
            assert!(message.contains("no port") && message.ends_with(form), "{message}");
        }
    }

    #[test]
    fn other_mistakes_are_refused() {
        for text in [":7380", "a:70000", "a:b", "grpc://a:1", "a b:1", "[a]:1", "a:1/path", "user@a:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
