//! `cairn metadata`: backing up the masters' state, restoring it, and releasing the held volumes.

pub mod recover;

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use cairn_config::kinds::parse_name;
use cairn_metadata::{Backup, BackupError};
use cairn_ops_cli::{Console, confirm, count, escape, size, table, time};
use cairn_protocol::{
    control::{Call, Code, Masters},
    pb::{self, metadata_recovery::Phase},
};
use cairn_sdk::Connection;
use cairn_security_cli::Config;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

/// Far beyond any state that masters can hold, and below most disks and images.
const BACKUP_MAX_BYTES: u64 = 16 << 30;
const NO_MASTER: &str = "the configuration has no [master]; give a master's own file with --config";

/// The master that the configuration describes, if any, and the address that it listens on.
pub type LocalMaster<'a> = Option<(&'a cairn_masters::Config, SocketAddr)>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the masters' metadata to a file, or with - to standard output
    Backup {
        file: PathBuf,
        /// Read it from the directory of the stopped master that --config describes
        #[arg(long)]
        offline: bool,
    },
    /// Bring masters that have lost their directories back from the storage disks
    Recover(recover::Options),
    /// Put a backup into the empty directory of the one stopped master that --config describes
    Restore { file: PathBuf },
    /// Show what a recovery or restoration waits for, and what is known of each held volume
    Status,
    /// Serve held volumes as the backup knows them, without what was written later
    Accept {
        #[arg(required_unless_present = "all", value_parser = |name: &str| parse_name("volume", name))]
        volumes: Vec<String>,
        /// Every held volume
        #[arg(long, conflicts_with = "volumes")]
        all: bool,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// End a restoration by deleting the chunks that the masters do not list
    Finish {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

/// Blocking calls to the masters.
struct MasterClient(Masters, Runtime);

impl MasterClient {
    fn open(config: &Config) -> Result<Self> {
        let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self(Connection::open_on(&config.client, control.handle())?.masters, control))
    }

    fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        self.1.block_on(self.0.call(call)).map_err(|error| anyhow!(escape(&error.to_string())))
    }

    /// `None` from masters of release 0.1.0, which do not know the request.
    fn recovery(&self) -> Result<Option<pb::MetadataRecovery>> {
        match self.1.block_on(self.0.call(pb::GetRecovery {})) {
            Err(error) if error.code() == Some(Code::Invalid) => Ok(None),
            result => result.map(Some).map_err(|error| anyhow!(escape(&error.to_string()))),
        }
    }

    /// Waits for masters that are catching up from the disks.
    fn restoration(&self) -> Result<pb::RestoreStatus> {
        while self.recovery()?.is_some_and(|it| it.phase() == Phase::Loading) {
            std::thread::sleep(recover::POLL_INTERVAL);
        }
        self.call(pb::GetRestoration {})
    }
}

fn describe(backup: &Backup) -> (Value, String) {
    let (cluster, volumes, chunks) = (backup.cluster(), backup.volumes(), backup.chunks());
    let report = json!({ "cluster": cluster.to_string(), "unix_s": backup.unix_s, "volumes": volumes, "chunks": chunks });
    let (volumes, chunks) = (count(volumes as u64, "volume"), count(chunks as u64, "chunk"));
    (report, format!("cluster {cluster} as of {}, with {volumes} in {chunks}", time(backup.unix_s)))
}

