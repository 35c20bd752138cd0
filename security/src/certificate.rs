//! What Cairn reads from a certificate. Nothing here checks a signature.

use std::{fs, net::IpAddr, path::Path};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use webpki::EndEntityCert;
use yasna::{parse_der, tags::TAG_UTCTIME};

use crate::{CredentialId, Error, Principal};

/// A certificate counts as expiring for this long before its end, or for the last quarter of its
/// lifetime if that is shorter.
const WARNING_S: u64 = 30 * 24 * 3600;

/// The fields of a credential's certificate that commands list.
#[derive(Clone, Debug)]
pub struct Certificate {
    pub principal: Principal,
    pub begins_unix_s: u64,
    pub expires_unix_s: u64,
    pub is_expiring: bool,
    /// The host names and addresses that the certificate is valid for.
    pub hosts: Vec<String>,
}

impl Certificate {
    /// Reads the first certificate in a PEM file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = fs::read(path).map_err(|cause| Error::Read(path.into(), cause))?;
        let parse = || {
            let der = CertificateDer::from_pem_slice(&text).map_err(|_| NO_CERTIFICATE)?;
            let validity = Validity::of(&der).ok_or(MALFORMED)?;
            let (expires_unix_s, is_expiring) = (validity.until_s, validity.is_expiring());
            let hosts = hosts(&der).unwrap_or_default();
            let (principal, begins_unix_s) = (principal(&der)?, validity.from_s);
            Ok(Self { principal, begins_unix_s, expires_unix_s, is_expiring, hosts })
        };
        parse().map_err(|fault| Error::Unusable(path.into(), fault))
    }
}

pub(crate) const NO_CERTIFICATE: &str = "holds no certificate in PEM form";
pub(crate) const MALFORMED: &str = "is not a well-formed X.509 v3 certificate";

pub(crate) fn principal(der: &CertificateDer) -> Result<Principal, String> {
    let certificate = EndEntityCert::try_from(der).map_err(|_| MALFORMED)?;
    let id = CredentialId::of(&certificate.subject_public_key_info());
    let from_ms = Validity::of(der).ok_or(MALFORMED)?.from_s.saturating_mul(1000);
    Principal::from_uris(certificate.valid_uri_names(), from_ms, id)
}

/// The subject's key, without its algorithm.
pub(crate) fn public_key(der: &CertificateDer) -> Option<Vec<u8>> {
    let info = items(&EndEntityCert::try_from(der).ok()?.subject_public_key_info())?;
    parse_der(info.last()?, |reader| reader.read_bitvec_bytes()).ok().map(|(bytes, _)| bytes)
}

/// The items of a DER sequence.
fn items(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    parse_der(der, |reader| reader.collect_sequence_of(|item| item.read_der())).ok()
}

fn contents(der: &[u8]) -> Option<Vec<u8>> {
    parse_der(der, |reader| reader.read_tagged_der()).ok().map(|tagged| tagged.value().to_vec())
}

fn hosts(certificate: &[u8]) -> Option<Vec<String>> {
    const ALTERNATIVE_NAMES: [u8; 5] = [0x06, 0x03, 0x55, 0x1d, 0x11];
    const DNS_NAME: u8 = 0x82;
    const IP_ADDRESS: u8 = 0x87;
    let extensions = items(&contents(items(items(certificate)?.first()?)?.last()?)?)?;
    let mut extensions = extensions.iter().filter_map(|extension| items(extension));
    let names = extensions.find(|it| it.first().is_some_and(|id| *id == ALTERNATIVE_NAMES))?;
    let host = |name: &Vec<u8>| match (*name.first()?, contents(name)?) {
        (DNS_NAME, text) => String::from_utf8(text).ok(),
        (IP_ADDRESS, bytes) => (<[u8; 4]>::try_from(&*bytes).map(IpAddr::from))
            .or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from))
            .map(|address| address.to_string())
            .ok(),
        _ => None,
    };
    Some(items(&contents(names.last()?)?)?.iter().filter_map(host).collect())
}

/// A certificate's validity period, in seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Validity {
    pub from_s: u64,
    pub until_s: u64,
}

impl Validity {
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let fields = items(items(certificate)?.first()?)?;
        // The validity follows an optional version, the serial number, the algorithm and the
        // issuer.
        let has_version = fields.first()?.first() == Some(&0xa0);
        let times = items(fields.get(3 + usize::from(has_version))?)?;
        let time = |der: &Vec<u8>| {
            let seconds = parse_der(der, |reader| match reader.lookahead_tag()? {
                TAG_UTCTIME => Ok(reader.read_utctime()?.datetime().unix_timestamp()),
                _ => Ok(reader.read_generalized_time()?.datetime().unix_timestamp()),
            });
            seconds.ok().map(|seconds| seconds.try_into().unwrap_or(0))
        };
        Some(Self { from_s: time(times.first()?)?, until_s: time(times.get(1)?)? })
    }

    pub fn is_expiring(self) -> bool {
        let warning_s = WARNING_S.min(self.until_s.saturating_sub(self.from_s) / 4);
        crate::unix_s() + warning_s >= self.until_s
    }
}
