//! The library's error type.

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cluster refused the call or the I/O, or the masters could not be reached.
    #[error(transparent)]
    Client(#[from] cairn_client::Error),
    #[error(transparent)]
    Config(#[from] cairn_config::Error),
    #[error(
        "the configuration names no `credential`; make one with `cairn init` or `cairn credential \
         issue`, and add credential = \"DIRECTORY\" above the first section"
    )]
    NoCredential,
    #[error("cannot use the credential: {0}")]
    Credential(cairn_security::Error),
    #[error(transparent)]
    Reactor(#[from] cairn_reactor::StartError),
    #[error("cannot start a thread: {0}")]
    Thread(std::io::Error),
    /// A panic has ended the thread that had the work, for example in a closure of the caller's.
    #[error("one of the client's threads has stopped; connect again")]
    Stopped,
}
