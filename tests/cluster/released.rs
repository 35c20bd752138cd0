//! What each release stored opens in this one.
//!
//! `tests/fixtures/RELEASE/cluster.tar.xz` is a `cairn dev` directory of that release, all of whose
//! processes were killed, without its credentials. `tests/fixtures/make` writes it, and describes
//! its contents in the `manifest.json` inside.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use cairn_protocol::Levels;
use rustix::process::Signal;
use serde_json::Value;

use crate::{
    harness::{
        BLOCK, Cluster, Json, MIB, Model, assert_same, eventually, free_address, run, to_usize,
        tool,
    },
    lost_masters::wipe,
};

const SECTOR: u64 = 512;

/// The directory of each release's fixture.
pub fn releases() -> Vec<PathBuf> {
    let fixtures = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"));
    let paths = fixtures.unwrap().map(|entry| entry.unwrap().path());
    let is_release = |path: &PathBuf| {
        path.file_name().unwrap().to_string_lossy().starts_with(|c: char| c.is_ascii_digit())
    };
    let mut releases: Vec<_> = paths.filter(is_release).collect();
    releases.sort();
    assert!(releases.iter().any(|release| release.ends_with("0.1.0")));
    releases
}

/// A copy of a fixture, in a cluster's directory.
pub struct Fixture {
    pub cluster: Cluster,
    manifest: Value,
    /// What each volume and snapshot should hold.
    exports: Vec<Export>,
    _guard: MutexGuard<'static, ()>,
}

/// All copies of a fixture are one cluster, and a host runs only one gateway of a name per cluster.
static ONE_COPY: Mutex<()> = Mutex::new(());

/// A volume or snapshot of the fixture, and its expected contents.
struct Export {
    name: String,
    bytes: Vec<u8>,
}

impl Export {
    /// Each sector that was written repeats the number of that write and its own.
    fn new(name: &str, description: &Value) -> Self {
        let mut bytes = vec![0; to_usize(description["size_bytes"].number())];
        for run in description["runs"].items() {
            let [first, sectors, write] = [0, 1, 2].map(|nth| run[nth].number());
            for sector in first..first + sectors {
                let text = format!("{write:07} {sector:07}\n").repeat(32);
                bytes[Model::span(sector * SECTOR, SECTOR)].copy_from_slice(text.as_bytes());
            }
        }
        Self { name: name.to_owned(), bytes }
    }

