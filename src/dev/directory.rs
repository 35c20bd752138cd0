//! The files of a `cairn dev` directory. Each appears whole or not at all, so a first start that
//! was interrupted is simply carried on by the next.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{ErrorKind, Write},
    net::SocketAddr,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use cairn_process::print_stderr;
use cairn_reactor::net::UNIX_PATH_BYTES_MAX;
use cairn_security::Protection;
use cairn_security_cli::{ADMIN, AUTHORITY, CONFIG_FILE, CREDENTIALS};
use rustix::fs::{Advice, fadvise};
use toml::{Table, Value};

use super::{
    credentials,
    layout::{ClusterLayout, Process, Role, loopback},
    options::Options,
};

pub const CLUSTER_FILE: &str = "cluster.json";
const LAYOUT_FILE: &str = "dev.json";
const SOCKET_FILE: &str = "nbd.sock";
/// How long a `cairn dev` that was just killed, and its daemons, may take to release their locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A directory that no other `cairn dev` can open while this value lives.
pub struct Directory {
    path: PathBuf,
    handle: File,
}

impl Directory {
    pub fn open(path: &Path) -> Result<Self> {
        let path: PathBuf =
            std::path::absolute(path).context("--dir is empty")?.components().collect();
        ensure!(path.to_str().is_some(), "{path:?} is not UTF-8; choose another --dir");
        let socket = path.join(SOCKET_FILE);
        let bytes = socket.as_os_str().len();
        ensure!(
            bytes <= UNIX_PATH_BYTES_MAX,
            "the socket path {socket:?} is too long: it has {bytes} bytes and the limit is \
             {UNIX_PATH_BYTES_MAX}; choose a shorter --dir"
        );
        let handle = (DirBuilder::new().recursive(true).mode(0o700).create(&path))
            .and_then(|()| File::open(&path))
            .with_context(|| format!("cannot use {path:?} as a directory"))?;
        ensure!(
            lock(&handle)?,
            "{path:?} is in use by another `cairn dev`; stop that one, or choose another --dir"
        );
        Ok(Self { path, handle })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join(SOCKET_FILE)
    }

    pub fn config_of(&self, process: &Process) -> PathBuf {
        self.path.join(format!("{}.toml", process.name))
    }

    pub fn log_of(&self, process: &Process) -> PathBuf {
        self.path.join(format!("{}.log", process.name))
    }

    pub fn disk_of(&self, process: &Process) -> Option<PathBuf> {
        process.is(Role::ChunkServer).then(|| self.path.join(disk_name(process)))
    }

