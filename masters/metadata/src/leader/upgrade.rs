//! Which release each process runs, and raising the cluster's level once all support it.
//!
//! Releases are soft state. A process may be downgraded at any time, so only what it reports after
//! the operator's request counts.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{
    Level,
    pb::{self, request::Body},
};

use crate::{
    ClusterTracker, Committer, Consensus, Member, View,
    failure::{ApiResult, Code, list_names, refuse, sanitize},
    stored::{self, Role, command::Action},
    tracker::POLL_TIMEOUT,
};

/// How many obstacles a refusal spells out.
const OBSTACLES_SHOWN: usize = 16;

/// Release 0.1.0 does not distinguish a failing disk from an avoided one. Its BlockServer would
/// never write again if each of its chunks were given a disk that hangs.
pub fn complete_v1_request(body: &mut Body) {
    if let Body::UpdateSegment(pb::UpdateSegment { allocate: Some(wanted), .. }) = body {
        wanted.failing.clone_from(&wanted.avoid);
    }
}

/// The process that sent `request`, if that is a heartbeat.
pub fn heartbeat_sender(request: &Body) -> Option<(String, Role)> {
    let (node, role) = match request {
        Body::ChunkHeartbeat(heartbeat) => (&heartbeat.node, Role::Chunkserver),
        Body::BlockHeartbeat(heartbeat) => (&heartbeat.node, Role::Blockserver),
        Body::ClientHeartbeat(heartbeat) => (&heartbeat.node, Role::Gateway),
        _ => return None,
    };
    Some((sanitize(&node.as_ref()?.name), role))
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

/// Polls the processes for their releases, and commits the level that all of them support.
pub struct Upgrades<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    releases: RefCell<Releases>,
}

/// The release in each process's latest heartbeat, and when that came. Every client is listed under
/// [`Role::Gateway`].
type Releases = BTreeMap<(String, Role), (pb::Release, Duration)>;