    #[track_caller]
    fn check_as(&self, cluster: &Cluster, name: &str) {
        let mut connection = cluster.connect(name);
        let found = connection.read(0, connection.size_bytes);
        assert_same(name, &found.unwrap_or_else(|errno| panic!("{name}: {errno}")), &self.bytes);
    }
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Requires that `found` has all of `expected`. A later release may report more.
#[track_caller]
fn assert_includes(found: &Value, expected: &Value, what: &str) {
    match expected {
        Value::Object(fields) => {
            for (key, value) in fields {
                assert_includes(&found[key], value, &format!("{what}.{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(found.items().len(), items.len(), "{what}: {found}");
            for (found, item) in found.items().iter().zip(items) {
                assert_includes(found, item, what);
            }
        }
        _ => assert_eq!(found, expected, "{what}"),
    }
}

impl Fixture {
    fn unpack(release: &Path, cluster: Cluster) -> Self {
        let guard = ONE_COPY.lock().unwrap_or_else(PoisonError::into_inner);
        eprintln!("opening {release:?}");
        let archive = release.join("cluster.tar.xz");
        run(tool("tar --no-same-owner -xJf").arg(archive).current_dir(cluster.path(""))).ok();
        let manifest = read_json(&cluster.path("manifest.json"));
        let exports = manifest["exports"].as_object().unwrap().iter();
        let exports = exports.map(|(name, description)| Export::new(name, description)).collect();
        Self { cluster, manifest, exports, _guard: guard }
    }

    /// With new credentials and addresses, for `cairn node`. Nothing runs yet.
    pub fn configured(release: &Path) -> Self {
        let addresses = [(); 3].map(|()| free_address());
        let fixture = Self::unpack(release, Cluster::init(&addresses));
        let write = |name: &str, rest: String| fixture.cluster.write_config(name, &rest);
        for (name, address) in fixture.nodes("master").iter().zip(addresses) {
            write(name, format!("[master]\nlisten = '{address}'\ndirectory = '{name}'"));
        }
        let listen = || format!("listen = '{}'\n", free_address());
        for name in fixture.nodes("chunkserver") {
            write(&name, format!("{}[chunkserver]\ndisks = ['{name}/disk0']", listen()));
        }
        write("blockserver-1", listen() + "[blockserver]");
        write("gateway-1", "[gateway]\nsocket = 'nbd.sock'".to_owned());
        fixture
    }

    /// The nodes whose names begin with `prefix`.
    pub fn nodes(&self, prefix: &str) -> Vec<String> {
        let names = self.manifest["nodes"].items().iter().map(|name| name.text().to_owned());
        names.filter(|name| name.starts_with(prefix)).collect()
    }

    pub fn launch(&mut self) {
        self.nodes("").iter().for_each(|name| self.cluster.launch(name));
    }

    /// Reads the exports that the manifest lists under `key`.
    #[track_caller]
    fn check_listed(&self, key: &str) {
        assert!(!self.manifest[key].items().is_empty());
        for name in self.manifest[key].items() {
            self.export(name.text()).check_as(&self.cluster, name.text());
        }
    }

    fn export(&self, name: &str) -> &Export {
        self.exports.iter().find(|export| export.name == name).unwrap()
    }

    #[track_caller]
    fn check_contents(&self) {
        self.exports.iter().for_each(|export| export.check_as(&self.cluster, &export.name));
    }

    /// Checks that the masters report what the release's masters did.
    #[track_caller]
    fn check_metadata(&self) {
        let (cluster, manifest) = (&self.cluster, &self.manifest);
        assert_eq!(cluster.cli_retry("status")["cluster"], manifest["cluster"]);
        let mut volumes = cluster.cli_retry("volume list");
        // 0.1.0 has one field for a clone's source, whether that is still there or not.
        for volume in volumes.as_array_mut().unwrap() {
            if volume["cloned_from"].is_null() {
                volume["cloned_from"] = volume["cloned_from_deleted"].clone();
            }
        }
        assert_includes(&volumes, &manifest["volumes"], "volumes");
        for (command, key) in [("credential list", "revoked"), ("events --last 1000", "events")] {
            let found = cluster.cli_list(command);
            for item in manifest[key].items() {
                let fields = item.as_object().unwrap();
                let matches = |it: &Value| fields.iter().all(|(key, value)| it[key] == *value);
                assert!(found.iter().any(matches), "`{command}` lacks {item}: {found:?}");
            }
        }
    }

    /// Changes each volume, across the edges of blocks, beside and over what the release wrote.
    fn write_to_each_volume(&mut self, fill: u8) {
        for volume in self.exports.iter_mut().filter(|export| !export.name.contains('@')) {
            let mut connection = self.cluster.connect(&volume.name);
            let offset = u64::from(fill) * 16 * BLOCK + SECTOR;
            connection.write(offset, &vec![fill; to_usize(3 * BLOCK)]).unwrap();
            volume.bytes[Model::span(offset, 3 * BLOCK)].fill(fill);
            connection.trim(offset + 8 * BLOCK, 2 * BLOCK).unwrap();
            volume.bytes[Model::span(offset + 8 * BLOCK, 2 * BLOCK)].fill(0);
        }
    }

    #[track_caller]
    fn check_scrub(&self) {
        self.cluster.await_health("ok");
        let scrub = self.cluster.cli("scrub --wait");
        assert!(scrub["repaired_blocks"] == 0 && scrub["lost_blocks"] == 0, "{scrub}");
        assert!(scrub["skipped_nodes"].items().is_empty(), "{scrub}");
        assert!(scrub["checked_bytes"].number() > 4 * MIB, "{scrub}");
    }
}

#[test]
fn a_crashed_cluster_serves_all_that_it_acknowledged_and_goes_on() {
    for release in releases() {
        let mut fixture = Fixture::configured(&release);
        fixture.launch();
        fixture.check_metadata();
        fixture.check_contents();
        fixture.check_scrub();

        // Each shard is unavailable in turn.
        for name in fixture.nodes("chunkserver") {
            fixture.cluster.kill(&name);
            fixture.check_listed("coded");
            fixture.cluster.restart(&name);
            fixture.cluster.await_health("ok");
        }

        fixture.write_to_each_volume(1);
        fixture.cluster.crash_and_restart();
        fixture.check_contents();

        let cluster = &fixture.cluster;
        cluster.await_health("ok");
        assert_eq!(cluster.cli("upgrade finish")["level"], Levels::SUPPORTED.max.0);

        fixture.write_to_each_volume(2);
        fixture.cluster.crash_and_restart();
        fixture.check_metadata();
        fixture.check_contents();
        fixture.check_scrub();
    }
}

#[test]
fn cairn_dev_reopens_its_directory_and_imports_the_streams() {
    for release in releases() {
        let mut fixture = Fixture::unpack(&release, Cluster::empty());
        // The masters of the other tests try the stored ports until they learn their own.
        let path = fixture.cluster.path("dev.json");
        let mut layout = read_json(&path);
        for process in layout["processes"].as_array_mut().unwrap() {
            if !process["port"].is_null() {
                process["port"] = 0.into();
            }
        }
        fs::write(path, layout.to_string()).unwrap();
        fixture.cluster.start_dev("");
        assert_eq!(fixture.cluster.status()["level"], Levels::SUPPORTED.max.0);
        fixture.check_metadata();
        fixture.check_contents();

        let cluster = &fixture.cluster;
        for stream in fixture.manifest["streams"].items() {
            cluster.cli(&format!("volume import {} imported", stream["file"].text()));
        }
        let imported = cluster.cli_list("snapshot list imported");
        assert_eq!(imported.len(), fixture.manifest["streams"].items().len());
        for (stream, snapshot) in fixture.manifest["streams"].items().iter().zip(imported) {
            assert_eq!(snapshot["fingerprint"], stream["fingerprint"]);
            let name = format!("imported@{}", snapshot["name"].text());
            fixture.export(stream["export"].text()).check_as(cluster, &name);
        }
        assert!(fixture.cluster.stop_dev(Signal::TERM).success());
    }
}

#[test]
fn the_masters_backup_restores() {
    for release in releases() {
        let mut fixture = Fixture::configured(&release);
        for name in fixture.nodes("master") {
            fs::remove_dir_all(fixture.cluster.path(&name)).unwrap();
        }
        fixture.cluster.cli("--config master-1.toml metadata restore masters.backup");
        fixture.launch();
        eventually("every disk is heard", || {
            fixture.cluster.cli_retry("metadata status")["awaited_nodes"].items().is_empty()
        });
        fixture.cluster.cli_retry("metadata accept --all --yes");
        fixture.check_metadata();
        fixture.check_listed("unchanged_since_backup");
    }
}

#[test]
fn once_it_is_upgraded_its_disks_bring_back_lost_masters_and_those_from_before() {
    for release in releases() {
        let mut fixture = Fixture::configured(&release);
        let masters = fixture.nodes("master");
        masters
            .iter()
            .for_each(|name| drop(fixture.cluster.tool(&format!("cp -a {name} {name}.old"))));
        fixture.launch();
        fixture.cluster.await_health("ok");
        fixture.cluster.cli_retry("upgrade finish");
        for (fill, is_put_back) in [(1, false), (2, true)] {
            let (cluster, everyone) = (&mut fixture.cluster, fixture.manifest["nodes"].items());
            cluster.kill_all(&cluster.names(""));
            wipe(cluster, &masters);
            for name in masters.iter().filter(|_| is_put_back) {
                cluster.tool(&format!("mv {name}.old {name}"));
            }
            everyone.iter().for_each(|name| cluster.restart(name.text()));
            match is_put_back {
                true => eventually("they have caught up", || cluster.status()["level"] == 2),
                false => drop(cluster.cli("metadata recover")),
            }
            cluster.await_health("ok");
            fixture.check_metadata();
            fixture.check_contents();
            fixture.write_to_each_volume(fill);
        }
    }
}

#[test]
fn the_offline_commands_read_the_disks_and_the_masters_directories() {
    for release in releases() {
        let fixture = Fixture::configured(&release);
        let (cluster, manifest) = (&fixture.cluster, &fixture.manifest);
        for name in fixture.nodes("chunkserver") {
            let report = cluster.cli(&format!("disk check {name}/disk0"));
            assert!(report["bad_blocks"] == 0 && report["checked_bytes"] != 0, "{report}");
            let report = cluster.cli(&format!("disk inspect {name}/disk0 --chunks"));
            assert_includes(&report, &manifest["disks"][&name], &name);
        }
        for name in fixture.nodes("master") {
            let command = format!("--config {name}.toml metadata backup --offline {name}.backup");
            assert_includes(&cluster.cli(&command), &manifest["masters"][&name], &name);
        }
    }
}

#[test]
fn no_fixture_holds_a_key_or_a_certificate() {
    // The identifier of elliptic-curve keys, which a key or certificate in DER has.
    const EC_KEY: &str = r"\x06\x07\x2a\x86\x48\xce\x3d\x02\x01";
    let search = |cluster: &Cluster| {
        let mut grep = tool("grep --recursive --files-with-matches --perl-regexp");
        grep.arg(format!("PRIVATE KEY|-----BEGIN|{EC_KEY}")).env("LC_ALL", "C");
        run(grep.arg(cluster.path("")))
    };
    assert!(search(&Cluster::init(&[free_address()])).ok().contains("tls.key"));
    for release in releases() {
        let found = search(&Fixture::unpack(&release, Cluster::empty()).cluster);
        assert_eq!(found.status.code(), Some(1), "{found:?}");
    }
}
