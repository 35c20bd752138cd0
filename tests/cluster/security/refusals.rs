//! What each credential is refused, by the commands and on the fabric itself.

use std::{fs, io::Write, net::TcpStream, os::unix::fs::PermissionsExt};

use cairn_fabric::{CallError, Fabric, FabricNode};
use cairn_masters_client::GrpcTransport;
use cairn_protocol::{
    ClusterId, Endpoint, Epoch, SegmentId, SnapshotId, VolumeId,
    control::{Code as Refused, Masters},
    crc32c, pb,
    wire::{
        Announce, Code, Fetch, Freeze, Read, Request, ShowCapabilities, Target, Write as Change,
        WriteId,
    },
};
use cairn_reactor::{Buf, Handle, block_on};
use cairn_security::Guard;

use super::{OWNER, SMALL, audit, listen};
use crate::harness::{Cluster, Json, MIB, Model, TIMEOUT, eventually, nbd::expect_closed};

/// Makes another cluster's admin, which trusts this cluster's authority and so does not disconnect
/// first.
fn make_foreign_admin(cluster: &Cluster) {
    let master = listen(cluster, "master-1", Some("master"));
    cluster.cli(&format!("init --dir other --cluster dev --masters {master}"));
    let status = || cluster.try_cli("status --config other/cairn.toml");
    status().fails_naming(&["another authority", "`credential`"]);
    let ours = fs::read(cluster.path("authority/ca.crt")).unwrap();
    let theirs =
        fs::File::options().append(true).open(cluster.path("other/credentials/admin/ca.crt"));
    theirs.unwrap().write_all(&ours).unwrap();
    status().fails_naming(&["does not accept this credential"]);
}

#[test]
fn commands_need_the_right_credential() {
    let cluster = Cluster::dev(SMALL);
    let mut model = Model::filled(&cluster, "mine", MIB);
    cluster.cli("snapshot create mine@s");
    let by = |who: &str, line: &str| {
        cluster.try_cli(&format!("{line} --config credentials/{who}/cairn.toml"))
    };

    let mut plain = TcpStream::connect(listen(&cluster, "master-1", Some("master"))).unwrap();
    plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    plain.set_read_timeout(Some(TIMEOUT)).unwrap();
    expect_closed(&mut plain);
    make_foreign_admin(&cluster);

    cluster.cli("credential issue tenant --volume mine");
    cluster.cli("credential issue watcher --role read-only");
    cluster.cli("credential issue spare --role node");
    let list = by("tenant", "volume list").ok();
    assert!(list.contains("mine") && !list.contains("demo"), "{list}");
    by("tenant", "volume export mine@s copy").ok();
    for line in ["volume info demo", "volume info absent", "export vhost-user demo --socket v"] {
        by("tenant", line).fails_naming(&["client credential tenant", "is not for the volume"]);
    }
    by("tenant", "status").fails_naming(&["read-only credential"]);
    for who in ["tenant", "watcher", "spare"] {
        for line in ["volume delete mine --yes", "master remove master-1", "credential rotate-key"]
        {
            by(who, line).fails_naming(&[who, "use an admin credential"]);
        }
    }
    by("watcher", "status").ok();
    assert!(by("watcher", "link list").ok().contains(OWNER));
    by("watcher", "volume export mine@s other-copy").fails_naming(&["may not read"]);

    cluster.try_cli("credential revoke admin").fails_naming(&["cannot revoke itself"]);
    cluster.try_cli("credential revoke nobody").fails_naming(&["credential list"]);
    let id = cluster.cli("credential revoke tenant")["revoked"][0]["id"].clone();
    by("tenant", "volume list").fails_naming(&["tenant has been revoked"]);
    cluster.try_cli("credential issue tenant --volume mine").fails_naming(&["--renew"]);
    cluster.cli("credential issue tenant --volume mine --renew");
    by("tenant", "volume list").ok();
    let list = cluster.cli("credential list");
    let revoked = list.items().iter().filter(|it| it["state"] == "revoked");
    assert!(revoked.map(|it| &it["id"]).eq([&id]), "{list}");
    model.check(&cluster);

    let log = audit(&cluster);
    for (name, action, request, outcome) in [
        ("admin", "CreateVolume", "mine", "begun"),
        ("admin", "CreateVolume", "mine", "done"),
        ("admin", "Revoke", id.text(), "done"),
        ("admin", "Revoke", "admin", "failed"),
        ("tenant", "DeleteVolume", "mine", "denied"),
    ] {
        let found = log.iter().any(|line| {
            [&line["name"], &line["action"], &line["outcome"]] == [name, action, outcome]
                && line["request"].text().contains(request)
        });
        assert!(found, "{name} {action} {outcome} is not in {log:#?}");
    }
    keys_are_private_and_go_nowhere(&cluster);
}