impl<C: Consensus> Upgrades<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, releases: RefCell::default() }
    }

    pub fn hear(&self, sender: (String, Role), release: pb::Release, at: Duration) {
        let release = pb::Release { version: sanitize(&release.version), ..release };
        self.releases.borrow_mut().insert(sender, (release, at));
    }

    pub fn forget_silent(&self, now: Duration) {
        self.releases.borrow_mut().retain(|_, (_, at)| now <= *at + 2 * POLL_TIMEOUT);
    }

    /// The highest level that a master or a storage node supports. Clients do not count.
    fn target_level(&self, view: &View, members: &[Member]) -> Level {
        let releases = self.releases.borrow();
        let servers = releases.iter().filter(|((_, role), _)| *role != Role::Gateway);
        let masters = members.iter().filter(|member| member.up).flat_map(|member| &member.release);
        let releases = servers.map(|(_, (release, _))| release).chain(masters);
        releases.map(|release| release.levels().max).fold(view.state.level(), Level::max)
    }

    /// The status's sentence on an upgrade that has begun.
    pub fn problem(&self, view: &View, members: &[Member]) -> Option<String> {
        let (level, target) = (view.state.level(), self.target_level(view, members));
        (level < target).then(|| pb::Upgrade::unfinished(level, target))
    }

    fn participants(&self, view: &View, members: &[Member], since: Duration) -> Vec<Participant> {
        let (state, releases) = (view.state, self.releases.borrow());
        let heard = |name: &str, role| {
            let heard = releases.get(&(name.to_owned(), role)).filter(|(_, at)| *at > since);
            heard.map(|(release, _)| release.clone())
        };
        let mut all = Vec::new();
        for Member { name, up, silence, leads, release, .. } in members {
            let is_heard = *leads || (*up && view.now.saturating_sub(*silence) > since);
            all.push(Participant {
                name: name.clone(),
                role: "master",
                title: format!("Master {name}"),
                release: release.clone().filter(|_| is_heard),
                last_version: release.iter().map(|release| sanitize(&release.version)).collect(),
                removal: format!("cairn master remove {name}"),
            });
        }
        for (name, node) in state.nodes.iter() {
            let force = if state.load_of(name) == (0, 0) { "" } else { " --force" };
            all.extend(node.processes.iter().rev().map(|process| Participant {
                name: name.clone(),
                role: process.role().name(),
                title: format!("Node {name}"),
                release: heard(name, process.role()),
                last_version: process.version.clone(),
                removal: format!("cairn node remove {name}{force}"),
            }));
        }
        // Clients count while they have a volume attached, and otherwise while they run.
        let mut clients = BTreeMap::<_, BTreeSet<_>>::new();
        for volume in state.blocks.volumes().filter(|volume| !volume.holder.is_empty()) {
            clients.entry(&volume.holder).or_default().insert(volume.name.clone());
        }
        for ((name, role), (_, at)) in releases.iter() {
            if *role == Role::Gateway && *at > since {
                clients.entry(name).or_default();
            }
        }
        clients.retain(|name, _| state.nodes.process(name, Role::Gateway).is_none());
        all.extend(clients.into_iter().map(|(name, volumes)| Participant {
            name: name.clone(),
            role: "client",
            title: match volumes.is_empty() {
                true => format!("Client {name}"),
                false => format!("Client {name}, which holds {},", list_names("volume", &volumes)),
            },
            release: heard(name, Role::Gateway),
            last_version: String::new(),
            removal: match volumes.first().filter(|_| volumes.len() == 1) {
                Some(only) => format!("cairn volume detach {only} --force"),
                None => "cairn volume detach NAME --force".to_owned(),
            },
        }));
        all
    }

    /// Whether every process has answered a poll that began at `since`.
    fn is_poll_complete(&self, view: &View, members: &[Member], since: Duration) -> bool {
        let target = self.target_level(view, members);
        // A client without an attachment is known only by its heartbeats. A new leader may not have
        // had one yet, and an older client's last heartbeat does not show whether it still runs.
        let may_be_too_old = |(release, at): &(pb::Release, Duration)| {
            *at <= since && !release.levels().contains(target)
        };
        (view.state.level() == target || view.liveness.has_listened_for(POLL_TIMEOUT))
            && !self.releases.borrow().values().any(may_be_too_old)
            && self.participants(view, members, since).iter().all(|it| it.release.is_some())
    }

    fn upgrade(&self, view: &View, members: &[Member], since: Duration) -> (pb::Upgrade, Level) {
        let (level, target) = (view.state.level(), self.target_level(view, members));
        let participants = self.participants(view, members, since);
        let needed = participants.iter().filter(|_| level < target);
        let mut obstacles: Vec<_> = needed.flat_map(|it| it.obstacle(target)).collect();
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

    /// Waits until every process has been heard again, or the poll has timed out. Also returns the
    /// level to raise the cluster to.
    pub async fn poll(&self) -> ApiResult<(pb::Upgrade, Level)> {
        let began = self.committer.now();
        self.committer.confirm().await?;
        loop {
            let members = self.committer.members();
            let result = self.cluster.view(|view| {
                (view.now >= began + POLL_TIMEOUT || self.is_poll_complete(view, &members, began))
                    .then(|| self.upgrade(view, &members, began))
            });
            match result {
                Some(result) => return self.committer.confirm().await.map(|()| result),
                None => self.committer.sleep(self.committer.settings.tick).await,
            }
        }
    }

    /// A process that is downgraded between its answer and the commit is refused afterwards, like
    /// any other process of an old release.
    pub async fn finish(&self) -> ApiResult<pb::Upgrade> {
        let (upgrade, target) = self.poll().await?;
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
            let command =
                stored::RaiseLevel { level: target.into(), unix_ms: self.committer.unix_ms() };
            self.committer.commit(Action::RaiseLevel(command)).await?;
            tracing::info!(level = %target, "the cluster's level has been raised");
        }
        Ok(pb::Upgrade { level: target.into(), ..upgrade })
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;
    use crate::{
        State,
        tests::{cluster::poll, fixture::Fixture},
    };

    #[test]
    fn the_level_is_raised_only_if_every_process_answers_the_poll_and_supports_it() {
        let (old, new) = (pb::Release::first(), pb::Release::current());
        for (answer, is_raised) in
            [(None, false), (Some(old.clone()), false), (Some(new.clone()), true)]
        {
            let fixture = Fixture::bootstrapped_by(old.clone(), 0, 1);
            fixture.log.release.replace(new.clone());
            let upgrades = Upgrades::new(fixture.cluster.clone());
            let hear =
                |it| upgrades.hear(("b1".into(), Role::Blockserver), it, fixture.committer.now());
            hear(new.clone());
            let mut finish = pin!(upgrades.finish());
            assert!(poll(finish.as_mut()).is_pending());
            fixture.run_ms(100);
            answer.into_iter().for_each(hear);
            assert_eq!(fixture.run(finish).is_ok(), is_raised);
            assert_eq!(fixture.committer.read(State::level) > Level::FIRST, is_raised);
        }
    }
}
