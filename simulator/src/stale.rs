//! Stale disks: an old image that is put in a disk's place, and disks that damage has set back.

use std::time::Duration;

use cairn_protocol::{DiskId, Level, pb};
use cairn_reactor::{sim::SimDisk, sleep};

use crate::{cluster::Node, operator::Operator, world::Violation};

const POLL: Duration = Duration::from_millis(500);

type Image = Vec<(u64, Vec<u8>)>;

pub fn image_of(disk: &SimDisk) -> Image {
    let ranges = disk.written_ranges().into_iter();
    ranges.map(|range| (range.start, disk.peek(range.start, range.count()))).collect()
}

fn restore(disk: &SimDisk, image: &Image) {
    disk.wipe();
    image.iter().for_each(|(at, bytes)| disk.poke(*at, bytes));
}

fn disks_of<'a>(
    status: &'a pb::Status,
    node: &'a Node,
) -> impl Iterator<Item = &'a pb::DiskStatus> {
    status.nodes.iter().filter(|it| it.name == node.name).flat_map(|it| &it.disks)
}

fn is_stale(status: &pb::Status, disk: u64) -> bool {
    let remedy = format!("accept-stale {}", DiskId(disk));
    status.problems.iter().any(|problem| problem.contains(&remedy))
}

/// Accepts each damaged disk that is reported as stale: damage to both copies of a journal's end
/// sets a disk back. An undamaged disk that is wrongly reported stays out, which fails the run
/// since the cluster cannot heal.
pub async fn accept_damaged_disks(operator: Operator) {
    loop {
        sleep(POLL).await;
        for node in operator.cluster.stores().filter(|node| node.is_damaged.get()) {
            let status = operator.status().await;
            for disk in disks_of(&status, node).filter(|disk| is_stale(&status, disk.id)) {
                drop(operator.ask(pb::AcceptStaleDisk { disk: disk.id }).await);
            }
        }
    }
}

/// Checks that an image from before a node's last start stays out of use through restarts and
/// elections, and that the real disk then serves again. Never returns if it does not.
pub async fn check_old_image(operator: &Operator, node: &Node) -> Result<(), Violation> {
    // An image whose revision was not yet reported is as new as the disk after its next start, so
    // only a second admission is a violation.
    if is_old_image_admitted(operator, node).await? && is_old_image_admitted(operator, node).await?
    {
        return Err(Violation::Data(format!("{} serves an old image of its disk", node.name)));
    }
    Ok(())
}

async fn is_old_image_admitted(operator: &Operator, node: &Node) -> Result<bool, Violation> {
    let (cluster, disk, status) = (&operator.cluster, &node.disks()[0], operator.status().await);
    let is_first =
        |it: &&pb::DiskStatus| it.state == "up" && node.paths[0].as_os_str() == &*it.path;
    let id = disks_of(&status, node).find(is_first).map(|it| it.id);
    let Some(id) = id.filter(|_| Level::from_field(status.level) > Level::FIRST) else {
        return Ok(false);
    };
    let is_up =
        |status: &pb::Status| disks_of(status, node).any(|it| it.id == id && it.state == "up");
    let await_up = async |up| {
        while is_up(&operator.status().await) != up {
            sleep(POLL).await;
        }
    };
    let stop = async || {
        node.host.power_cut();
        await_up(false).await;
        image_of(disk)
    };
    let old = stop().await;
    cluster.boot(node);
    await_up(true).await;
    let current = stop().await;
    restore(disk, &old);
    for _ in 0..2 {
        cluster.masters.change_leader(Duration::from_millis(10), Duration::ZERO).await;
        cluster.boot(node);
        sleep(3 * POLL).await;
        let status = operator.status().await;
        if is_up(&status) {
            return Ok(true);
        } else if !is_stale(&status, id) {
            let what = format!("{} is not told that its disk is stale", node.name);
            return Err(Violation::Data(what));
        }
        stop().await;
    }
    restore(disk, &current);
    cluster.boot(node);
    await_up(true).await;
    Ok(false)
}
