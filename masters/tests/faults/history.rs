//! Checks that a history of creates and lists of volumes is linearizable.
//!
//! No volume is deleted, so the lists' lengths give their order, and each create that won its name
//! lies between the last list without it and the first with it. That leaves nothing to search: each
//! call takes effect as early as this order allows, which must be before it returned.

use std::{collections::BTreeMap, time::Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Created(Instant),
    Exists(Instant),
    /// The create may take effect at any later time, or never.
    Unknown,
}

#[derive(Debug)]
pub struct Create {
    pub name: String,
    /// Differs between the creates of one name.
    pub size_bytes: u64,
    pub began: Instant,
    pub reply: Reply,
}

pub struct List {
    /// The size of each volume.
    pub volumes: BTreeMap<String, u64>,
    pub began: Instant,
    pub ended: Instant,
}

/// One list must have begun after every create that got a reply had ended.
#[derive(Default)]
pub struct History {
    pub creates: Vec<Create>,
    pub lists: Vec<List>,
}

impl History {
    pub fn check(mut self) -> Result<(), String> {
        self.lists.sort_by_key(|list| (list.volumes.len(), list.began));
        // Each volume's size, and when it was created at the earliest.
        let mut created = BTreeMap::new();
        let mut now = None;
        for list in &self.lists {
            if let Some((name, _)) =
                created.iter().find(|&(&name, (size, _))| list.volumes.get(name) != Some(size))
            {
                return Err(format!("{name} is in one list, but not in another that is as long"));
            }
            let previous_list = now;
            for (name, &size) in &list.volumes {
                if !created.contains_key(name) {
                    let is_winner = |it: &&Create| it.name == *name && it.size_bytes == size;
                    let create = self.creates.iter().find(is_winner);
                    let began = create.ok_or(format!("nobody created {name}"))?.began;
                    created.insert(name, (size, previous_list.max(Some(began))));
                    now = now.max(Some(began));
                }
            }
            now = now.max(Some(list.began));
            if now > Some(list.ended) {
                return Err(format!("a list of {} volumes is out of order", list.volumes.len()));
            }
        }
        for create in &self.creates {
            let (should_win, ended) = match create.reply {
                Reply::Created(ended) => (true, ended),
                Reply::Exists(ended) => (false, ended),
                Reply::Unknown => continue,
            };
            let &(size, at) = created.get(&create.name).ok_or(format!("lost: {create:?}"))?;
            if (size == create.size_bytes) != should_win {
                return Err(format!("the wrong reply: {create:?}"));
            }
            if at > Some(ended) {
                return Err(format!("took effect after its reply: {create:?}"));
            }
        }
        Ok(())
    }
}

#[test]
fn the_check_finds_each_kind_of_wrong_history() {
    let start = Instant::now();
    let at = |seconds| start + std::time::Duration::from_secs(seconds);
    let (created, exists) = (|time| Reply::Created(at(time)), |time| Reply::Exists(at(time)));
    let (a1, a2, b1) = (("a", 1), ("a", 2), ("b", 1));
    type Volume = (&'static str, u64);
    let check = |creates: &[(Volume, u64, Reply)], lists: &[(&[Volume], u64, u64)]| {
        let creates = creates.iter().map(|&((name, size_bytes), began, reply)| Create {
            name: name.to_owned(),
            size_bytes,
            began: at(began),
            reply,
        });
        let lists = lists.iter().map(|&(volumes, began, ended)| List {
            volumes: volumes.iter().map(|&(name, size)| (name.to_owned(), size)).collect(),
            began: at(began),
            ended: at(ended),
        });
        History { creates: creates.collect(), lists: lists.collect() }.check()
    };
    let race = [(a1, 0, created(5)), (a2, 1, exists(3)), (b1, 0, Reply::Unknown)];
    assert_eq!(check(&race, &[(&[], 2, 4), (&[a1], 6, 7), (&[a1, b1], 8, 9)]), Ok(()));
    for (result, expected) in [
        (check(&race, &[(&[], 6, 7)]), "lost"),
        (check(&race, &[(&[], 4, 5), (&[a1], 6, 7)]), "after its reply"),
        (check(&race, &[(&[a2], 6, 7)]), "wrong reply"),
        (check(&race, &[(&[a1, b1], 6, 7), (&[a1], 8, 9)]), "out of order"),
        (check(&race, &[(&[a1], 1, 2), (&[b1], 1, 2), (&[a1, b1], 8, 9)]), "not in another"),
        (check(&race, &[(&[a1, ("c", 1)], 6, 7)]), "nobody created"),
        (check(&[(a1, 0, created(1)), (a2, 0, created(1))], &[(&[a1], 2, 3)]), "wrong reply"),
    ] {
        assert!(result.as_ref().is_err_and(|it| it.contains(expected)), "{result:?}, {expected}");
    }
}