    /// The layout of the cluster that is here, if there is one.
    pub fn layout(&self) -> Result<Option<ClusterLayout>> {
        let path = self.path.join(LAYOUT_FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        ClusterLayout::parse(&bytes).map(Some).with_context(|| format!("cannot read {path:?}"))
    }

    /// Makes sure that a new cluster would overwrite nothing.
    pub fn check_no_overwrite(&self, layout: &ClusterLayout) -> Result<()> {
        let own =
            layout.processes.iter().flat_map(|p| [self.config_of(p), self.path.join(&p.name)]);
        let shared = [CONFIG_FILE, CLUSTER_FILE, AUTHORITY, CREDENTIALS];
        for path in own.chain(shared.map(|name| self.path.join(name))) {
            ensure!(
                path.symlink_metadata().is_err(),
                "{path:?} exists, but no {LAYOUT_FILE} says that `cairn dev` made it; choose another --dir"
            );
        }
        Ok(())
    }

    /// Makes sure that no daemon of this directory, such as one restarted by hand, is still
    /// running.
    pub fn check_stopped(&self, layout: &ClusterLayout) -> Result<()> {
        for process in &layout.processes {
            let (name, config) = (&process.name, self.config_of(process));
            if let Ok(file) = File::open(&config) {
                ensure!(lock(&file)?, "{name} is still running from {config:?}; stop it first");
            }
        }
        Ok(())
    }

    pub fn save_layout(&self, layout: &ClusterLayout) -> Result<()> {
        self.write(&self.path.join(LAYOUT_FILE), &(serde_json::to_string_pretty(layout)? + "\n"))
    }

    /// Brings the addresses in every configuration file up to date, and keeps the user's settings.
    pub fn write_configs(
        &self,
        layout: &ClusterLayout,
        nbd: Option<SocketAddr>,
        &Options { rdma, protection, no_shared_memory, .. }: &Options,
    ) -> Result<()> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / layout.processes.len()).clamp(1, 4);
        let masters = Value::from(layout.master_addresses());
        self.update(&self.path.join(CONFIG_FILE), Table::new(), |file| {
            file.insert("masters".into(), masters.clone());
            file.entry("credential").or_insert(credentials::path_of(ADMIN).into());
            file.entry("authority").or_insert(AUTHORITY.into());
            set_fabric(file, "shared_memory", no_shared_memory.then_some(false));
        })?;
        for (nth, process) in layout.processes.iter().enumerate() {
            // Converged processes take the two addresses in turn.
            let nic = match (process.is(Role::BlockServer), process.is(Role::ChunkServer)) {
                (false, false) => None,
                (true, true) => rdma.map(|addresses| addresses[nth % 2]),
                (_, stores) => rdma.map(|addresses| addresses[usize::from(stores)]),
            };
            self.update(&self.config_of(process), initial_config(process, threads), |file| {
                file.insert("masters".into(), masters.clone());
                file.entry("credential").or_insert(credentials::path_of(&process.name).into());
                if process.is(Role::ChunkServer) {
                    file.entry("failure_domain").or_insert(process.name.as_str().into());
                }
                set_fabric(file, "protection", protection.map(Protection::name));
                set_fabric(file, "shared_memory", no_shared_memory.then_some(false));
                file.insert("metrics".into(), loopback(process.metrics_port).into());
                let at =
                    |port| nic.map_or(loopback(port), |ip| SocketAddr::new(ip, port).to_string());
                let port = process.port.map(at);
                set_rdma(file, nic.is_some());
                match file.get_mut("master").and_then(Value::as_table_mut) {
                    Some(master) => set(master, "listen", port),
                    None => set(file, "listen", port),
                }
                if let Some(gateway) = file.get_mut("gateway").and_then(Value::as_table_mut) {
                    // The current user need not be the one who made the directory.
                    let user = nbd.map(|_| rustix::process::geteuid().as_raw());
                    set(gateway, "listen", nbd.map(|address| address.to_string()));
                    set(gateway, "allow_user_without_tls", user);
                }
            })?;
        }
        Ok(())
    }

    fn update(&self, path: &Path, first: Table, edit: impl FnOnce(&mut Table)) -> Result<()> {
        let old = path.exists().then(|| cairn_config::read_table(path)).transpose()?;
        let mut new = old.clone().unwrap_or(first);
        edit(&mut new);
        if old.as_ref() == Some(&new) { Ok(()) } else { self.write(path, &new.to_string()) }
    }

    fn missing_disks(&self, layout: &ClusterLayout) -> Vec<PathBuf> {
        let disks = layout.processes.iter().filter_map(|process| self.disk_of(process));
        disks.filter(|disk| disk.symlink_metadata().is_err()).collect()
    }

    /// Makes sure that the missing disks would fit.
    pub fn check_space(&self, layout: &ClusterLayout) -> Result<()> {
        let missing = self.missing_disks(layout);
        for disk in &missing {
            fs::remove_file(disk.with_extension("new")).ok();
        }
        if !missing.is_empty() {
            let probe = self.path.join("size.probe");
            let file = File::create(&probe).with_context(|| format!("cannot write {probe:?}"))?;
            fs::remove_file(&probe)?;
            file.set_len(layout.disk_bytes).with_context(|| {
                format!("{:?} cannot hold so large a file; choose a smaller --disk-size", self.path)
            })?;
        }
        let space = rustix::fs::fstatvfs(&self.handle)?;
        let free_mib = space.f_bavail.saturating_mul(space.f_frsize) >> 20;
        let needed_mib = (layout.disk_bytes >> 20) * missing.len() as u64;
        ensure!(
            !layout.preallocated || needed_mib <= free_mib,
            "--preallocate needs {needed_mib} MiB in {:?}, and {free_mib} MiB are free; choose a \
             smaller --disk-size",
            self.path
        );
        Ok(())
    }

    /// Creates the disks that are not there.
    pub fn make_disks(&self, layout: &ClusterLayout) -> Result<()> {
        for disk in self.missing_disks(layout) {
            if layout.preallocated {
                let size = cairn_config::show_size(layout.disk_bytes);
                print_stderr(format_args!("writing {size} to {disk:?}"));
            }
            if layout.complete {
                print_stderr(format_args!("{disk:?} is gone; putting an empty disk in its place"));
            }
            make_disk(&disk, layout).with_context(|| format!("cannot create {disk:?}"))?;
        }
        Ok(())
    }

    pub fn write(&self, path: &Path, text: &str) -> Result<()> {
        replace(path, |file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {path:?}"))
    }
}

