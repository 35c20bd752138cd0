//! The form of a master's address.

use std::net::{Ipv6Addr, SocketAddr};

/// A master's address is not of the form HOST:PORT.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a master's address; write HOST:PORT, such as 10.0.0.1:7700 or [fd00::1]:7700"
)]
pub struct BadAddress(String);

/// Checks that `address` is a host name or IP address, and a port.
pub fn check_address(address: &str) -> Result<(), BadAddress> {
    let is_name = |host: &str| {
        (1..=253).contains(&host.len())
            && host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
    };
    let is_v6 = |host: &str| {
        let inner = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        inner.is_some_and(|inner| inner.parse::<Ipv6Addr>().is_ok())
    };
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok_and(|p| p != 0);
    let anywhere = address.parse::<SocketAddr>().is_ok_and(|parsed| parsed.ip().is_unspecified());
    match address.rsplit_once(':') {
        Some((host, port)) if (is_name(host) || is_v6(host)) && is_port(port) && !anywhere => {
            Ok(())
        }
        _ => Err(BadAddress(address.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_is_a_host_and_a_port() {
        for good in ["10.0.0.1:7700", "[::1]:1", "m-1.example.org:65535", "localhost:80"] {
            assert!(super::check_address(good).is_ok(), "{good}");
        }
        for bad in ["", "m", "m:", ":1", "m:0", "m:65536", "::1:7", "http://m:1", "0.0.0.0:7"] {
            assert!(super::check_address(bad).is_err(), "{bad}");
        }
    }
}
