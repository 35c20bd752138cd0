//! `cairn dev`: the production daemons, as separate processes on one machine.

mod credentials;
mod daemons;
mod directory;
mod layout;
mod options;
mod welcome;

use std::{
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_masters_cli::recover::{self, RecoveryProgress};
use cairn_process::{self as process, Ports, print_stderr};
use cairn_protocol::{
    Levels,
    control::{Code, Masters},
    pb::{self, metadata_recovery::Phase},
};
use cairn_sdk::Connection;
use cairn_security_cli::CONFIG_FILE;

pub use self::options::Options;
use self::{
    daemons::Daemons,
    directory::{CLUSTER_FILE, Directory},
    layout::{ClusterLayout, Role},
};
use crate::config::Config;

const DEMO: &str = "demo";
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A reopened cluster may have a node or disk that never comes up. It is waited for this long.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(3);
/// The masters' metadata recovery may then wait for those disks. That is reported after this long.
const RECOVERY_WAIT_TIMEOUT: Duration = Duration::from_secs(20);

fn default_directory() -> Result<PathBuf> {
    let data =
        std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data = data.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(data.context("there is no home directory; set HOME or XDG_DATA_HOME")?.join("cairn/dev"))
}

/// The configuration of the cluster in the default directory.
pub fn default_config() -> Result<PathBuf> {
    let path = default_directory()?.join(CONFIG_FILE);
    // If the file cannot be checked, assume that it exists: reading it will report the cause.
    ensure!(
        path.try_exists().unwrap_or(true),
        "no cluster is configured ({path:?} does not exist); pass --config FILE, set CAIRN_CONFIG, \
         or start one with `cairn dev`"
    );
    Ok(path)
}

pub fn run(options: &Options, json: bool) -> Result<()> {
    process::queue_stderr()?;
    process::queue_stdout()?;
    let directory = Directory::open(&options.dir.clone().map_or_else(default_directory, Ok)?)?;
    let mut layout = match directory.layout()? {
        Some(layout) => {
            let path = directory.path();
            let advice = "leave out the flag that differs to reopen it, or choose another --dir";
            if let Err(present) = layout.check_against(options) {
                bail!("the cluster in {path:?} was made with {present}; {advice}");
            }
            directory.check_stopped(&layout)?;
            layout
        }
        None => {
            let layout = ClusterLayout::new(options);
            directory.check_no_overwrite(&layout)?;
            layout
        }
    };
    let mut ports = Ports::default();
    let nbd = options.nbd.map(|address| claim_nbd(address, &mut ports)).transpose()?;
    layout.claim_ports(&mut ports)?;
    // Checked before the layout is saved, so that the user can still choose another size.
    directory.check_space(&layout)?;
    directory.save_layout(&layout)?;
    directory.make_disks(&layout)?;
    credentials::issue_missing(directory.path(), &layout)?;
    directory.write_configs(&layout, nbd, options)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let stop = process::stop_signal()?;
        let mut daemons = Daemons::default();
        let result = tokio::select! {
            biased;
            () = stop => Ok(()),
            result = supervise(&directory, &mut layout, nbd, &mut daemons, json) => result,
        };
        daemons.stop().await;
        result
    })
}

fn claim_nbd(mut address: SocketAddr, ports: &mut Ports) -> Result<SocketAddr> {
    if address.port() == 0 {
        address.set_port(ports.pick()?);
    } else {
        ports.claim(address.port());
    }
    TcpListener::bind(address)
        .map_err(|why| anyhow!("cannot listen on {address}: {why}; choose another --nbd"))?;
    Ok(address)
}

