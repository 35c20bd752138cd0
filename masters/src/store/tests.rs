//! Tests of the store: openraft's suite, identity checks, crashes and corruption.

use openraft::{
    EntryPayload,
    storage::RaftStateMachine,
    testing::{StoreBuilder, Suite, log_id},
};
use tempfile::TempDir;

use super::*;
use crate::proto::Batch;

fn temp_store() -> (TempDir, Store) {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), "m").unwrap();
    (directory, store)
}

struct TempStore;

impl StoreBuilder<Types, RaftLog, StateMachine, TempDir> for TempStore {
    async fn build(
        &self,
    ) -> Result<(TempDir, RaftLog, StateMachine), openraft::StorageError<StoreId>> {
        let (directory, store) = temp_store();
        let machine = StateMachine::load(store.clone())?;
        Ok((directory, RaftLog { store, snapshots: machine.snapshots.clone() }, machine))
    }
}

#[test]
fn passes_the_storage_suite_of_openraft() {
    Suite::test_all(TempStore).unwrap();
}

#[test]
fn a_store_keeps_its_identity_and_serves_one_owner() {
    let directory = tempfile::tempdir().unwrap();
    let open = |owner| Store::open(directory.path(), owner).map(|store| store.id());
    let first = Store::open(directory.path(), "a").unwrap();
    assert!(matches!(open("a"), Err(StoreError::InUse)));
    let id = first.id();
    drop(first);
    assert!(matches!(open("b"), Err(StoreError::Owner(owner)) if owner == "a"));
    assert_eq!(open("a").unwrap(), id);
}

#[tokio::test]
async fn an_unknown_version_is_refused_by_name() {
    let (directory, store) = temp_store();
    let bump = store.write(|transaction| {
        transaction.open_table(IDENTITY)?.insert("version", "7")?;
        Ok(())
    });
    bump.await.unwrap();
    drop(store);
    let error = Store::open(directory.path(), "m").err().unwrap();
    assert!(error.to_string().contains("version \"7\""), "{error}");
}

#[test]
fn another_file_is_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    let (path, contents) = (directory.path().join(FILE_NAME), vec![7; 10_000]);
    fs::write(&path, &contents).unwrap();
    assert!(Store::open(directory.path(), "m").is_err());
    assert_eq!(fs::read(&path).unwrap(), contents);
}

#[tokio::test]
async fn after_a_crash_a_torn_commit_is_undone_and_a_damaged_one_is_refused() {
    let (directory, store) = temp_store();
    // What a crash would leave after the record was committed.
    let image_with = async |value: &'static [u8]| {
        let insert = move |transaction: &WriteTransaction| {
            transaction.open_table(RECORDS)?.insert("test", value)?;
            Ok(())
        };
        store.write(insert).await.unwrap();
        fs::read(directory.path().join(FILE_NAME)).unwrap()
    };
    let recover = |image: &[u8]| {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(FILE_NAME), image).unwrap();
        let store = Store::open(directory.path(), "m")?;
        let records = store.0.database.begin_read()?.open_table(RECORDS)?;
        Ok(String::from_utf8_lossy(records.get("test")?.unwrap().value()).into_owned())
    };
    let (first, mut second) = (image_with(b"first vote").await, image_with(b"second vote").await);
    assert_eq!(recover(&second).unwrap(), "second vote");

    let at = second.windows(11).position(|bytes| bytes == b"second vote").unwrap();
    second[at] ^= 1;
    let damaged: Result<_, StoreError> = recover(&second);
    assert!(matches!(damaged, Err(StoreError::Damaged(_))), "{damaged:?}");

    // Until its pages are durable, a commit leaves the header pointing at the previous commit.
    second[..512].copy_from_slice(&first[..512]);
    assert_eq!(recover(&second).unwrap(), "first vote");
}

/// A store with enough rows for several levels of pages, and those rows.
async fn filled() -> (TempDir, Store, Vec<(u64, Vec<u8>)>) {
    let (directory, store) = temp_store();
    let rows: Vec<_> = (0..40).map(|key| (key, format!("{key:0>300}").into_bytes())).collect();
    let written = rows.clone();
    let fill = move |transaction: &WriteTransaction| {
        let mut log = transaction.open_table(LOG)?;
        written.iter().try_for_each(|(key, value)| log.insert(key, value.as_slice()).map(drop))?;
        Ok(())
    };
    store.write(fill).await.unwrap();
    (directory, store, rows)
}

fn rows_of(store: &Store) -> Result<Vec<(u64, Vec<u8>)>, StoreError> {
    let log = store.0.database.begin_read()?.open_table(LOG)?;
    log.iter()?
        .map(|row| Ok(row.map(|(key, value)| (key.value(), value.value().to_vec()))?))
        .collect()
}

