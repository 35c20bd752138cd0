//! Which release each process runs, and raising the cluster's level once all support it.
//!
//! Releases are soft state. A process may be downgraded at any time, so only what it reports after
//! the operator's request counts.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    Level,
    pb::{self, request::Body},
};

use super::{Leader, View, status::list_names, stopping::POLL_TIMEOUT};
use crate::{
    Consensus, Member,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Role, command::Action},
};

/// How many obstacles a refusal spells out.
const OBSTACLES_SHOWN: usize = 16;

/// The release in each process's latest heartbeat, and when that came. Every client is listed under
/// [`Role::Gateway`].
#[derive(Default)]
pub struct Releases(BTreeMap<(String, Role), (pb::Release, Duration)>);

/// Release 0.1.0 does not distinguish a failing disk from an avoided one. Its BlockServer would
/// never write again if each of its chunks were given a disk that hangs.
pub(super) fn complete_v1_request(body: &mut Body) {
    if let Body::UpdateSegment(pb::UpdateSegment { allocate: Some(wanted), .. }) = body {
        wanted.failing.clone_from(&wanted.avoid);
    }
}

impl Releases {
    /// The process that sent `request`, if that is a heartbeat.
    pub fn sender(request: &Body) -> Option<(String, Role)> {
        let (node, role) = match request {
            Body::ChunkHeartbeat(heartbeat) => (&heartbeat.node, Role::Chunkserver),
            Body::BlockHeartbeat(heartbeat) => (&heartbeat.node, Role::Blockserver),
            Body::ClientHeartbeat(heartbeat) => (&heartbeat.node, Role::Gateway),
            _ => return None,
        };
        Some((sanitize(&node.as_ref()?.name), role))
    }

    pub fn hear(&mut self, sender: (String, Role), release: pb::Release, at: Duration) {
        self.0.insert(sender, (pb::Release { version: sanitize(&release.version), ..release }, at));
    }

    pub fn forget_before(&mut self, time: Duration) {
        self.0.retain(|_, (_, at)| *at >= time);
    }

    fn heard_after(&self, name: &str, role: Role, time: Duration) -> Option<pb::Release> {
        let heard = self.0.get(&(name.to_owned(), role)).filter(|(_, at)| *at > time);
        heard.map(|(release, _)| release.clone())
    }
}

/// One role of a process that must support a level before the cluster is raised to it.
struct Participant {
    name: String,
    role: &'static str,
    /// The participant's name, as the subject of a sentence.
    title: String,
    /// `None` unless the participant has been heard since the poll began.
    release: Option<pb::Release>,
    last_version: String,
    /// The command that lets the upgrade go on without the participant.
    removal: String,
}

impl Participant {
    fn obstacle(&self, target: Level) -> Option<String> {
        let Self { title, removal, .. } = self;
        match &self.release {
            None => Some(format!(
                "{title} does not answer; start it with the new release, or if it is gone for good \
                 run `{removal}`."
            )),
            Some(release) if release.levels().contains(target) => None,
            Some(release) => Some(sanitize(&release.too_old(title))),
        }
    }
}

