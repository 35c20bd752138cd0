//! What `cairn dev` prints once it is ready.

use std::{net::SocketAddr, path::Path};

use cairn_security_cli::CONFIG_FILE;
use serde_json::Value;

use super::{
    directory::Directory,
    layout::{ClusterLayout, Role},
};

/// The greeting, with commands to try. `volume` names an existing volume, if there is one.
pub fn text(
    directory: &Directory,
    layout: &ClusterLayout,
    volume: Option<&str>,
    nbd: Option<SocketAddr>,
) -> String {
    let count = |role, noun| cairn_ops_cli::count(layout.with(role).count() as u64, noun);
    let masters = count(Role::Master, "master");
    let blockservers = count(Role::BlockServer, "BlockServer");
    let chunkservers = count(Role::ChunkServer, "ChunkServer");
    let (path, volume) = (directory.path(), volume.unwrap_or("vm1"));
    let (cairn, config) = (quoted(&program()), quoted(&path.join(CONFIG_FILE).to_string_lossy()));
    let uri = format!("nbd+unix:///{volume}?socket={}", percent_encoded(&directory.socket()));
    // The commands on `uri` only read, since a reopened volume may hold someone's data.
    let mut text = format!(
        "ready: {masters}, {blockservers} and {chunkservers} in {path:?}

  export CAIRN_CONFIG={config}
  {cairn} status
  {cairn} volume create vm1 --size 10G
  nbdinfo '{uri}'
  qemu-img info '{uri}'
  fio --name=try --ioengine=nbd --uri='{uri}' --rw=randread --iodepth=32 --runtime=10\n"
    );
    if let Some(address) = nbd {
        text += &format!("  nbdinfo 'nbd://{address}/{volume}'\n");
    }
    text + "\nEach daemon logs to NAME.log in that directory. Ctrl-C stops them all.\n"
}

/// The greeting as one line of JSON, which includes all of `cluster`.
pub fn json(directory: &Directory, mut cluster: Value, nbd: Option<SocketAddr>) -> String {
    cluster["ready"] = true.into();
    cluster["config"] = directory.path().join(CONFIG_FILE).to_string_lossy().into();
    cluster["nbd_address"] = nbd.map(|address| address.to_string()).into();
    format!("{cluster}\n")
}

/// How to name this program from any directory.
fn program() -> String {
    let typed = std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned();
    match std::env::current_exe() {
        Ok(path) if typed.contains('/') => path.to_string_lossy().into_owned(),
        _ => typed,
    }
}

fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"/._-".contains(&byte)
}

fn quoted(word: &str) -> String {
    if word.bytes().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

fn percent_encoded(path: &Path) -> String {
    let encode = |&byte: &u8| match is_plain(byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    path.as_os_str().as_encoded_bytes().iter().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_survive_the_shell_and_the_uri() {
        assert_eq!(quoted("/a/b.toml"), "/a/b.toml");
        assert_eq!(quoted("/Bob's $x"), r"'/Bob'\''s $x'");
        assert_eq!(percent_encoded(Path::new("/a b&é'")), "/a%20b%26%C3%A9%27");
    }
}
