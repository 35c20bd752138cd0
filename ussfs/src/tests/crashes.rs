//! Random work, interrupted by repeated crashes, against a model of what was acknowledged.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use cairn_reactor::{Safeguard, sleep, timeout};
use fastrand::Rng;
use futures_util::future::{join, join_all};

use super::*;
use crate::ChunkState;

/// The least, so that it often wraps around and fills.
const AREA_BYTES: u64 = 192 << 10;

#[derive(Clone, Copy, Debug, Default)]
struct Acked {
    exists: bool,
    may_be_deleted: bool,
    length_bytes: u32,
    epoch: Epoch,
    sealed: bool,
}

type Model = RefCell<BTreeMap<ChunkId, Acked>>;

async fn work(fs: &Ussfs, model: &Model, mut rng: Rng) {
    loop {
        let chunk = ChunkId(model.borrow().len() as u64 + 1);
        let record =
            |change: &dyn Fn(&mut Acked)| change(model.borrow_mut().entry(chunk).or_default());
        record(&|p| p.may_be_deleted = true);
        let packed = fs.status().write_ahead_bytes() > 0 && rng.u32(..4) > 0;
        match packed {
            true => fs.create_packed(chunk, EPOCH, CAPACITY_BYTES, 512).await.unwrap(),
            false => create(fs, chunk).await.unwrap(),
        }
        record(&|p| (p.exists, p.may_be_deleted) = (true, false));
        let mut sent_bytes = 0;
        for _ in 0..rng.u32(..6) {
            let mut handles = Vec::new();
            for _ in 0..rng.u32(1..4) {
                let length_bytes = match packed {
                    true if rng.u32(..8) == 0 => 512 * rng.u32(56..96),
                    true => 512 * rng.u32(1..24),
                    false => 4096 * rng.u32(1..7),
                };
                let data = contents(chunk, sent_bytes, length_bytes);
                if let Ok(handle) = fs.append(chunk, EPOCH, sent_bytes, &data) {
                    sent_bytes += length_bytes;
                    handles.push((handle, sent_bytes));
                }
            }
            for (handle, end_bytes) in handles {
                fs.durable(handle).await.unwrap();
                record(&|p| p.length_bytes = end_bytes);
            }
            if packed && rng.u32(..4) == 0 {
                assert!(holds(fs, chunk, sent_bytes).await);
            }
            if packed && rng.u32(..8) == 0 {
                fs.refresh_metadata().await.unwrap();
            }
            if rng.u32(..30) == 0 {
                sleep(Duration::from_millis(rng.u64(380..420))).await;
            }
        }
        if rng.bool() {
            let fenced = fs.fence(chunk, Epoch(5)).await.unwrap();
            assert_eq!((fenced.length_bytes, fenced.exact), (sent_bytes, true));
            record(&|p| p.epoch = Epoch(5));
        }
        if rng.bool() {
            let length_bytes = 4096 * rng.u32(..=sent_bytes / 4096);
            record(&|p| p.length_bytes = length_bytes);
            fs.seal(chunk, length_bytes).await.unwrap();
            record(&|p| p.sealed = true);
        }
        if rng.u32(..4) > 0 {
            record(&|p| p.may_be_deleted = true);
            fs.delete(chunk).unwrap();
            fs.sync().await.unwrap();
            record(&|p| p.exists = false);
        }
    }
}

async fn check_acked(fs: &Ussfs, model: &Model) -> Result<(), String> {
    let all_acked = model.borrow().clone();
    for (chunk, acked) in all_acked {
        let kept = match fs.info(chunk) {
            Err(_) => acked.may_be_deleted,
            Ok(info) if !acked.exists => info.allocated_bytes == 0 && acked.length_bytes == 0,
            Ok(info) => {
                info.epoch >= acked.epoch
                    && !info.damaged
                    && (!info.exact || info.length_bytes >= acked.length_bytes)
                    && (!acked.sealed
                        || (info.state, info.length_bytes)
                            == (ChunkState::Sealed, acked.length_bytes))
                    && holds(fs, chunk, info.length_bytes.max(acked.length_bytes)).await
            }
        };
        if !kept {
            return Err(format!("{chunk}: promised {acked:?}, found {:?}", fs.info(chunk)));
        }
    }
    let allocated_bytes = fs.list().into_iter().map(|(_, info)| u64::from(info.allocated_bytes));
    assert_eq!(fs.status().used_bytes(), allocated_bytes.sum::<u64>());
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
        let limit = Duration::from_micros(rng.u64(..10_000));
        let interrupted =
            host.block_on(async { timeout(limit, mount()).await.map(|fs| fs.map(drop)) });
        interrupted.unwrap_or(Ok(())).unwrap();
        host.power_cut();
        let layout = host.block_on(async {
            let fs = mount().await.unwrap();
            check_acked(&fs, &model).await?;
            let writers = (0..rng.u32(1..4)).map(|_| work(&fs, &model, rng.fork()));
            let adding_area =
                fs.add_write_ahead_area(if seed.is_multiple_of(3) { 0 } else { AREA_BYTES });
            let writers = join(join_all(writers), adding_area);
            let limit_ms = if rng.u32(..4) == 0 { 450 } else { 20 };
            let _ = timeout(Duration::from_micros(rng.u64(..limit_ms * 1000)), writers).await;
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
            host.block_on(async { check_acked(&mount().await.unwrap(), &model).await })?;
        }
    }
    Ok(())
}

#[test]
fn what_was_acknowledged_survives_crashes_and_the_loss_of_either_copy_of_the_metadata() {
    for seed in 0..240 {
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
        fixture::on_a_real_disk(|fixture| {
            let (mut rng, model) = (Rng::with_seed(1), Model::default());
            for round in 1..=8 {
                fixture.block_on(async {
                    let fs = mount().await.unwrap();
                    assert_eq!(check_acked(&fs, &model).await, Ok(()));
                    fs.add_write_ahead_area(AREA_BYTES).await.unwrap();
                    let writers = join_all((0..3).map(|_| work(&fs, &model, rng.fork())));
                    let enough = async {
                        while model.borrow().len() < 6 * round {
                            sleep(Duration::from_micros(100)).await;
                        }
                    };
                    select(writers, Box::pin(enough)).await;
                });
            }
            let kept =
                fixture.block_on(async { check_acked(&mount().await.unwrap(), &model).await });
            assert_eq!(kept, Ok(()));
        });
    }
}
