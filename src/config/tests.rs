//! Tests of the configuration reader, and of its agreement with `docs/reference/configuration.md`.

use std::time::Duration;

use super::*;

const NODE: &str = r#"
name = "node-1"
masters = ["m1.example.org:7700", "10.0.0.2:7700"]
listen = "10.0.0.1:7701"
log = "debug"

[master]
listen = "10.0.0.1:7700"
directory = "state"
repair_delay = "90s"

[blockserver]

[chunkserver]
disks = ["/dev/nvme0n1", "disks/é"]
repair_rate_busy = "1.5G"

[gateway]
listen = "0.0.0.0:10809"
allow_remote_without_tls = true
"#;

fn parse(bytes: impl AsRef<[u8]>) -> Result<Config> {
    Config::read(Section::top(text::parse(bytes.as_ref())?, Path::new("/etc/cairn")))
}

#[test]
fn one_file_gives_every_role() {
    let daemon = parse(NODE).unwrap().daemon.unwrap();
    assert_eq!(daemon.roles(), ["master", "blockserver", "chunkserver", "gateway"]);
    let (master, chunkserver) = (daemon.master.unwrap().config, daemon.chunkserver.unwrap());
    assert_eq!(master.directory, Path::new("/etc/cairn/state"));
    assert_eq!(master.settings.repair_delay, Duration::from_secs(90));
    assert_eq!(chunkserver.disks, ["/dev/nvme0n1", "/etc/cairn/disks/é"].map(Path::new));
    assert_eq!(chunkserver.repair_busy_bytes_per_second, Some(3 << 29));
    assert_eq!(chunkserver.failure_domain, "node-1");
}

#[test]
fn nbd_over_tcp_needs_tls_unless_the_file_says_otherwise() {
    use cairn_frontends::nbd::PlaintextPolicy::*;
    for (host, keys, expected) in [
        ("127.0.0.1", "", Nobody),
        ("0.0.0.0", "", Nobody),
        ("127.0.0.1", "require_tls = false", Anybody),
        ("0.0.0.0", "require_tls = false", Nobody),
        ("0.0.0.0", "allow_remote_without_tls = true", Anybody),
        ("127.0.0.1", "allow_user_without_tls = 'root'", User(0)),
        ("127.0.0.1", "allow_user_without_tls = 7\nrequire_tls = false", User(7)),
        ("127.0.0.1", "allow_user_without_tls = 7\nrequire_tls = true", Nobody),
    ] {
        let text = NODE.replace("allow_remote_without_tls = true", keys).replace("0.0.0.0", host);
        let gateway = parse(text).unwrap().daemon.unwrap().gateway.unwrap();
        assert_eq!(gateway.config.plaintext, expected, "{host} {keys}");
    }
}

#[test]
fn a_sockets_mode_is_octal_however_it_is_written() {
    for mode in ["'0660'", "0660", "660", "0o660"] {
        let config = parse(format!("{NODE}socket = 's'\nsocket_mode = {mode}")).unwrap();
        assert_eq!(config.daemon.unwrap().gateway.unwrap().socket_access.mode(), 0o660, "{mode}");
    }
}

#[test]
fn a_command_needs_only_the_masters() {
    let config = parse("masters = 'localhost:7700'").unwrap();
    assert_eq!(
        (config.masters, config.daemon.is_none()),
        (vec!["localhost:7700".to_owned()], true)
    );
}

#[test]
fn the_way_a_file_is_saved_or_typed_changes_nothing() {
    let windows = format!("\u{feff}{}", NODE.replace('\n', "\r\n"));
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let mut variants: Vec<Vec<u8>> = vec![
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(NODE, u16::to_le_bytes),
        windows.into(),
    ];
    let edits = [
        ("\n", "\r"),
        ("\n", " \t\n  "),
        (" = ", "\u{a0}=\u{a0}"),
        ("[master]", "[ Master ]"),
        ("repair_delay", "Repair-Delay"),
        ("\"debug\"", "\" DEBUG \""),
        ("m1.example", "M1.Example"),
        ("true", "True"),
        ("true", "\"yes\""),
        ("\"90s\"", "1.5 min # by habit"),
        ("\"1.5G\"", "1536MiB"),
        ("\"1.5G\"", "1.5G/s"),
        ("\"1.5G\"", "\"1536 MB / sec\""),
        ("\"1.5G\"", "1_610_612_736"),
        ("\"10.0.0.1:7701\"", "10.0.0.1:7701"),
    ];
    variants.extend(edits.map(|(from, to)| NODE.replace(from, to).into()));
    let expected = format!("{:?}", parse(NODE).unwrap());
    for variant in variants {
        let shown = String::from_utf8_lossy(&variant).into_owned();
        let config = parse(variant).unwrap_or_else(|error| panic!("{error:#} in {shown}"));
        assert_eq!(format!("{config:?}"), expected, "{shown}");
    }
}

