//! Verifying peers' certificates.
//!
//! A peer is identified by the role in its certificate and not by a host name, so nodes can move.

use std::{sync::Arc, time::Duration};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use webpki::{EndEntityCert, KeyUsage};

use crate::{Role, certificate};

/// The clock skew that is tolerated, whichever authority issued the certificate.
pub(crate) const LEEWAY_S: u64 = 15 * 60;

/// Why a credential is not accepted. Each message completes "the credential ...".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TrustError {
    #[error("is from another authority, and so of another cluster")]
    UnknownAuthority,
    #[error("is for the cluster {theirs}, not for {ours}")]
    WrongCluster { ours: String, theirs: String },
    #[error("has expired; run `cairn credential renew`, or correct the clock")]
    Expired,
    #[error("is not valid yet; correct the clock")]
    NotYetValid,
    #[error("is not a node's")]
    NotANode,
    #[error("has been revoked")]
    Revoked,
    #[error("{0}")]
    Other(String),
}

// The provider is deprecated only for lacking a post-quantum key exchange, which
// docs/guide/security.md lists as a limit.
#[allow(deprecated)]
pub(crate) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Describes a TLS failure for an operator.
pub fn explain_tls_error(error: &std::io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::Other(OtherError(rejection)))) => {
            format!("the peer's credential {rejection}")
        }
        Some(Error::NoCertificatesPresented) => "the peer has shown no credential".to_owned(),
        Some(Error::AlertReceived(alert)) => {
            format!("the peer does not accept this credential ({alert:?}); its log says why")
        }
        Some(other) => format!("TLS has failed: {other}"),
        None => error.to_string(),
    }
}

impl From<TrustError> for Error {
    fn from(rejection: TrustError) -> Self {
        CertificateError::Other(OtherError(Arc::new(rejection))).into()
    }
}

/// Accepts certificates that chain to one of `anchors` and name `cluster`.
#[derive(Debug)]
pub(crate) struct Verifier {
    pub anchors: Vec<TrustAnchor<'static>>,
    pub cluster: String,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn verify(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        now_s: u64,
        as_server: bool,
    ) -> Result<(), TrustError> {
        let parsed = EndEntityCert::try_from(leaf);
        let parsed = parsed.map_err(|_| TrustError::Other(certificate::MALFORMED.to_owned()))?;
        let usage = if as_server { KeyUsage::server_auth() } else { KeyUsage::client_auth() };
        let check_at = |seconds| {
            let (algorithms, time) =
                (self.algorithms.all, UnixTime::since_unix_epoch(Duration::from_secs(seconds)));
            parsed.verify_for_usage(algorithms, &self.anchors, chain, time, usage, None, None)
        };
        let path = check_at(now_s).or_else(|error| match error {
            webpki::Error::CertExpired { not_after, .. } => {
                check_at(not_after.as_secs().max(now_s.saturating_sub(LEEWAY_S)))
            }
            webpki::Error::CertNotValidYet { .. } => check_at(now_s + LEEWAY_S),
            other => Err(other),
        });
        path.map_err(|error| match error {
            webpki::Error::CertExpired { .. } => TrustError::Expired,
            webpki::Error::CertNotValidYet { .. } => TrustError::NotYetValid,
            webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => {
                TrustError::UnknownAuthority
            }
            other => TrustError::Other(format!("is not valid: {other}")),
        })?;
        let principal = certificate::principal(leaf).map_err(TrustError::Other)?;
        if principal.cluster != self.cluster {
            let (ours, theirs) = (self.cluster.clone(), principal.cluster);
            return Err(TrustError::WrongCluster { ours, theirs });
        }
        if as_server && principal.role != Role::Node { Err(TrustError::NotANode) } else { Ok(()) }
    }
}

/// The methods that `ServerCertVerifier` and `ClientCertVerifier` have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(leaf, chain, now.as_secs(), true)?;
        Ok(ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, chain, now.as_secs(), false)?;
        Ok(ClientCertVerified::assertion())
    }

    signatures!();
}
