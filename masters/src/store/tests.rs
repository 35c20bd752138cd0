use openraft::{
    EntryPayload,
    storage::RaftStateMachine,
    testing::{StoreBuilder, Suite, log_id},
};
use tempfile::TempDir;

use super::*;
use crate::codec::{Batch, Entry, Types};

struct Fresh;

impl StoreBuilder<Types, Store, Machine, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, Store, Machine), openraft::StorageError<StoreId>> {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path(), "m")?;
        Ok((directory, store.clone(), Machine::load(store)?))
    }
}

#[test]
fn passes_the_storage_suite_of_openraft() {
    Suite::test_all(Fresh).unwrap();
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
    let (directory, store, _) = Fresh.build().await.unwrap();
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
    let (directory, store, _) = Fresh.build().await.unwrap();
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

    // Until its pages are durable, a commit leaves the header pointing at the one before.
    second[..512].copy_from_slice(&first[..512]);
    assert_eq!(recover(&second).unwrap(), "first vote");
}

#[test]
fn a_flipped_bit_is_noticed() {
    let mut value = seal(b"entry".to_vec());
    assert_eq!(unseal(&value).unwrap(), b"entry");
    value[0] ^= 1;
    assert!(matches!(unseal(&value), Err(StoreError::Damaged(_))));
}

#[tokio::test]
async fn commands_decided_in_an_earlier_term_are_skipped() {
    let (_directory, _, mut machine) = Fresh.build().await.unwrap();
    let batch = Batch { term: 1, commands: vec![b"would be refused".to_vec()] };
    let entry = Entry { log_id: log_id(2, 1, 0), payload: EntryPayload::Normal(batch) };
    assert!(machine.apply([entry]).await.unwrap()[0].0.is_empty());
}

#[tokio::test]
async fn an_image_that_a_crash_cut_short_leaves_the_last_one_in_force() {
    use futures_util::FutureExt;
    use redb::ReadableTableMetadata;

    let (_directory, store, _) = Fresh.build().await.unwrap();
    let save = |index: u8, bytes: usize| {
        let last_log_id = Some(log_id(1, 1, index.into()));
        let meta = crate::codec::SnapshotMeta { last_log_id, ..Default::default() };
        let store = store.clone();
        async move { store.save_snapshot(&meta, &Arc::new(vec![index; bytes])).await.unwrap() }
    };
    let stored = || store.snapshot().unwrap().unwrap().snapshot.into_inner();
    let pieces =
        || store.0.database.begin_read().unwrap().open_table(SNAPSHOT).unwrap().len().unwrap();
    save(1, 3 << 20).await;
    let before = pieces();

    // Polled once, it gets no further than its first transaction while the store is held.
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
