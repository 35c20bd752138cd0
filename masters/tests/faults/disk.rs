//! What each master's database file would hold after a power cut.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use fastrand::Rng;

use crate::network::Network;

const SECTOR_BYTES: usize = 512;

pub struct Disks {
    network: Arc<Network>,
    state: Mutex<State>,
}

struct State {
    disks: Vec<Disk>,
    scheduled: Option<PowerCut>,
}

struct Disk {
    path: PathBuf,
    /// The file as of its last flush, or as a power cut left it.
    durable: Vec<u8>,
    powered: bool,
}

struct PowerCut {
    victims: Vec<usize>,
    /// How many of the victims' flushes complete first.
    flushes_left: u32,
    rng: Rng,
}

impl Disks {
    pub fn new(files: impl Iterator<Item = PathBuf>, network: Arc<Network>) -> Self {
        let disks = files.map(|path| Disk { path, durable: Vec::new(), powered: true }).collect();
        Self { network, state: Mutex::new(State { disks, scheduled: None }) }
    }

    /// Stands in for the flush of `path` by `master`.
    pub fn flush(&self, master: usize, path: &Path) {
        let state = &mut *self.state.lock().unwrap();
        if path.file_name() != state.disks[master].path.file_name() {
            return;
        }
        match state.scheduled.as_mut().filter(|cut| cut.victims.contains(&master)) {
            Some(cut) if cut.flushes_left > 0 => cut.flushes_left -= 1,
            Some(_) => self.cut_power(state),
            None => {}
        }
        if state.disks[master].powered {
            state.disks[master].durable = fs::read(path).unwrap();
        }
    }

    pub fn schedule_power_cut(&self, victims: &[usize], mut rng: Rng) {
        let cut = PowerCut { victims: victims.to_vec(), flushes_left: rng.u32(..12), rng };
        self.state.lock().unwrap().scheduled = Some(cut);
    }

    pub fn is_cut_scheduled(&self) -> bool {
        self.state.lock().unwrap().scheduled.is_some()
    }

    /// Cuts the power now if no flush has done so. Returns each victim, its file, and what the file
    /// must hold when the victim starts again.
    pub fn finish_power_cut(&self) -> Vec<(usize, PathBuf, Vec<u8>)> {
        let state = &mut *self.state.lock().unwrap();
        self.cut_power(state);
        let victims = state.disks.iter().enumerate().filter(|(_, disk)| !disk.powered);
        victims.map(|(index, disk)| (index, disk.path.clone(), disk.durable.clone())).collect()
    }

    pub fn power_on(&self, master: usize) {
        self.state.lock().unwrap().disks[master].powered = true;
    }

    /// The victims run on until they are stopped, but nothing that they send or write counts.
    fn cut_power(&self, state: &mut State) {
        let Some(mut cut) = state.scheduled.take() else { return };
        cut.victims.iter().for_each(|&victim| self.network.unplug(victim));
        for victim in cut.victims {
            let disk = &mut state.disks[victim];
            tear(&mut disk.durable, &fs::read(&disk.path).unwrap(), &mut cut.rng);
            disk.powered = false;
        }
    }
}

/// Each sector that was written since the last flush, and the file's new length, may reach the disk.
fn tear(durable: &mut Vec<u8>, written: &[u8], rng: &mut Rng) {
    if rng.bool() {
        durable.resize(written.len(), 0);
    }
    let percent = rng.choice([0, 10, 50, 90, 100]).unwrap();
    for (old, new) in durable.chunks_mut(SECTOR_BYTES).zip(written.chunks(SECTOR_BYTES)) {
        if rng.u8(..100) < percent {
            old.copy_from_slice(new);
        }
    }
}
