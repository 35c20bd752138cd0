//! Setting a store aside. The running master records the request in a file, and carries it out at
//! its next start, so a crash at any point only repeats a step.

use std::{
    fs::{self, File},
    path::Path,
};

use cairn_metadata::Backup;
use cairn_protocol::Level;

use super::{FILE_NAME, REJOINING, Result, Store, create, lock_directory, offline, write_record};
use crate::{codec::Peer, proto};

/// Where the earlier store stays, until the next reset.
const SET_ASIDE: &str = "set-aside";

/// What replaces a store that is set aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    /// The master keeps its state, in a new group of one.
    SingleMember,
    /// The master gets a new identifier, and belongs to no group.
    Blank,
    /// The master keeps its identifier and its vote. The leader sends the log and snapshot again.
    EmptyLog,
}

impl Reset {
    const ALL: [Self; 3] = [Self::SingleMember, Self::Blank, Self::EmptyLog];

    /// The name of the request's file, and its new name once the store has been moved.
    fn files(self) -> [String; 2] {
        let name = match self {
            Self::SingleMember => "reset-alone",
            Self::Blank => "reset-blank",
            Self::EmptyLog => "reset-empty",
        };
        [name.to_owned(), format!("{name}.begun")]
    }

    pub fn request(self, directory: &Path) -> Result<()> {
        File::create(directory.join(&self.files()[0]))?;
        sync(directory)
    }

    /// Carries out the reset that has been requested, if any.
    pub fn finish(directory: &Path, owner: &str) -> Result<()> {
        let (path, aside) = (directory.join(FILE_NAME), directory.join(SET_ASIDE));
        for reset in Self::ALL {
            let [requested, begun] = reset.files().map(|name| directory.join(name));
            if requested.try_exists()? {
                let _locks = (lock_directory(directory)?, lock_directory(&aside)?);
                if path.try_exists()? {
                    fs::rename(&path, aside.join(FILE_NAME))?;
                }
                sync(&aside).and_then(|()| sync(directory))?;
                fs::rename(requested, &begun)?;
                sync(directory)?;
            }
            if begun.try_exists()? {
                if !path.try_exists()? {
                    reset.rebuild(directory, &aside, owner)?;
                }
                fs::remove_file(begun)?;
                sync(directory)?;
            }
        }
        Ok(())
    }

    fn rebuild(self, directory: &Path, aside: &Path, owner: &str) -> Result<()> {
        match self {
            Self::Blank => {
                let (_lock, id) = (lock_directory(directory)?, fastrand::u64(1..));
                create(&directory.join(FILE_NAME), owner, id, Level::FIRST, |it| {
                    write_record(it, REJOINING, &proto::Blank {})
                })
            }
            Self::SingleMember => {
                let (state, unix_s) = offline::read_state(aside, owner)?;
                // A group of one does not need its own address, and learns it when it adds the other
                // masters.
                let member = Peer { name: owner.to_owned(), address: String::new() };
                offline::create_restored(directory, member, Backup::of(state, unix_s))
            }
            Self::EmptyLog => {
                let (_lock, old) = (lock_directory(directory)?, Store::open(aside, owner)?);
                let vote = old.record::<proto::Ballot>("vote")?;
                create(&directory.join(FILE_NAME), owner, old.id(), old.level(), |it| {
                    vote.map_or(Ok(()), |vote| write_record(it, "vote", &vote))
                })
            }
        }
    }
}

fn sync(directory: &Path) -> Result<()> {
    Ok(File::open(directory)?.sync_all()?)
}