fn keys_are_private_and_go_nowhere(cluster: &Cluster) {
    let mut said = cluster.description().to_string() + &format!("{:?}", audit(cluster));
    let mut keys = vec!["authority/ca.key".to_owned(), "credentials/admin/tls.key".to_owned()];
    for name in cluster.names("") {
        said += &(cluster.log(&name) + &cluster.metrics(&name));
        said += &cluster.try_cli(&format!("node --config {name}.toml --check")).ok();
        keys.push(format!("credentials/{name}/tls.key"));
    }
    let mode = |name: &str| cluster.path(name).metadata().unwrap().permissions().mode() & 0o777;
    for key in keys {
        let text = fs::read_to_string(cluster.path(&key)).unwrap();
        assert!(text.lines().all(|line| line.len() < 20 || !said.contains(line)), "{key}");
        assert_eq!(mode(&key), 0o600);
    }
    assert_eq!([mode("nbd.sock"), mode("master-1/audit.log")], [0o600; 2]);
    let key = cluster.path("credentials/admin/tls.key");
    fs::set_permissions(key, fs::Permissions::from_mode(0o644)).unwrap();
    cluster.try_cli("status").fails_naming(&["tls.key", "chmod"]);
}

/// A program that calls the cluster directly, without the client library's checks.
struct Peer {
    masters: Masters,
    fabric: Fabric,
}

impl Peer {
    fn new(
        cluster: &Cluster,
        id: ClusterId,
        guard: Guard,
        control: &tokio::runtime::Runtime,
    ) -> Self {
        let master = vec![listen(cluster, "master-1", Some("master")).to_string()];
        let transport = GrpcTransport::new(master, guard.clone(), control.handle().clone());
        let config =
            cairn_fabric::Config { connect_timeout: TIMEOUT, ..cairn_fabric::Config::new(guard) };
        let fabric = FabricNode::new(id, &[Handle::current()], config).fabric(0);
        Self { masters: Masters::new(transport), fabric }
    }

    async fn volume(&self, name: &str) -> pb::VolumeInfo {
        self.masters.call(pb::GetVolume { name: name.to_owned() }).await.unwrap()
    }

    /// `None` if there is no connection.
    async fn ask(
        &self,
        to: Endpoint,
        head: &impl Request,
        body: &[u8],
    ) -> Option<Result<(), Code>> {
        match self.fabric.call(to, head, Buf::copy_from(body).into(), TIMEOUT).await {
            Ok(_) => Some(Ok(())),
            Err(CallError::Refused(refusal)) => Some(Err(refusal.code)),
            Err(CallError::Unreachable) => None,
            Err(CallError::TimedOut) => panic!("no answer"),
        }
    }
}

fn first_segment(info: &pb::VolumeInfo) -> (Endpoint, Target) {
    let route = &info.segments[0];
    let segment = SegmentId { volume: VolumeId(info.id), index: route.index };
    (
        Endpoint::parse(&route.address, route.thread).unwrap(),
        Target::new(segment, Epoch(route.epoch)),
    )
}

