//! Channels between threads, real or simulated. They need no reactor, so either end may be on
//! another executor. A system call is made only to wake a thread that sleeps.

pub use self::oneshot::channel as oneshot;
use crate::sync::channel::{self, Remote};
pub use crate::sync::channel::{Closed, SendError, TrySendError};

/// The sending half of a queue, which can be cloned.
pub type Sender<T> = channel::Sender<T, Remote>;
/// The receiving half of a queue.
pub type Receiver<T> = channel::Receiver<T, Remote>;

/// A queue of at most `capacity` values. Memory is taken only as it fills.
pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    channel::queue(capacity)
}

/// One value from one thread to another.
pub mod oneshot {
    use std::pin::Pin;
    use std::sync::Arc;
    use std::task::{Context, Poll, Wake};

    use parking_lot::{Condvar, Mutex};

    pub use crate::sync::channel::Closed;
    use crate::sync::channel::{self, Remote};

    /// The sending half.
    pub type Sender<T> = channel::OnceSender<T, Remote>;
    /// The receiving half: a future of `Result<T, Closed>`.
    pub type Receiver<T> = channel::OnceReceiver<T, Remote>;

    /// A new pair.
    pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
        channel::once()
    }

    /// Not `thread::park`, which panics in a C program's destructors of thread-specific data.
    #[derive(Default)]
    struct Unparker {
        is_woken: Mutex<bool>,
        woken: Condvar,
    }

    impl Unparker {
        fn park(&self) {
            let mut is_woken = self.is_woken.lock();
            self.woken.wait_while(&mut is_woken, |is_woken| !*is_woken);
            *is_woken = false;
        }
    }

    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            *self.is_woken.lock() = true;
            self.woken.notify_one();
        }
    }

    impl<T> Receiver<T> {
        /// Blocks a thread that runs no executor until the value comes.
        pub fn wait(mut self) -> Result<T, Closed> {
            let unparker = Arc::new(Unparker::default());
            let waker = unparker.clone().into();
            loop {
                match Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                    Poll::Ready(result) => return result,
                    Poll::Pending => unparker.park(),
                }
            }
        }
    }
}
