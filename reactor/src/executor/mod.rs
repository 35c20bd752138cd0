//! The run-to-completion executor, which knows nothing of the driver beneath it.
//!
//! `core` runs the tasks, and owns the tables in `inbox`, `op_table` and `timers`. The other
//! modules are the handles and futures that callers hold.

mod core;
mod handle;
mod inbox;
mod op;
mod op_table;
mod poller;
mod registration;
mod task;
mod timers;
mod watch;

pub(crate) use self::core::{Core, Idle};
pub use self::core::{Poller, defer, random, sabotaged};
pub use self::handle::Handle;
pub(crate) use self::op::Op;
pub use self::poller::{PollerGuard, register_poller};
pub(crate) use self::registration::Registration;
pub(crate) use self::task::run_main;
pub use self::task::{JoinHandle, Task, spawn, yield_now};
pub use self::watch::FdWatch;