impl View<'_> {
    /// The highest level that a master or a storage node supports. Clients do not count.
    fn target_level(&self, members: &[Member]) -> Level {
        let servers = self.soft.releases.0.iter().filter(|((_, role), _)| *role != Role::Gateway);
        let masters = members.iter().filter(|member| member.up).flat_map(|member| &member.release);
        let releases = servers.map(|(_, (release, _))| release).chain(masters);
        releases.map(|release| release.levels().max).fold(self.state.level(), Level::max)
    }

    /// The status's sentence on an upgrade that has begun.
    pub(super) fn unfinished_upgrade(&self, members: &[Member]) -> Option<String> {
        let (level, target) = (self.state.level(), self.target_level(members));
        (level < target).then(|| pb::Upgrade::unfinished(level, target))
    }

    fn participants(&self, members: &[Member], since: Duration) -> Vec<Participant> {
        let (state, releases) = (self.state, &self.soft.releases);
        let mut all = Vec::new();
        for Member { name, up, silence, leads, release, .. } in members {
            let is_heard = *leads || (*up && self.now.saturating_sub(*silence) > since);
            all.push(Participant {
                name: name.clone(),
                role: "master",
                title: format!("Master {name}"),
                release: release.clone().filter(|_| is_heard),
                last_version: release.iter().map(|release| sanitize(&release.version)).collect(),
                removal: format!("cairn master remove {name}"),
            });
        }
        for (name, node) in &state.nodes {
            let holds_data = state.chunks.disks_of(name).any(|(_, disk)| !disk.chunks.is_empty())
                || state.blocks.owned_by(name).next().is_some();
            let force = if holds_data { " --force" } else { "" };
            all.extend(node.processes.iter().rev().map(|process| Participant {
                name: name.clone(),
                role: process.role().name(),
                title: format!("Node {name}"),
                release: releases.heard_after(name, process.role(), since),
                last_version: process.version.clone(),
                removal: format!("cairn node remove {name}{force}"),
            }));
        }
        // Clients count while they have a volume attached, and otherwise while they run.
        let mut clients = BTreeMap::<_, BTreeSet<_>>::new();
        for volume in state.blocks.volumes().filter(|volume| !volume.holder.is_empty()) {
            clients.entry(&volume.holder).or_default().insert(volume.name.clone());
        }
        for ((name, role), (_, at)) in &releases.0 {
            if *role == Role::Gateway && *at > since {
                clients.entry(name).or_default();
            }
        }
        clients.retain(|name, _| state.process(name, Role::Gateway).is_none());
        all.extend(clients.into_iter().map(|(name, volumes)| Participant {
            name: name.clone(),
            role: "client",
            title: match volumes.is_empty() {
                true => format!("Client {name}"),
                false => format!("Client {name}, which holds {},", list_names("volume", &volumes)),
            },
            release: releases.heard_after(name, Role::Gateway, since),
            last_version: String::new(),
            removal: match volumes.first().filter(|_| volumes.len() == 1) {
                Some(only) => format!("cairn volume detach {only} --force"),
                None => "cairn volume detach NAME --force".to_owned(),
            },
        }));
        all
    }

    /// Whether every process has answered a poll that began at `since`.
    fn is_poll_complete(&self, members: &[Member], since: Duration) -> bool {
        let target = self.target_level(members);
        // A client without an attachment is known only by its heartbeats. A new leader may not have
        // had one yet, and an older client's last heartbeat does not show whether it still runs.
        let may_be_too_old = |(release, at): &(pb::Release, Duration)| {
            *at <= since && !release.levels().contains(target)
        };
        (self.state.level() == target
            || self.soft.liveness.has_listened_for(POLL_TIMEOUT, self.now))
            && !self.soft.releases.0.values().any(may_be_too_old)
            && self.participants(members, since).iter().all(|it| it.release.is_some())
    }

    /// Also returns the level to raise the cluster to.
    fn upgrade(&self, members: &[Member], since: Duration) -> (pb::Upgrade, Level) {
        let (level, target) = (self.state.level(), self.target_level(members));
        let participants = self.participants(members, since);
        let mut obstacles: Vec<_> = participants
            .iter()
            .filter(|_| level < target)
            .flat_map(|p| p.obstacle(target))
            .collect();
        // The roles of one process have the same obstacle.
        obstacles.dedup();
        let mut processes = BTreeMap::<_, pb::upgrade::Process>::new();
        for Participant { name, role, release, last_version, .. } in participants {
            let (release, level_max) = match release {
                Some(release) => (sanitize(&release.version), release.levels().max.into()),
                None => (last_version, 0),
            };
            let role_alone = pb::upgrade::Process { name, roles: Vec::new(), release, level_max };
            let process = processes.entry(role_alone.name.clone()).or_insert(role_alone.clone());
            if level_max < process.level_max {
                (process.release, process.level_max) = (role_alone.release, level_max);
            }
            process.roles.push(role.to_owned());
        }
        (pb::Upgrade::new(level, processes.into_values().collect(), obstacles), target)
    }
}

impl<C: Consensus> Leader<C> {
    /// Waits until every process has been heard again, or the poll has timed out.
    async fn poll_releases(&self) -> ApiResult<(pb::Upgrade, Level)> {
        let began = self.consensus.now();
        self.confirm().await?;
        loop {
            let members = self.consensus.members();
            let result = self.view(|view| {
                (view.now >= began + POLL_TIMEOUT || view.is_poll_complete(&members, began))
                    .then(|| view.upgrade(&members, began))
            });
            match result {
                Some(result) => return self.confirm().await.map(|()| result),
                None => self.consensus.sleep(self.settings.tick).await,
            }
        }
    }

    pub(super) async fn get_upgrade(&self) -> ApiResult<pb::Upgrade> {
        self.poll_releases().await.map(|(upgrade, _)| upgrade)
    }

    /// A process that is downgraded between its answer and the commit is refused afterwards, like
    /// any other process of an old release.
    pub(super) async fn finish_upgrade(&self) -> ApiResult<pb::Upgrade> {
        let (upgrade, target) = self.poll_releases().await?;
        if !upgrade.obstacles.is_empty() {
            let (shown, more) =
                upgrade.obstacles.split_at(upgrade.obstacles.len().min(OBSTACLES_SHOWN));
            let mut message = format!("the cluster stays at level {}.", upgrade.level);
            shown.iter().for_each(|obstacle| message.extend([" ", obstacle]));
            if !more.is_empty() {
                message += &format!(" `cairn upgrade status` lists {} more.", more.len());
            }
            return refuse(Code::InUse, message);
        }
        if Level::from_field(upgrade.level) < target {
            let unix_ms = self.consensus.unix_time().as_millis().try_into().unwrap_or(u64::MAX);
            let command = stored::RaiseLevel { level: target.into(), unix_ms };
            self.commit(Action::RaiseLevel(command)).await?;
            tracing::info!(level = %target, "the cluster's level has been raised");
        }
        Ok(pb::Upgrade { level: target.into(), ..upgrade })
    }
}