#[test]
fn the_fabric_serves_only_what_a_capability_allows() {
    const OK: Option<Result<(), Code>> = Some(Ok(()));
    const NO: Option<Result<(), Code>> = Some(Err(Code::Unauthorized));
    let cluster = Cluster::dev(SMALL);
    let mut models = ["mine", "theirs"].map(|name| Model::filled(&cluster, name, MIB));
    cluster.cli("credential issue writer --volume mine");
    cluster.cli("credential issue reader --read-only-volume mine");
    make_foreign_admin(&cluster);
    cluster.await_detached("mine");
    let id = ClusterId(u64::from_str_radix(cluster.cli("status")["cluster"].text(), 16).unwrap());
    let control =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let control = control.unwrap();
    let load = |path: &str| Guard::load(&cluster.path(path)).unwrap();
    block_on(async {
        let peer = |guard| Peer::new(&cluster, id, guard, &control);
        let [admin, writer, reader] =
            ["admin", "writer", "reader"].map(|name| peer(load(&format!("credentials/{name}"))));
        let theirs = admin.volume("theirs").await;
        let attach = |volume| pb::Attach {
            volume,
            holder: "test".into(),
            token: fastrand::u64(1..),
            ..Default::default()
        };
        let mine = writer.masters.call(attach(writer.volume("mine").await.id)).await.unwrap();
        let ((to, target), attachment) = (first_segment(&mine), Epoch(mine.attachment));
        let (show, read) =
            (ShowCapabilities::default(), Read { target, blocks: 1, ..Read::default() });
        let write_id = WriteId { attachment, serial: 1, ..WriteId::default() };
        let write = Change { target, write_id, offset_bytes: 0, length_bytes: 1 };
        let change = |byte: u8| [&[byte][..], &crc32c(&[byte]).to_le_bytes()].concat();
        let (harmless, harmful) = (change(models[0].bytes[0]), change(!models[0].bytes[0]));

        // No credential, and another cluster's.
        for guard in [Guard::unchecked(), load("other/credentials/admin")] {
            assert_eq!(peer(guard).ask(to, &read, &[]).await, None);
        }

        // A capability is needed, and suffices.
        assert_eq!(writer.ask(to, &read, &[]).await, NO);
        assert_eq!(writer.ask(to, &show, &mine.capability).await, OK);
        assert_eq!(writer.ask(to, &write, &harmless).await, OK);

        // A capability is bound to one volume, one holder, its rights and its epoch.
        let (their_owner, their_target) = first_segment(&theirs);
        writer.ask(their_owner, &show, &mine.capability).await;
        assert_eq!(writer.ask(their_owner, &show, &theirs.capability).await, NO);
        assert_eq!(writer.ask(their_owner, &Read { target: their_target, ..read }, &[]).await, NO);
        let later = Announce { target, attachment: Epoch(attachment.0 + 1) };
        let asked = pb::Authorize { volume: mine.id, attachment: u64::MAX, id: None };
        writer.ask(to, &show, &writer.masters.call(asked).await.unwrap().capability).await;
        assert_eq!(writer.ask(to, &later, &[]).await, NO);
        assert_eq!(writer.ask(to, &Freeze { target, snapshot: SnapshotId(1) }, &[]).await, NO);
        for (peer, volume) in [(&writer, theirs.id), (&reader, mine.id)] {
            let refusal = peer.masters.call(attach(volume)).await.unwrap_err();
            assert_eq!(refusal.code(), Some(Refused::Denied));
        }

        // A write with a read-only capability, a borrowed one, and one that has been changed.
        let own = reader.masters.call(asked).await.unwrap().capability;
        assert_eq!(reader.ask(to, &show, &own).await, OK);
        assert_eq!(reader.ask(to, &read, &[]).await, OK);
        assert_eq!(reader.ask(to, &show, &mine.capability).await, NO);
        let forged = [&mine.capability[..40], &own[40..]].concat();
        assert_eq!(reader.ask(to, &show, &forged).await, NO);
        assert_eq!(reader.ask(to, &write, &harmful).await, NO);

        // ChunkServers serve only nodes.
        let store = Endpoint { address: listen(&cluster, "chunkserver-1", None), thread: 0 };
        for peer in [&writer, &admin] {
            assert_eq!(peer.ask(store, &Fetch::default(), &[]).await, Some(Err(Code::Forbidden)));
        }

        // Retiring a key invalidates the capabilities it signed, and a revocation closes the
        // connection.
        cluster.cli("credential rotate-key --retire");
        let began = std::time::Instant::now();
        while reader.ask(to, &read, &[]).await == OK {
            assert!(began.elapsed() < TIMEOUT, "the retired key still serves");
            cairn_reactor::sleep(TIMEOUT / 1000).await;
        }
        assert_eq!(reader.ask(to, &show, &own).await, NO);
        cluster.cli("credential revoke credentials/writer");
        eventually("it is cut off", || cluster.log(OWNER).contains("has been revoked"));
        for _ in 0..2 {
            assert_eq!(writer.ask(to, &write, &harmful).await, None);
        }
    });
    cluster.cli("volume detach mine --force");
    models.iter_mut().for_each(|model| model.check(&cluster));
}

#[test]
fn a_new_volume_shows_nothing_of_a_deleted_one() {
    let cluster = Cluster::dev(&format!("{SMALL} --preallocate --disk-size 128M"));
    Model::filled(&cluster, "vm", 16 * MIB);
    cluster.await_detached("vm");
    cluster.cli("volume delete vm --yes");
    eventually("its space is free", || cluster.replicas_on("chunkserver-1") == 0);
    let mut model = Model::blank(&cluster, "vm", 16 * MIB, "");
    let mut nbd = cluster.connect("vm");
    model.check_on(&mut nbd);
    // Each of these leaves most of its block, its append and its chunk unwritten.
    (0..64).for_each(|nth| model.write(&mut nbd, nth * 250_001, 1 + nth * 70));
    model.check_on(&mut nbd);
}
