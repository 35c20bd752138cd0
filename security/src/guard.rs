//! A process's credential, and the capability keys and revocations that it has from the masters.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    thread,
    time::{Duration, Instant, SystemTime},
};

use cairn_protocol::pb;
use parking_lot::Mutex;
use rustls::{ClientConfig, CommonState, ServerConfig};
use slab::Slab;

use crate::{
    CredentialId, Error, Principal, Role, TlsService, TrustError, certificate,
    credential::{Credential, CredentialFiles},
    metrics::CREDENTIAL,
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const REMINDER_INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// A process's security context: its credential, the public keys that verify capabilities, and the
/// revoked credentials. All of the process's threads share it.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}", self.principal().map(|own| own.to_string()))]
pub struct Guard(Arc<Shared>);

#[derive(Default)]
struct Shared {
    identity: Identity,
    trust: Mutex<TrustState>,
    /// Capability keys with lower identifiers are retired. The I/O path reads only this field.
    oldest_key: AtomicU64,
    generation: AtomicU64,
    wants_update: AtomicBool,
    waiters: Mutex<Slab<Waker>>,
}

/// How this process proves who it is.
#[derive(Default)]
enum Identity {
    #[default]
    None,
    /// There is no TLS. Without a principal, peers are not checked at all.
    #[cfg(feature = "simulation")]
    Simulated(Option<Principal>),
    Certificate(PathBuf, Mutex<Arc<Credential>>),
}

/// The masters' latest list of capability keys and revoked credentials.
#[derive(Default)]
struct TrustState {
    serial: u64,
    keys: BTreeMap<u64, Vec<u8>>,
    revoked: BTreeSet<CredentialId>,
}

impl Guard {
    /// Reads the credential in `directory`.
    pub fn load(directory: &Path) -> Result<Self, Error> {
        let credential = Arc::new(Credential::new(CredentialFiles::read(directory)?, directory)?);
        Ok(Self::new(Identity::Certificate(directory.into(), Mutex::new(credential))))
    }

    /// Fails every TLS handshake, so it can neither make nor accept a connection of the fabric.
    pub fn without_credential() -> Self {
        Self::new(Identity::None)
    }

    /// For simulations: believes the identity that a peer claims, and makes all other checks.
    #[cfg(feature = "simulation")]
    pub fn simulated(principal: Principal) -> Self {
        Self::new(Identity::Simulated(Some(principal)))
    }

    /// For tests that are not about security: checks nothing. No peer with a credential accepts it.
    #[cfg(feature = "simulation")]
    pub fn unchecked() -> Self {
        Self::new(Identity::Simulated(None))
    }

    fn new(identity: Identity) -> Self {
        Self(Arc::new(Shared { identity, ..Shared::default() }))
    }

    fn credential(&self) -> Option<Arc<Credential>> {
        let Identity::Certificate(_, credential) = &self.0.identity else { return None };
        Some(credential.lock().clone())
    }

    /// This process's principal, or `None` if it has no credential.
    pub fn principal(&self) -> Option<Principal> {
        self.simulated_principal().cloned().or_else(|| Some(self.credential()?.principal.clone()))
    }

    /// The principal that this process claims to be, in a simulation.
    #[inline]
    pub fn simulated_principal(&self) -> Option<&Principal> {
        match &self.0.identity {
            Identity::None | Identity::Certificate(..) => None,
            #[cfg(feature = "simulation")]
            Identity::Simulated(principal) => principal.as_ref(),
        }
    }

    /// Whether the fabric's connections begin with TLS, as they always do in a release.
    #[inline]
    pub fn needs_tls(&self) -> bool {
        matches!(self.0.identity, Identity::None | Identity::Certificate(..))
    }

    pub fn has_certificate(&self) -> bool {
        matches!(self.0.identity, Identity::Certificate(..))
    }

    /// Like [`Self::server_config`], returns `None` without a certificate.
    pub fn client_config(&self, service: TlsService) -> Option<Arc<ClientConfig>> {
        Some(self.credential()?.clients[service as usize].clone())
    }

    pub fn server_config(&self, service: TlsService) -> Option<Arc<ServerConfig>> {
        Some(self.credential()?.servers[service as usize].clone())
    }

    /// The peer of a finished handshake. This does not check for revocation.
    pub fn peer_of(connection: &CommonState) -> Principal {
        let own = connection.peer_certificates().and_then(<[_]>::first);
        let own = own.filter(|_| !connection.is_handshaking()).expect("a finished handshake");
        certificate::principal(own).expect("the verifier has read it")
    }

    /// When the peer's certificate stops being accepted: its expiry plus the leeway for clock skew.
    pub fn expiry_of(connection: &CommonState) -> SystemTime {
        let own = connection.peer_certificates().and_then(<[_]>::first);
        let until_s = own.and_then(|own| certificate::Validity::of(own)).map_or(0, |it| it.until_s);
        SystemTime::UNIX_EPOCH + Duration::from_secs(until_s + crate::verifier::LEEWAY_S)
    }

    /// Checks that the server at the other end of a connection is a node, and is not revoked.
    pub fn check_server(&self, peer: &Principal) -> Result<(), TrustError> {
        match peer.role {
            _ if self.is_revoked(peer.id) => Err(TrustError::Revoked),
            Role::Node => Ok(()),
            _ => Err(TrustError::NotANode),
        }
    }

    /// Changes whenever the credential or the revocations do, since a new handshake might then have
    /// another result.
    pub fn generation(&self) -> u64 {
        self.0.generation.load(Relaxed)
    }

    /// The request that fetches newer keys and revocations from the masters.
    pub fn trust_request(&self) -> pb::GetTrust {
        self.0.wants_update.store(false, Relaxed);
        pb::GetTrust { known_serial: self.trust_serial() }
    }

    /// The serial number of the newest update from the masters.
    pub fn trust_serial(&self) -> u64 {
        self.0.trust.lock().serial
    }

    /// Applies the masters' keys and revocations, unless they are no newer than the current ones.
    pub fn update_trust(&self, update: &pb::Trust) {
        let mut trust = self.0.trust.lock();
        if update.serial <= trust.serial {
            return;
        }
        let revoked = update.revoked.iter().filter_map(|it| CredentialId::from_bytes(&it.id));
        let revoked = revoked.collect();
        self.0.generation.fetch_add((revoked != trust.revoked).into(), Relaxed);
        let keys = update.keys.iter().map(|key| (key.id, key.public.clone())).collect();
        *trust = TrustState { serial: update.serial, keys, revoked };
        self.0.oldest_key.store(trust.keys.keys().next().copied().unwrap_or(0), Relaxed);
        drop(trust);
        self.wake_all();
    }

    pub fn is_revoked(&self, id: CredentialId) -> bool {
        self.0.trust.lock().revoked.contains(&id)
    }

    #[inline]
    pub(crate) fn is_retired(&self, key: u64) -> bool {
        key < self.0.oldest_key.load(Relaxed)
    }

    /// Looks up a capability key. An unknown key wakes [`Self::until_trust_is_stale`].
    pub(crate) fn public_key(&self, key: u64) -> Option<Vec<u8>> {
        let public = self.0.trust.lock().keys.get(&key).cloned();
        if public.is_none() && !self.0.wants_update.swap(true, Relaxed) {
            self.wake_all();
        }
        public
    }

    pub async fn until_revoked(&self, id: CredentialId) {
        self.until(|| self.is_revoked(id)).await;
    }

    /// Completes when a peer has presented a capability whose key this process does not know yet.
    pub async fn until_trust_is_stale(&self) {
        self.until(|| self.0.wants_update.load(Relaxed)).await;
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        struct Waiter<'a>(&'a Shared, usize);
        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                self.0.waiters.lock().remove(self.1);
            }
        }
        let waiter = Waiter(&self.0, self.0.waiters.lock().insert(Waker::noop().clone()));
        poll_fn(|cx| {
            waiter.0.waiters.lock()[waiter.1].clone_from(cx.waker());
            if condition() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn wake_all(&self) {
        let wakers: Vec<_> = self.0.waiters.lock().iter().map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Starts a thread that reloads the credential when its files change, and warns before it
    /// expires.
    pub fn watch(&self) -> std::io::Result<()> {
        self.report_expiry();
        let shared = Arc::downgrade(&self.0);
        thread::Builder::new().name("credential".into()).spawn(move || watch(&shared)).map(drop)
    }

    /// Returns whether the files had changed. After an error the old credential stays in use.
    pub(crate) fn reload(&self) -> Result<bool, Error> {
        let Identity::Certificate(directory, slot) = &self.0.identity else { return Ok(false) };
        let (files, old) = (CredentialFiles::read(directory)?, slot.lock().clone());
        if files == old.files {
            return Ok(false);
        }
        let new = Credential::new(files, directory)?;
        // Open connections keep the old credential, so a capability must be valid for both.
        if new.principal.subject() != old.principal.subject() {
            let text = format!("now holds {}; another name or role needs a restart", new.principal);
            return Err(Error::Unusable(directory.clone(), text));
        }
        *slot.lock() = Arc::new(new);
        self.0.generation.fetch_add(1, Relaxed);
        Ok(true)
    }

    /// Sets the expiry metrics, and returns which certificate is about to expire, if any.
    fn report_expiry(&self) -> Option<&'static str> {
        let (credential, mut expiring) = (self.credential()?, None);
        for (which, validity) in
            [("authority", credential.authority_validity), ("own", credential.validity)]
        {
            let until_s = validity.until_s.try_into().unwrap_or(i64::MAX);
            CREDENTIAL.expiry.with_label_values(&[which]).set(until_s);
            CREDENTIAL.expiring.with_label_values(&[which]).set(validity.is_expiring().into());
            expiring = validity.is_expiring().then_some(which).or(expiring);
        }
        expiring
    }
}

fn watch(shared: &Weak<Shared>) {
    let (mut faults, mut reminded) = (0, None::<Instant>);
    loop {
        thread::sleep(RELOAD_INTERVAL);
        let Some(guard) = shared.upgrade().map(Guard) else { return };
        let outcome = guard.reload();
        faults = if outcome.is_err() { faults + 1 } else { 0u64 };
        match outcome {
            Ok(true) => {
                let id = guard.principal().map(|own| own.id).unwrap_or_default();
                tracing::info!(%id, "using a new credential");
            }
            // Files that are replaced one by one mismatch for a moment, so ignore a single failure.
            Err(error) if faults == 2 => tracing::warn!("keeping the old credential: {error}"),
            _ => {}
        }
        CREDENTIAL.unusable.set((faults >= 2).into());
        if let Some(which) = guard.report_expiry()
            && reminded.is_none_or(|at| at.elapsed() > REMINDER_INTERVAL)
        {
            reminded = Some(Instant::now());
            tracing::warn!(certificate = which, "the credential is about to expire; renew it");
        }
    }
}
