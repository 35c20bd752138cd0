//! A credential: a directory with a certificate, its key, and the authorities to trust. The files
//! are named as in a Kubernetes Secret.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, ServerConfig,
    client::Resumption,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::NoServerSessionStorage,
    version::TLS13,
};

use crate::{
    Error, Principal, Role, TrustError,
    certificate::{self, MALFORMED, NO_CERTIFICATE, Validity},
    records,
    verifier::{Verifier, provider},
};

pub const CERTIFICATE_FILE: &str = "tls.crt";
pub(crate) const KEY_FILE: &str = "tls.key";
pub(crate) const AUTHORITY_FILE: &str = "ca.crt";
const FILE_BYTES_MAX: u64 = 1 << 20;

/// The protocol that a TLS connection carries. ALPN makes a handshake fail if the two ends name
/// different protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsService {
    Grpc,
    Fabric,
    Nbd,
}

impl TlsService {
    fn protocols(self) -> Vec<Vec<u8>> {
        match self {
            Self::Grpc => vec![b"h2".into()],
            Self::Fabric => vec![b"cairn-fabric".into()],
            Self::Nbd => vec![b"nbd".into()],
        }
    }
}

/// The contents of a credential's files, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct CredentialFiles {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    pub authorities: Vec<u8>,
}

/// Refuses a secret file that other users can access. The group may, as a container's mount
/// requires.
pub(crate) fn read_file(path: PathBuf, is_secret: bool) -> Result<Vec<u8>, Error> {
    let read = || {
        let (file, mut bytes) = (File::open(&path)?, Vec::new());
        let mode = file.metadata()?.permissions().mode();
        file.take(FILE_BYTES_MAX).read_to_end(&mut bytes).map(|_| (mode, bytes))
    };
    match read() {
        Ok((mode, _)) if is_secret && mode & 0o007 != 0 => Err(Error::Exposed(path)),
        Ok((_, bytes)) => Ok(bytes),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            Err(Error::Forbidden(path))
        }
        Err(cause) => Err(Error::Read(path, cause)),
    }
}

impl CredentialFiles {
    pub fn read(directory: &Path) -> Result<Self, Error> {
        Ok(Self {
            certificate: read_file(directory.join(CERTIFICATE_FILE), false)?,
            key: read_file(directory.join(KEY_FILE), true)?,
            authorities: read_file(directory.join(AUTHORITY_FILE), false)?,
        })
    }
}

/// A credential whose files have been validated against each other, and its TLS configurations.
pub(crate) struct Credential {
    pub files: CredentialFiles,
    pub principal: Principal,
    pub validity: Validity,
    /// The validity of the longest-lived root, or of an intermediate authority that expires sooner.
    pub authority_validity: Validity,
    /// `clients` and `servers` are indexed by [`TlsService`].
    pub clients: [Arc<ClientConfig>; 3],
    pub servers: [Arc<ServerConfig>; 3],
}

fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty())
}

impl Credential {
    /// Validates `files`. `directory` is used only in error messages.
    pub fn new(files: CredentialFiles, directory: &Path) -> Result<Self, Error> {
        let fault = |file, text: &str| Error::Unusable(directory.join(file), text.to_owned());
        let own_fault = |text: &str| fault(CERTIFICATE_FILE, text);
        let chain = certificates(&files.certificate).ok_or_else(|| own_fault(NO_CERTIFICATE))?;
        let roots = certificates(&files.authorities);
        let roots = roots.ok_or_else(|| fault(AUTHORITY_FILE, NO_CERTIFICATE))?;
        let key = PrivateKeyDer::from_pem_slice(&files.key);
        let key = key.map_err(|_| fault(KEY_FILE, "holds no unencrypted key in PEM form"))?;
        let principal = certificate::principal(&chain[0]).map_err(|text| own_fault(&text))?;

        let anchor = |der| webpki::anchor_from_trusted_cert(der).map(|anchor| anchor.to_owned());
        let anchors: Result<_, _> = roots.iter().map(anchor).collect();
        let provider = Arc::new(provider());
        let verifier = Arc::new(Verifier {
            anchors: anchors.map_err(|_| fault(AUTHORITY_FILE, MALFORMED))?,
            cluster: principal.cluster.clone(),
            algorithms: provider.signature_verification_algorithms,
        });
        // Report a certificate that peers would refuse here, where the operator can fix it.
        for as_server in [false].into_iter().chain((principal.role == Role::Node).then_some(true)) {
            let result = verifier.verify(&chain[0], &chain[1..], crate::unix_s(), as_server);
            result.map_err(|rejection| match rejection {
                TrustError::UnknownAuthority => {
                    own_fault("was not issued by an authority in ca.crt")
                }
                other => own_fault(&other.to_string()),
            })?;
        }

        let key_mismatch = |error| fault(KEY_FILE, &format!("is not the key of tls.crt ({error})"));
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(key_mismatch)?;
        // Without resumption, every connection has its certificates checked and keys of its own.
        (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
        let server = |service: TlsService| {
            let mut provider = CryptoProvider::clone(&provider);
            if service == TlsService::Nbd {
                provider.cipher_suites.retain(|suite| records::supports(*suite));
            }
            let mut server = ServerConfig::builder_with_provider(provider.into())
                .with_protocol_versions(&[&TLS13])
                .expect("the provider has TLS 1.3")
                .with_client_cert_verifier(verifier.clone())
                .with_single_cert(chain.clone(), key.clone_key())
                .map_err(key_mismatch)?;
            server.send_tls13_tickets = 0;
            server.session_storage = Arc::new(NoServerSessionStorage {});
            server.alpn_protocols = service.protocols();
            Ok::<_, Error>(Arc::new(server))
        };
        let services = [TlsService::Grpc, TlsService::Fabric, TlsService::Nbd];
        let [grpc, fabric, nbd] = services.map(server);

        let validity = Validity::of(&chain[0]).ok_or_else(|| own_fault(MALFORMED))?;
        let root = roots.iter().filter_map(|der| Validity::of(der)).max_by_key(|it| it.until_s);
        let issuers = chain[1..].iter().filter_map(|der| Validity::of(der)).chain(root);
        Ok(Self {
            authority_validity: issuers.min_by_key(|it| it.until_s).unwrap_or(validity),
            clients: services.map(|service| {
                client.alpn_protocols = service.protocols();
                Arc::new(client.clone())
            }),
            servers: [grpc?, fabric?, nbd?],
            files,
            principal,
            validity,
        })
    }
}