#[test]
fn each_mistake_is_named() {
    for (from, to, said) in [
        ("disks =", "disk =", "unknown key `chunkserver.disk`; did you mean `chunkserver.disks`?"),
        ("[gateway]", "[nbd]", "unknown key `nbd`"),
        ("[blockserver]", "[blockserver]\nthreads = 2", "go above the first section"),
        ("log =", "threads = 2\ncpus = [1]\nlog =", "one CPU for each of the 2"),
        ("log =", "cpus = [1, 1]\nlog =", "listed twice"),
        ("log =", "spin = 50\nlog =", "write it like 50us"),
        ("log =", "NAME = 'x'\nlog =", "\"name\" is given twice"),
        ("name = \"node-1\"", "", "`name` is missing"),
        ("node-1", "node 1", "contains ' '"),
        ("\"node-1\"", "\"node-1", "line 2"),
        ("10.0.0.2:7700", "10.0.0.2", "write HOST:PORT"),
        ("10.0.0.2:7700", "M1.example.org:7700", "listed twice"),
        ("10.0.0.1:7701", "0.0.0.0:7701", "set `advertise`"),
        ("\"90s\"", "90", "`master.repair_delay`: \"90\" has no unit"),
        ("\"1.5G\"", "100", "give a size from 1M to 1T"),
        ("\"debug\"", "\"\\u001b[2J\"", r#""\u{1b}[2J" is not one of"#),
        ("[blockserver]", "[blockserver]\n[rdma]\nretries = 7", "from 0 to 6"),
        ("[blockserver]", "[blockserver]\n[rdma]\naddress = '10.0.0.1:1'", "without a port"),
        ("[blockserver]", "[blockserver]\n[fabric]\nlink_groups = 0", "`fabric.link_groups`"),
        ("= true", "= true\nrequire_tls = true", "contradict"),
        ("0.0.0.0:10809", "0.0.0.0:7700", "`master.listen` (10.0.0.1:7700) and `gateway.listen`"),
        ("10.0.0.1:7701", "10.0.0.1:7700", "need the same port"),
        ("node-1", "${CAIRN_UNSET}", "no variable \"CAIRN_UNSET\""),
        ("\"1.5G\"", "\"1G/h\"", "is not a rate"),
        ("[blockserver]", "[blockserver]\n[fabric]\nprotection = tls", "not one of connection"),
        ("[blockserver]", "[blockserver]\n[rdma]\naddress = ['::1', '::2', '::3']", "two ports"),
        ("[blockserver]", "[blockserver]\n[watchdog]\npfc = [3, 8]", "from 0 to 7"),
        ("[blockserver]", "[blockserver]\n[watchdog]\ndcqcn = '../mtu=1'", "no parameter's name"),
        ("[blockserver]", "[blockserver]\n[watchdog]\nqos = 26", "such as \"26:3\""),
    ] {
        let error = format!("{:#}", parse(NODE.replace(from, to)).unwrap_err());
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn the_manual_is_right() {
    let manual = include_str!("../../docs/reference/configuration.md");
    let examples = manual.split("```toml\n").skip(1).flat_map(|rest| rest.split("```").next());
    let daemons: Vec<_> = examples.map(|text| parse(text).unwrap().daemon.is_some()).collect();
    assert_eq!(daemons, [true, false]);
    for section in [
        "",
        "[master]",
        "[blockserver]",
        "[chunkserver]",
        "[gateway]",
        "[fabric]",
        "[rdma]",
        "[watchdog]",
    ] {
        let error = parse(format!("{section}\nxxxxxxxxxx = 1")).unwrap_err().to_string();
        let keys = error.split_once("the keys here are ").unwrap().1.split(" (").next().unwrap();
        for key in keys.split(", ") {
            let listed = [format!("`{key}`"), format!("`[{key}]`")];
            assert!(listed.iter().any(|text| manual.contains(text)), "{section} {key}");
        }
    }
}
