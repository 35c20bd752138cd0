//! Which volume a name in a client's credential refers to.
//!
//! A credential can be issued before its volume exists, and without the masters. So it records when
//! it was granted its names. A name refers to the volume that had the name at that time, or else to
//! the next volume of that name.

use cairn_protocol::Level;
use cairn_security::{Access, Principal};

use crate::{State, stored::Volume};

const FREED_NAMES_MAX: usize = 65_536;

impl Volume {
    /// What `caller` may do with the volume's data.
    pub(crate) fn access(&self, caller: &Principal) -> Access {
        caller.access_to(&self.name, self.name_freed_unix_ms)
    }
}

impl State {
    /// Records when a volume was deleted. Below level 2, `unix_ms` is 0 and nothing is recorded.
    pub(crate) fn free_name(&mut self, name: &str, unix_ms: u64) {
        if unix_ms == 0 {
            return;
        }
        let freed = &mut self.cluster.freed_names;
        freed.insert(name.to_owned(), unix_ms);
        if freed.len() > FREED_NAMES_MAX {
            let oldest = freed.iter().min_by_key(|it| it.1).map(|it| it.0.clone());
            let dropped = oldest.and_then(|name| freed.remove(&name)).unwrap_or(0);
            let latest = &mut self.cluster.freed_names_dropped_unix_ms;
            *latest = dropped.max(*latest);
        }
    }

    /// Restoring a backup deletes the volumes that came after it, and nobody knows their names.
    pub(crate) fn free_all_names(&mut self, unix_ms: u64) {
        if self.level() > Level::FIRST {
            self.cluster.freed_names.clear();
            self.cluster.freed_names_dropped_unix_ms = unix_ms;
        }
    }

    /// For a new volume: the latest time at which another volume may have had its name.
    pub(crate) fn take_name(&mut self, name: &str) -> u64 {
        self.cluster.freed_names.remove(name).unwrap_or(self.cluster.freed_names_dropped_unix_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_forgotten_is_not_freed_any_earlier() {
        let mut state = State::default();
        state.free_name("first", 5);
        assert_eq!(state.take_name("unused"), 0);
        (0..FREED_NAMES_MAX).for_each(|n| state.free_name(&n.to_string(), 9));
        assert_eq!(state.cluster.freed_names.len(), FREED_NAMES_MAX);
        assert_eq!(["first", "7"].map(|name| state.take_name(name)), [5, 9]);

        state.cluster.level = 2;
        state.free_all_names(12);
        assert_eq!(["unused", "8"].map(|name| state.take_name(name)), [12, 12]);
    }
}
