//! Which volume a name in a client's credential refers to.
//!
//! A credential can be issued before its volume exists, and without the masters. So it records when
//! it was granted its names. A name refers to the volume that had the name at that time, or else to
//! the next volume of that name.

use cairn_protocol::Level;

use crate::stored::Cluster;

const FREED_NAMES_MAX: usize = 65_536;

impl Cluster {
    /// Records when a volume was deleted. Below level 2, `unix_ms` is 0 and nothing is recorded.
    pub fn free_name(&mut self, name: &str, unix_ms: u64) {
        if unix_ms == 0 {
            return;
        }
        let freed = &mut self.freed_names;
        freed.insert(name.to_owned(), unix_ms);
        if freed.len() > FREED_NAMES_MAX {
            let oldest = freed.iter().min_by_key(|it| it.1).map(|it| it.0.clone());
            let dropped = oldest.and_then(|name| freed.remove(&name)).unwrap_or(0);
            let latest = &mut self.freed_names_dropped_unix_ms;
            *latest = dropped.max(*latest);
        }
    }

    /// Restoring a backup deletes the volumes that came after it, and nobody knows their names.
    pub fn free_all_names(&mut self, unix_ms: u64) {
        if self.level() > Level::FIRST {
            self.freed_names.clear();
            self.freed_names_dropped_unix_ms = unix_ms;
        }
    }

    /// For a new volume: the latest time at which another volume may have had its name.
    pub fn take_name(&mut self, name: &str) -> u64 {
        self.freed_names.remove(name).unwrap_or(self.freed_names_dropped_unix_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_forgotten_is_not_freed_any_earlier() {
        let mut cluster = Cluster::default();
        cluster.free_name("first", 5);
        assert_eq!(cluster.take_name("unused"), 0);
        (0..FREED_NAMES_MAX).for_each(|n| cluster.free_name(&n.to_string(), 9));
        assert_eq!(cluster.freed_names.len(), FREED_NAMES_MAX);
        assert_eq!(["first", "7"].map(|name| cluster.take_name(name)), [5, 9]);

        cluster.level = 2;
        cluster.free_all_names(12);
        assert_eq!(["unused", "8"].map(|name| cluster.take_name(name)), [12, 12]);
    }
}
