//! Waiting between the tasks of one thread, with no lock. Every wait may be dropped safely.

pub(crate) mod channel;
mod mutex;
mod notify;
mod semaphore;

pub use mutex::{Mutex, MutexGuard};
pub use notify::{Notified, Notify};
pub use semaphore::{Acquire, Permit, Semaphore};

/// One value from one task to another.
pub mod oneshot {
    pub use super::channel::Closed;
    use super::channel::{self, Local};

    /// The sending half.
    pub type Sender<T> = channel::OnceSender<T, Local>;
    /// The receiving half: a future of `Result<T, Closed>`.
    pub type Receiver<T> = channel::OnceReceiver<T, Local>;

    /// A new pair.
    pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
        channel::once()
    }
}

/// A queue from many tasks to one.
pub mod mpsc {
    use super::channel::{self, Local};
    pub use super::channel::{SendError, TrySendError};

    /// The sending half, which can be cloned.
    pub type Sender<T> = channel::Sender<T, Local>;
    /// The receiving half.
    pub type Receiver<T> = channel::Receiver<T, Local>;

    /// A queue of at most `capacity` values. Memory is taken only as it fills.
    pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
        channel::queue(capacity)
    }
}