pub fn run(command: Command, config: &Config, master: LocalMaster, console: Console) -> Result<()> {
    match command {
        Command::Backup { file, offline } => back_up(&file, offline, config, master, console),
        Command::Restore { file } => restore(&file, master, console),
        Command::Recover(options) => recover::run(&options, config, console),
        Command::Status => {
            let client = MasterClient::open(config)?;
            match client.recovery()?.filter(|it| it.phase() != Phase::Serving) {
                Some(recovery) => recovery_status(&recovery, console),
                None => restoration_status(&client.call(pb::GetRestoration {})?, console),
            }
        }
        Command::Accept { mut volumes, all, yes } => {
            let client = MasterClient::open(config)?;
            let restoration = client.restoration()?;
            if restoration.backup_unix_s == 0 {
                return console.report(json!({ "accepted": [] }), "No volume is held.");
            }
            if all {
                volumes = restoration.held.into_iter().map(|volume| volume.name).collect();
            }
            let counted = count(volumes.len() as u64, "volume");
            let then = time(restoration.backup_unix_s);
            let action =
                format!("serve {counted} as of {then}, without most of what was written later");
            confirm(&action, yes || volumes.is_empty())?;
            cairn_security_cli::repeat_revocations(config)?;
            for name in &volumes {
                client.call(pb::AcceptRestored { name: name.clone() })?;
            }
            let text = format!(
                "Accepted {counted}. Reboot their guests, and check their file systems.\n\
                 `cairn status` names any in which reads fail for lack of chunks."
            );
            console.report(json!({ "accepted": volumes }), text)
        }
        Command::Finish { yes } => {
            let client = MasterClient::open(config)?;
            let pb::RestoreStatus { unlisted_chunks, held, backup_unix_s, .. } =
                client.restoration()?;
            if backup_unix_s == 0 && unlisted_chunks == 0 {
                return console
                    .report(json!({ "deleted_chunks": 0 }), "Nothing is left to finish.");
            }
            let chunks = count(unlisted_chunks, "chunk");
            let action = format!(
                "delete {chunks} for good, with all that was written after the state that the \
                 masters went on from, so that no later state is of use"
            );
            if let Some(pb::restore_status::Volume { name, .. }) = held.first() {
                anyhow::bail!(
                    "volume {name} is still held; run `cairn metadata accept {name}`, or delete it"
                );
            }
            confirm(&action, yes)?;
            client.call(pb::FinishRestoration {})?;
            let text = format!("Finished. The disks are dropping {chunks}.");
            console.report(json!({ "deleted_chunks": unlisted_chunks }), text)
        }
    }
}

fn fetch(client: &MasterClient) -> Result<Vec<u8>> {
    let (mut bytes, mut id) = (Vec::new(), 0);
    loop {
        let piece = client.call(pb::GetBackup { id, offset_bytes: bytes.len() as u64 })?;
        bytes.extend(&piece.data);
        if piece.data.is_empty() || bytes.len() as u64 >= piece.total_bytes {
            return Ok(bytes);
        }
        id = piece.id;
    }
}

fn back_up(
    path: &Path,
    offline: bool,
    config: &Config,
    master: LocalMaster,
    console: Console,
) -> Result<()> {
    let to_output = path == Path::new("-");
    ensure!(!(to_output && io::stdout().is_terminal()), "a backup is not text; give a file's name");
    let bytes = match offline {
        true => cairn_masters::back_up_directory(master.context(NO_MASTER)?.0)?,
        false => fetch(&MasterClient::open(config)?)?,
    };
    let backup = Backup::decode(&bytes).context("the backup is unusable")?;
    let (report, text) = describe(&backup);
    if to_output {
        let mut out = io::stdout().lock();
        return out.write_all(&bytes).and_then(|()| out.flush()).context("cannot write the backup");
    }
    check_replaceable(path, &backup, offline)
        .and_then(|()| replace(path, &bytes))
        .with_context(|| format!("cannot write {path:?}"))?;
    console.report(report, format!("Backed up {text}, to {path:?}."))
}

/// Refuses to overwrite a better backup, as a scheduled job otherwise would after a data loss.
fn check_replaceable(path: &Path, new: &Backup, offline: bool) -> Result<()> {
    let Ok(old) = fs::metadata(path) else { return Ok(()) };
    ensure!(old.is_file(), "it is not a file; give a file's name, or -");
    if old.len() == 0 {
        return Ok(());
    }
    let reason = match Backup::decode(&read_backup(File::open(path)?)?) {
        Ok(_) if offline => Some("it is a backup that may be newer than this master's directory"),
        Ok(old) => new.reason_to_keep(&old),
        Err(BackupError::Foreign) => Some("it exists and is no backup"),
        Err(BackupError::TooNew(_)) => Some("it is a backup from a newer release"),
        Err(BackupError::Damaged(_) | BackupError::Empty) => None,
    };
    reason.map_or(Ok(()), |why| Err(anyhow!("{why}; choose another name")))
}

