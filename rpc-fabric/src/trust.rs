//! Keeps a process's trusted keys and revocations up to date.

use std::time::Duration;

use cairn_protocol::control::Masters;
use cairn_reactor::{next_tick, sleep, timeout_at};
use cairn_security::Guard;

const INTERVAL: Duration = Duration::from_secs(1);
/// Limits the rate of requests, however often peers present unknown keys.
const INTERVAL_MIN: Duration = Duration::from_millis(20);

/// Asks the masters for keys and revocations until they answer. A node does so before it listens.
pub async fn learn_trust(guard: &Guard, masters: &Masters) {
    loop {
        match masters.call(guard.trust_request()).await {
            Ok(trust) => return guard.update_trust(&trust),
            Err(_) => sleep(INTERVAL / 4).await,
        }
    }
}

/// Keeps asking, and never returns. While the masters are unreachable, their last answer applies.
pub async fn follow_trust(guard: Guard, masters: Masters) {
    loop {
        sleep(INTERVAL_MIN).await;
        timeout_at(next_tick(INTERVAL), guard.until_trust_is_stale()).await.ok();
        learn_trust(&guard, &masters).await;
    }
}
