//! Random work, interrupted by repeated crashes, against a model of what was acknowledged.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use cairn_reactor::{Safeguard, sleep, timeout};
use fastrand::Rng;
use futures_util::future::join_all;

use super::*;
use crate::ChunkState;

#[derive(Clone, Copy, Debug, Default)]
struct Promised {
    exists: bool,
    may_be_deleted: bool,
    length_bytes: u32,
    epoch: Epoch,
    sealed: bool,
}

type Model = RefCell<BTreeMap<ChunkId, Promised>>;

async fn work(fs: &Ussfs, model: &Model, mut rng: Rng) {
    loop {
        let chunk = ChunkId(model.borrow().len() as u64 + 1);
        let promise =
            |change: &dyn Fn(&mut Promised)| change(model.borrow_mut().entry(chunk).or_default());
        promise(&|p| p.may_be_deleted = true);
        create(fs, chunk).await.unwrap();
        promise(&|p| (p.exists, p.may_be_deleted) = (true, false));
        let mut sent_bytes = 0;
        for _ in 0..rng.u32(..6) {
            let mut tickets = Vec::new();
            for _ in 0..rng.u32(1..4) {
                let length_bytes = 4096 * rng.u32(1..7);
                let data = contents(chunk, sent_bytes, length_bytes);
                if let Ok(ticket) = fs.append(chunk, EPOCH, sent_bytes, &data) {
                    sent_bytes += length_bytes;
                    tickets.push((ticket, sent_bytes));
                }
            }
            for (ticket, end_bytes) in tickets {
                fs.durable(ticket).await.unwrap();
                promise(&|p| p.length_bytes = end_bytes);
            }
            if rng.u32(..30) == 0 {
                sleep(Duration::from_millis(rng.u64(380..420))).await;
            }
        }
        if rng.bool() {
            let fenced = fs.fence(chunk, Epoch(5)).await.unwrap();
            assert_eq!((fenced.length_bytes, fenced.exact), (sent_bytes, true));
            promise(&|p| p.epoch = Epoch(5));
        }
        if rng.bool() {
            let length_bytes = 4096 * rng.u32(..=sent_bytes / 4096);
            promise(&|p| p.length_bytes = length_bytes);
            fs.seal(chunk, length_bytes).await.unwrap();
            promise(&|p| p.sealed = true);
        }
        if rng.u32(..4) > 0 {
            promise(&|p| p.may_be_deleted = true);
            fs.delete(chunk).unwrap();
            fs.sync().await.unwrap();
            promise(&|p| p.exists = false);
        }
    }
}

async fn kept_promises(fs: &Ussfs, model: &Model) -> Result<(), String> {
    let promises = model.borrow().clone();
    for (chunk, promised) in promises {
        let kept = match fs.info(chunk) {
            Err(_) => promised.may_be_deleted,
            Ok(info) if !promised.exists => info.allocated_bytes == 0 && promised.length_bytes == 0,
            Ok(info) => {
                info.epoch >= promised.epoch
                    && (!info.exact || info.length_bytes >= promised.length_bytes)
                    && (!promised.sealed
                        || (info.state, info.length_bytes)
                            == (ChunkState::Sealed, promised.length_bytes))
                    && holds(fs, chunk, info.length_bytes.max(promised.length_bytes)).await
            }
        };
        if !kept {
            return Err(format!("{chunk}: promised {promised:?}, found {:?}", fs.info(chunk)));
        }
    }
    let allocated_bytes = fs.list().into_iter().map(|(_, info)| u64::from(info.allocated_bytes));
    assert_eq!(fs.vitals().used_bytes(), allocated_bytes.sum::<u64>());
    Ok(())
}

fn run(seed: u64, sabotage: bool) -> Result<(), String> {
    let (sim, host, disk) = world(seed);
    if sabotage {
        sim.sabotage(Safeguard::Flush);
    }
    let (mut rng, model) = (Rng::with_seed(seed), Model::default());
    for _ in 0..12 {
        // Formats and mounts are interrupted too.
        let limit = Duration::from_micros(rng.u64(..6000));
        let interrupted =
            host.block_on(async { timeout(limit, mount()).await.map(|fs| fs.map(drop)) });
        interrupted.unwrap_or(Ok(())).unwrap();
        host.power_cut();
        let layout = host.block_on(async {
            let fs = mount().await.unwrap();
            kept_promises(&fs, &model).await?;
            let workers = (0..rng.u32(1..4)).map(|_| work(&fs, &model, rng.fork()));
            let workers = join_all(workers);
            let limit_ms = if rng.u32(..4) == 0 { 450 } else { 20 };
            let _ = timeout(Duration::from_micros(rng.u64(..limit_ms * 1000)), workers).await;
            Ok::<_, String>(*fs.shared.layout())
        })?;
        if rng.u32(..4) > 0 {
            host.power_cut();
        }
        if rng.u32(..3) == 0 {
            // The next mount repairs the damaged copy, so it must run to its end.
            host.power_cut();
            let at = layout.page_at(0, 0)[rng.usize(..2)];
            disk.corrupt(at, (2 * layout.area_pages * layout.page_bytes) as usize);
            host.block_on(async { kept_promises(&mount().await.unwrap(), &model).await })?;
        }
    }
    Ok(())
}

#[test]
fn what_was_acknowledged_survives_crashes_and_the_loss_of_either_copy_of_the_metadata() {
    for seed in 0..120 {
        assert_eq!(run(seed, false), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_model_notices_a_missing_flush() {
    assert!((0..120).any(|seed| run(seed, true).is_err()));
}

mod real {
    use futures_util::future::select;

    use super::*;

    #[test]
    fn what_was_acknowledged_survives_the_end_of_its_process() {
        stage::on_a_real_disk(|stage| {
            let (mut rng, model) = (Rng::with_seed(1), Model::default());
            for round in 1..=8 {
                stage.block_on(async {
                    let fs = mount().await.unwrap();
                    assert_eq!(kept_promises(&fs, &model).await, Ok(()));
                    let workers = join_all((0..3).map(|_| work(&fs, &model, rng.fork())));
                    let enough = async {
                        while model.borrow().len() < 6 * round {
                            sleep(Duration::from_micros(100)).await;
                        }
                    };
                    select(workers, Box::pin(enough)).await;
                });
            }
            let kept =
                stage.block_on(async { kept_promises(&mount().await.unwrap(), &model).await });
            assert_eq!(kept, Ok(()));
        });
    }
}