fn read_backup(mut source: impl Read) -> io::Result<Vec<u8>> {
    // A wrong file may be huge, so check its first bytes before reading the rest.
    let mut bytes = Vec::new();
    source.by_ref().take(64).read_to_end(&mut bytes)?;
    if !matches!(Backup::decode(&bytes), Err(BackupError::Foreign)) {
        source.take(BACKUP_MAX_BYTES).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// An earlier backup stays until the new one is durable.
fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().context("it has no directory")?;
    let mut temporary = tempfile::Builder::new().prefix(".cairn-backup-").tempfile_in(directory)?;
    temporary.write_all(bytes).and_then(|()| temporary.as_file().sync_all())?;
    temporary.persist(&path)?;
    Ok(File::open(directory)?.sync_all()?)
}

fn restore(path: &Path, master: LocalMaster, console: Console) -> Result<()> {
    let (config, listen) = master.context(NO_MASTER)?;
    let read = || {
        let bytes = match path == Path::new("-") {
            true => read_backup(io::stdin())?,
            false => read_backup(File::open(path)?)?,
        };
        anyhow::Ok(Backup::decode(&bytes)?)
    };
    let backup = read().with_context(|| format!("cannot restore {path:?}"))?;
    let (report, text) = describe(&backup);
    let next = match backup.has_archive() {
        true => "They catch up from the disks, which `cairn metadata status` shows.",
        false => {
            "Then repeat any revocation made since the backup, and run `cairn metadata status`."
        }
    };
    cairn_masters::restore_directory(config, listen.to_string(), backup)?;
    let text = format!(
        "Restored {text}.\nStart this master, the others with empty directories, and every storage \
         node.\n{next}"
    );
    console.report(report, text)
}

fn restoration_json(restoration: &pb::RestoreStatus) -> Value {
    let is_restoring = restoration.backup_unix_s != 0;
    let held = restoration.held.iter().map(
        |it| json!({ "name": it.name, "changed": it.changed, "missing_chunks": it.missing_chunks }),
    );
    json!({
        "restoring": is_restoring,
        "backup_unix_s": is_restoring.then_some(restoration.backup_unix_s),
        "awaited_nodes": restoration.awaited_nodes,
        "held": held.collect::<Value>(),
        "unlisted_chunks": restoration.unlisted_chunks,
        "unlisted_bytes": restoration.unlisted_bytes,
    })
}

/// `cairn metadata status`, for masters that do not serve yet.
fn recovery_status(recovery: &pb::MetadataRecovery, console: Console) -> Result<()> {
    let mut report = restoration_json(&pb::RestoreStatus::default());
    report["restoring"] = true.into();
    report["awaited_nodes"] = recovery.awaited_nodes.clone().into();
    report["recovery"] = recover::to_json(recovery);
    let (found, obstacle) = (recover::describe(recovery), escape(&recovery.obstacle));
    let text = format!("{found}\nNothing is served yet: {obstacle}.");
    console.report(report, text.trim_start())
}

fn restoration_status(restoration: &pb::RestoreStatus, console: Console) -> Result<()> {
    let pb::RestoreStatus { backup_unix_s, awaited_nodes, held, unlisted_chunks, .. } = restoration;
    let report = restoration_json(restoration);
    let (chunks, bytes) = (count(*unlisted_chunks, "chunk"), size(restoration.unlisted_bytes));
    if *backup_unix_s == 0 {
        let mut text = "No recovery or restoration is under way.".to_owned();
        if *unlisted_chunks > 0 {
            text += &format!(
                "\nThe disks keep {chunks} ({bytes}) from after the state that was recovered. \
                 `cairn metadata finish` deletes them."
            );
        }
        return console.report(report, text);
    }
    let mut text =
        format!("The masters went on from a state of {} or earlier.\n", time(*backup_unix_s));
    text += &format!("The disks keep {chunks} ({bytes}) that they do not list.\n\n");
    if !awaited_nodes.is_empty() {
        text += &format!(
            "They wait to hear of every disk of {}.\nStart those, or use `cairn node remove` or \
             `cairn disk remove` with --force.",
            escape(&awaited_nodes.join(", "))
        );
    } else if held.is_empty() {
        text += "No volume is held. `cairn metadata finish` deletes those chunks.";
    } else {
        let rows = held.iter().map(|volume| {
            let since = if volume.changed { "written" } else { "unknown" };
            [volume.name.clone(), since.into(), volume.missing_chunks.to_string()]
        });
        text += &table(["HELD VOLUME", "SINCE THE BACKUP", ">MISSING CHUNKS"], rows);
        text += "\nAny of these may lack later writes. Start every storage node, also those added \
                 since.\nThen restore a newer backup, or run `cairn metadata accept NAME`.";
    }
    console.report(report, text)
}