fn lock(file: &File) -> Result<bool> {
    let began = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(error)) => bail!("cannot take a lock: {error}"),
            Err(TryLockError::WouldBlock) if began.elapsed() > LOCK_TIMEOUT => return Ok(false),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

fn disk_name(process: &Process) -> String {
    format!("{}/disk0", process.name)
}

/// Paths are relative, so that the directory can be moved or copied.
fn initial_config(process: &Process, threads: usize) -> Table {
    let one = |key: &str, value: Value| Value::Table(Table::from_iter([(key.to_owned(), value)]));
    let mut file = Table::new();
    file.insert("name".into(), process.name.as_str().into());
    // A daemon that sized itself would not know of the others on this machine.
    if process.roles.iter().any(|role| !matches!(role, Role::Master)) {
        file.insert("threads".into(), i64::try_from(threads).unwrap_or(1).into());
    }
    for role in &process.roles {
        let (section, keys) = match role {
            Role::Master => ("master", one("directory", process.name.as_str().into())),
            Role::BlockServer => ("blockserver", Table::new().into()),
            Role::ChunkServer => ("chunkserver", one("disks", vec![disk_name(process)].into())),
            Role::Gateway => ("gateway", one("socket", SOCKET_FILE.into())),
        };
        file.insert(section.into(), keys);
    }
    file
}

/// Sets a key of the section `fabric`, and leaves it alone if there is no value.
fn set_fabric(file: &mut Table, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value
        && let Value::Table(fabric) = file.entry("fabric").or_insert(Table::new().into())
    {
        fabric.insert(key.into(), value.into());
    }
}

/// All processes lock their registered memory on one machine, so each gets little. The NIC may be
/// software that shares cores with the daemons, so the probe timeouts are long.
fn set_rdma(file: &mut Table, wanted: bool) {
    let threads = file.get("threads").and_then(Value::as_integer).unwrap_or(1);
    if wanted {
        file.entry("rdma").or_insert_with(|| Table::new().into());
    }
    let Some(keys) = file.get_mut("rdma").and_then(Value::as_table_mut) else { return };
    if wanted {
        keys.entry("enabled").or_insert(true.into());
        keys.entry("memory").or_insert(format!("{}M", threads.saturating_mul(64)).into());
        keys.entry("probe_timeout").or_insert("150ms".into());
        keys.entry("latency_max").or_insert("200ms".into());
        keys.entry("hold_down_max").or_insert("4s".into());
    } else if keys.get("enabled") == Some(&true.into()) {
        keys.remove("enabled");
    }
}

/// Sets `key`, or removes it if there is no value.
fn set(table: &mut Table, key: &str, value: Option<impl Into<Value>>) {
    match value {
        Some(value) => table.insert(key.into(), value.into()),
        None => table.remove(key),
    };
}

fn make_disk(path: &Path, layout: &ClusterLayout) -> Result<()> {
    let parent = path.parent().context("it has no directory")?;
    DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    replace(path, |file| {
        file.set_len(layout.disk_bytes)?;
        if layout.preallocated {
            // Space that is only reserved would still cost a journal commit at its first write.
            let zeros = vec![0; 4 << 20];
            for offset in (0..layout.disk_bytes).step_by(zeros.len()) {
                let left = usize::try_from(layout.disk_bytes - offset).unwrap_or(usize::MAX);
                file.write_all(&zeros[..left.min(zeros.len())])?;
            }
            file.sync_data()?;
            fadvise(&*file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    })
}

fn replace(path: &Path, fill: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<()> {
    let temporary = path.with_extension("new");
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    fill(&mut file)
        .and_then(|()| file.sync_all())
        .inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    fs::rename(&temporary, path)?;
    Ok(File::open(path.parent().unwrap_or(path))?.sync_all()?)
}