/// Returns only if the cluster cannot start.
async fn supervise(
    directory: &Directory,
    layout: &mut ClusterLayout,
    nbd: Option<SocketAddr>,
    daemons: &mut Daemons,
    json: bool,
) -> Result<()> {
    let cluster = daemons.start(directory, layout)?;
    let path = directory.path();
    directory.write(&path.join(CLUSTER_FILE), &format!("{cluster:#}\n"))?;
    let config = Config::load(&path.join(CONFIG_FILE))?;
    let Connection { masters, fabric } =
        Connection::open_on(&config.client, &tokio::runtime::Handle::current())?;

    let (began, mut has_recovered) = (Instant::now(), false);
    let volume = loop {
        let requires_up = !layout.complete || began.elapsed() < STRAGGLER_TIMEOUT;
        let progress = tokio::select! {
            biased;
            exit = daemons.next_exit() => {
                ensure!(layout.complete && can_serve(daemons, layout), "{exit}");
                print_stderr(format_args!("{exit}"));
                continue;
            }
            status = masters.call(pb::GetStatus {}) => status,
        };
        if layout.complete
            && let Ok(RecoveryProgress::Reported(recovery)) =
                recover::poll_recovery(&masters, &config.client.masters, &fabric.guard).await
        {
            match recovery.phase() {
                Phase::Blank => {
                    if !std::mem::replace(&mut has_recovered, true) {
                        print_stderr(format_args!(
                            "the masters are blank; recovering them from the disks"
                        ));
                    }
                    masters.call(pb::Recover::default()).await.ok();
                    continue;
                }
                // Restart all daemons now. Each would do so by itself, but some only after the
                // first client had connected.
                Phase::Serving if has_recovered => {
                    daemons.stop().await;
                    return Box::pin(supervise(directory, layout, nbd, daemons, json)).await;
                }
                // Nothing more will start, so the rest is up to the operator.
                Phase::Waiting if began.elapsed() > RECOVERY_WAIT_TIMEOUT => {
                    print_stderr(format_args!("{}", cairn_ops_cli::escape(&recovery.obstacle)));
                    break None;
                }
                _ => {}
            }
        }
        let waiting_for = match progress {
            Err(error) => error.to_string(),
            Ok(status) => match find_straggler(daemons, &status, requires_up).await {
                Some(name) => format!("{name} is not up"),
                None => match first_volume(&masters, layout).await {
                    Ok(volume) => break volume,
                    Err(error) => error.to_string(),
                },
            },
        };
        ensure!(
            began.elapsed() <= START_TIMEOUT,
            "the cluster did not start: {waiting_for}; see the logs in {path:?}"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    // Saved before the level is raised, so that an earlier release never rewrites the files of a
    // cluster that it cannot run.
    (layout.complete, layout.version) = (true, Levels::SUPPORTED.max.0);
    directory.save_layout(layout)?;
    // All daemons run this release, so finish the upgrade of a cluster that an earlier one made.
    if masters.level().get() < Levels::SUPPORTED.max
        && let Err(cause) = masters.call(pb::FinishUpgrade {}).await
    {
        print_stderr(format_args!("{cause}\n  then run `cairn upgrade finish`"));
    }
    drop(masters);
    // The cluster goes on even if nobody reads this.
    let welcome = match json {
        true => welcome::json(directory, cluster, nbd),
        false => welcome::text(directory, layout, volume.as_deref(), nbd),
    };
    process::print_stdout(&welcome);
    loop {
        let exit = daemons.next_exit().await;
        print_stderr(format_args!("{exit}\n  to restart it, run its `argv` in {CLUSTER_FILE}"));
    }
}

fn can_serve(daemons: &Daemons, layout: &ClusterLayout) -> bool {
    let needed = [Role::Gateway, Role::BlockServer, Role::ChunkServer];
    2 * daemons.count(Role::Master) > layout.with(Role::Master).count()
        && needed.iter().all(|&role| daemons.count(role) > 0)
}

/// Finds a daemon that has not started or, with `requires_up`, that the masters do not list as up.
async fn find_straggler<'a>(
    daemons: &'a Daemons,
    status: &pb::Status,
    requires_up: bool,
) -> Option<&'a str> {
    for daemon in &daemons.0 {
        let is_up = |node: &pb::NodeStatus| {
            let has_disk = node.disks.iter().any(|disk| disk.state == "up");
            node.name == daemon.name
                && node.up
                && node.roles.len() >= daemon.roles.len()
                && (has_disk || !daemon.roles.contains(&Role::ChunkServer))
        };
        if (requires_up && !status.nodes.iter().any(is_up)) || !daemon.is_ready().await {
            return Some(&daemon.name);
        }
    }
    None
}

/// Creates the demo volume on the first start, and names a volume to try commands on.
async fn first_volume(masters: &Masters, layout: &ClusterLayout) -> Result<Option<String>> {
    if !layout.complete {
        let (name, token) = (DEMO.to_owned(), fastrand::u64(1..));
        let create = pb::CreateVolume { name, size_bytes: 1 << 30, token, ..<_>::default() };
        match masters.call(create).await {
            Err(error) if error.code() != Some(Code::Exists) => return Err(error.into()),
            _ => {}
        }
    }
    let volumes = masters.call(pb::ListVolumes {}).await?.volumes;
    Ok(volumes.into_iter().map(|volume| volume.name).min_by_key(|name| name != DEMO))
}