#[tokio::test]
async fn a_flipped_byte_is_reported_as_damage_or_changes_nothing() {
    let (directory, store, rows) = filled().await;
    let (id, path) = (store.id(), directory.path().join(FILE_NAME));
    drop(store);
    let image = fs::read(&path).unwrap();
    // The header's fields, and the structure at the start of each page that was ever used.
    let used = (4096..image.len()).step_by(4096).filter(|&page| image[page] != 0);
    let places = (0..320).filter(|at| at < &40 || at % 8 == 0);
    let mut refused = 0;
    for at in places.chain(used.flat_map(|page| [0, 2, 5, 30].map(|at| page + at))) {
        let mut damaged = image.clone();
        damaged[at] ^= 0xff;
        fs::write(&path, damaged).unwrap();
        match Store::open(directory.path(), "m") {
            Ok(store) => assert!(store.id() == id && rows_of(&store).unwrap() == rows, "byte {at}"),
            Err(StoreError::Damaged(_)) => refused += 1,
            Err(error) => panic!("byte {at}: {error}"),
        }
    }
    assert!(refused > 30, "{refused}");
    for length in [0, 100, image.len() / 2] {
        fs::write(&path, &image[..length]).unwrap();
        let error = Store::open(directory.path(), "m").err().unwrap().to_string();
        assert!(error.contains("raft.redb there is damaged"), "{length}: {error}");
    }
}

#[tokio::test]
async fn a_page_that_goes_bad_while_the_store_is_open_is_never_used() {
    use std::os::unix::fs::FileExt;

    let (directory, store, _) = filled().await;
    // This pushes the rows out of redb's cache.
    let meta = crate::codec::SnapshotMeta::default();
    SnapshotStore::default()
        .save(&store, &meta, &Arc::new(vec![1; 3 * CACHE_BYTES]))
        .await
        .unwrap();
    snapshot::read(&store).unwrap();
    let path = directory.path().join(FILE_NAME);
    let (image, file) = (fs::read(&path).unwrap(), File::options().write(true).open(path).unwrap());
    let pages = (0..).step_by(4096).zip(image.chunks(4096)).filter(|(_, page)| page[0] == 1);
    for (at, _) in pages.filter(|(_, page)| page[4000] != 1 && page.contains(&b'0')) {
        // A leaf's number of rows.
        file.write_all_at(&[0xff], at + 3).unwrap();
    }
    assert!(matches!(rows_of(&store), Err(StoreError::Damaged(_))));
    assert!(matches!(store.failure(), Some(StoreError::Damaged(_))));
}

#[test]
fn a_flipped_bit_is_noticed() {
    let mut value = append_crc(b"entry".to_vec());
    assert_eq!(verify_crc(&value).unwrap(), b"entry");
    value[0] ^= 1;
    assert!(matches!(verify_crc(&value), Err(StoreError::Damaged(_))));
}

#[tokio::test]
async fn commands_decided_in_an_earlier_term_are_skipped() {
    let (_directory, _, mut machine) = TempStore.build().await.unwrap();
    let batch = Batch { term: 1, commands: vec![b"would be refused".to_vec()] };
    let entry = Entry { log_id: log_id(2, 1, 0), payload: EntryPayload::Normal(batch) };
    assert!(machine.apply([entry]).await.unwrap()[0].outcomes.is_empty());
}

#[tokio::test]
async fn a_snapshot_that_a_crash_cut_short_leaves_the_previous_one_active() {
    use futures_util::FutureExt;
    use redb::ReadableTableMetadata;

    let (_directory, store) = temp_store();
    let snapshots = &SnapshotStore::default();
    let save = |index: u8, bytes: usize| {
        let last_log_id = Some(log_id(1, 1, index.into()));
        let meta = crate::codec::SnapshotMeta { last_log_id, ..Default::default() };
        let store = store.clone();
        async move { snapshots.save(&store, &meta, &Arc::new(vec![index; bytes])).await.unwrap() }
    };
    let stored = || snapshot::read(&store).unwrap().unwrap().snapshot.into_inner();
    let pieces =
        || store.0.database.begin_read().unwrap().open_table(SNAPSHOT).unwrap().len().unwrap();
    save(1, 3 << 20).await;
    let before = pieces();

    // The open transaction blocks the save, so one poll starts only its first step.
    let held = store.0.database.begin_write().unwrap();
    assert!(save(2, 3 << 20).now_or_never().is_none());
    drop(held);
    while pieces() == before {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    assert!(stored() == vec![1; 3 << 20]);

    save(4, 100).await;
    save(3, 200).await;
    assert_eq!(stored(), [4; 100]);
    save(5, 3 << 20).await;
    assert!(stored() == vec![5; 3 << 20] && pieces() == before);
}
