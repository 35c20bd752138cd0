//! Who counts as a volume's holder, and the users that the masters remember for it.

use cairn_protocol::{
    control::Code,
    pb,
    wire::{Capability, right},
};
use zerocopy::FromBytes;

use super::cluster::{Cluster, identity};

fn id(instance: u64, lock: u64) -> Option<pb::HolderId> {
    Some(pb::HolderId { instance, lock, origin: 0 })
}

fn attach(volume: u64, instance: u64, lock: u64) -> pb::Attach {
    pb::Attach { volume, holder: "g".into(), id: id(instance, lock), ..Default::default() }
}

fn run_gateways(cluster: &mut Cluster, instances: &[u64], seconds: u32) {
    for _ in 0..seconds {
        for &instance in instances {
            let node = Some(identity("g", instance));
            cluster.call(pb::ClientHeartbeat { node, gateway: true, ..Default::default() });
        }
        cluster.run_ms(1000);
    }
}

#[test]
fn a_holder_comes_back_only_if_its_earlier_process_has_gone() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    cluster.call(attach(volume, 1, 1));
    cluster.call(attach(volume, 2, 1));
    cluster.refuses(attach(volume, 3, 3), Code::Undecided);
    run_gateways(&mut cluster, &[2, 3], 4);
    assert!(cluster.has_problem("Two gateways are called g"));
    // The holder pauses, and the other process is known to be a duplicate.
    run_gateways(&mut cluster, &[3], 7);
    assert!(cluster.refuses(attach(volume, 3, 3), Code::InUse).contains("another process"));

    // The holder is replaced on another machine.
    run_gateways(&mut cluster, &[], 6);
    run_gateways(&mut cluster, &[2], 1);
    cluster.refuses(attach(volume, 4, 4), Code::Undecided);
    run_gateways(&mut cluster, &[4], 5);
    cluster.call(attach(volume, 4, 4));
}

#[test]
fn only_the_holder_renews_offers_or_ends_its_attachment() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    let first = cluster.call(attach(volume, 1, 1)).attachment;
    cluster.call(pb::Detach { volume, attachment: first, id: id(1, 1), ..Default::default() });
    let attachment = cluster.call(attach(volume, 2, 2)).attachment;
    for (asked, id, writes) in [
        (attachment, id(2, 2), true),
        (attachment, id(1, 1), false),
        (attachment, None, false),
        (u64::MAX, id(1, 1), false),
    ] {
        let bytes = cluster.call(pb::Authorize { volume, attachment: asked, id }).capability;
        let claims = Capability::read_from_bytes(&bytes).unwrap().claims;
        assert_eq!(claims.rights & right::WRITE != 0, writes, "{asked} {id:?}");
    }
    let (id, successor) = (id(1, 1), "*".to_owned());
    cluster.refuses(pb::Detach { volume, attachment, id, ..Default::default() }, Code::Denied);
    let offer = pb::HandOver { volume, attachment, successor, id, ..Default::default() };
    cluster.refuses(offer, Code::Denied);
    run_gateways(&mut cluster, &[1], 7);
    assert!(!cluster.call(pb::GetVolume { name: "v".into() }).holder_alive);
}

#[test]
fn a_delayed_change_to_the_users_undoes_no_later_one() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    let user = |attachment| pb::VolumeUser { host: "h".into(), attachment, ..Default::default() };
    let users = |cluster: &mut Cluster| cluster.call(pb::GetVolume { name: "v".into() }).users;
    let attachment = cluster.call(attach(volume, 1, 1)).attachment;
    let update = |serial, add, remove| {
        let (holder, id) = ("g".to_owned(), id(1, 1));
        pb::UpdateUsers { volume, attachment, holder, id, serial, add, remove, ..<_>::default() }
    };
    let removal = update(1, vec![], vec![user(attachment)]);
    cluster.call(update(2, vec![user(0)], vec![]));
    cluster.call(removal.clone());
    assert_eq!(users(&mut cluster), [user(attachment)]);
    let next = cluster.call(pb::Attach { users: vec![user(0)], ..attach(volume, 1, 1) }).attachment;
    cluster.call(removal);
    assert_eq!(users(&mut cluster), [user(next)]);

    cluster.call(pb::Detach { volume, force: true, ..Default::default() });
    cluster.call(attach(volume, 1, 1));
    let back = pb::Attach { users: vec![user(0)], ..attach(volume, 1, 1) };
    assert!(cluster.refuses(back, Code::InUse).contains("readmit v h"));
}
