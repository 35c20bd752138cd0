//! Tests of reading a file, and of the schema's agreement with `docs/reference/configuration.md`.

use std::time::Duration;

use super::*;

const NODE: &str = r#"
name = "node-1"
masters = ["m1.example.org:7700", "10.0.0.2:7700"]
credential = "../credentials/é"
listen = "10.0.0.1:7701"
log = "debug"

[master]
repair_delay = "90s"

[blockserver]

[chunkserver]
disks = ["/dev/nvme0n1", "disks/0"]
repair_rate_busy = "1.5G"

[gateway]
allow_remote_without_tls = true
"#;

fn parse(bytes: impl AsRef<[u8]>) -> Result<File, Error> {
    File::parse(Path::new("/etc/cairn/node.toml"), bytes.as_ref())
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    let message = parse(bytes).err().expect("the file was accepted").to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
    message.strip_prefix("in \"/etc/cairn/node.toml\": ").unwrap().to_owned()
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn a_client_needs_only_the_masters() {
    let client = parse("masters = 'localhost:7700'").unwrap().client().unwrap();
    assert_eq!((client.masters, client.credential), (vec!["localhost:7700".to_owned()], None));
    assert_eq!((client.protection, client.shared_memory), (Protection::Encrypted, true));
    assert!(parse("").unwrap().client().unwrap_err().to_string().contains("`masters` is missing"));

    let text = "masters = 'm:1'\nfabric = { protection = 'connection', shared_memory = false }";
    let client = parse(text).unwrap().client().unwrap();
    assert_eq!((client.protection, client.shared_memory), (Protection::Connection, false));
}

#[test]
fn the_way_a_file_is_saved_or_typed_changes_nothing() {
    let windows = format!("\u{feff}{}", NODE.replace('\n', "\r\n"));
    let mut variants: Vec<Vec<u8>> = vec![
        NODE.into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        windows.replace("\"90s\"", "90s").into(),
        NODE.replace("true\n", "TRUE").into(),
    ];
    let edits = [
        ("\n", " \t\n  "),
        (" = ", "="),
        ("[master]", "[ Master ]"),
        ("repair_delay", "Repair-Delay"),
        ("\"debug\"", "\" DEBUG \""),
        ("\"debug\"", "debug"),
        ("m1.example", "M1.Example"),
        ("true", "True"),
        ("true", "on"),
        ("true", "\"yes\""),
        ("\"90s\"", "1.5 min # by habit"),
        ("\"90s\"", "1m 30s"),
        ("\"1.5G\"", "1536MiB"),
        ("\"1.5G\"", "1.5G/s"),
        ("\"1.5G\"", "\"1536 MB / sec\""),
        ("\"1.5G\"", "1_610_612_736"),
        ("\"10.0.0.1:7701\"", "10.0.0.1:7701"),
        ("\"node-1\"", "node-1"),
    ];
    variants.extend(edits.map(|(from, to)| NODE.replace(from, to).into()));
    for variant in variants {
        let shown = String::from_utf8_lossy(&variant).into_owned();
        let file = parse(variant).unwrap_or_else(|error| panic!("{error} in {shown}"));
        let (client, keys) = (file.client().unwrap(), file.keys);
        assert_eq!(client.masters, ["m1.example.org:7700", "10.0.0.2:7700"]);
        assert_eq!(client.credential.unwrap(), Path::new("/etc/cairn/../credentials/é"));
        assert_eq!([keys.name.get().unwrap(), keys.log.get().unwrap()], ["node-1", "debug"]);
        assert_eq!(keys.listen.get(), "10.0.0.1:7701".parse().ok());
        assert_eq!(keys.master.unwrap().repair_delay.get(), Some(Duration::from_secs(90)));
        assert_eq!(keys.chunkserver.unwrap().repair_rate_busy.get(), Some(Some(3 << 29)));
        assert_eq!(keys.gateway.unwrap().allow_remote_without_tls.get(), Some(true));
    }
}

#[test]
fn a_value_without_quotes_is_taken_whole_or_refused() {
    for path in ["/dev/disk/by-id/nvme-A_1", "/a b/c.d", "/0123", "/t", "/1e", "/1979-05-27x"] {
        for written in [path, &path[1..]] {
            let file = parse(format!("credential = {written}")).unwrap();
            let expected = Path::new("/etc/cairn").join(written);
            assert_eq!(file.source.path_of(&file.keys.credential), Some(expected));
        }
    }
    for written in ["", "a#b", "a=b", "a, b", "a 'b'", "a]", "~/a", "${HOME}", "[a]"] {
        let said = refusal(format!("\ncredential = {written}\n"));
        assert!(said.starts_with("line 2, ") && said.contains("is not TOML"), "{said}");
    }
}

#[test]
fn a_sockets_mode_is_octal_however_it_is_written() {
    for mode in ["'0660'", "0660", "660", "0o660"] {
        let file = parse(format!("{NODE}socket_mode = {mode}")).unwrap();
        assert_eq!(file.keys.gateway.unwrap().socket_mode.get(), Some(0o660), "{mode}");
    }
    assert_eq!(kinds::parse_mode("0o660").unwrap(), 0o660);
    for text in ["", "432", "688", "4660", "rw", "-660"] {
        assert!(kinds::parse_mode(text).is_err(), "{text}");
    }
}

#[test]
fn text_that_is_not_toml_is_named_with_its_line() {
    let latin1 = b"\n\n# caf\xe9\n".to_vec();
    for (bytes, line, said) in [
        (latin1, 3, "save the file as UTF-8"),
        (utf16("log = 'info'", u16::to_le_bytes), 1, "save the file as UTF-8"),
        (NODE.replace('\n', "\r").into(), 1, "carriage return"),
        (NODE.replace("log = ", "log\u{a0}= ").into(), 6, "no-break space"),
        (NODE.replace("\"node-1\"", "\"node-1").into(), 2, "is not TOML"),
        (NODE.replace("[master]", "[master").into(), 8, "is not TOML"),
        (NODE.replace("log =", "name =").into(), 6, "duplicate key"),
    ] {
        let error = refusal(bytes);
        assert!(error.starts_with(&format!("line {line}")) && error.contains(said), "{error}");
    }
}

#[test]
fn each_mistake_is_named_with_its_line() {
    let section = |text: &str| NODE.replace("[blockserver]", text);
    let edit = |from, to| NODE.replace(from, to);
    for (text, line, said) in [
        (edit("disks =", "disk ="), 14, "`chunkserver.disk`; did you mean `chunkserver.disks`?"),
        (edit("[gateway]", "[nbd]"), 17, "unknown key `nbd`; the keys here are masters, "),
        (section("threads = 2"), 11, "go above the first section"),
        (edit("log =", "\"\\u001b[2J\" ="), 6, "unknown key `?[2j`"),
        (edit("log =", "cpus = [\n1,\n1]\nlog ="), 6, "`cpus`: \"1\" is listed twice"),
        (edit("log =", "cpus = []\nlog ="), 6, "the list is empty"),
        (edit("log =", "spin = 50\nlog ="), 6, "write it like 50us"),
        (edit("log =", "spdk = true\nlog ="), 6, "expected a section"),
        (edit("log =", "spdk = ['1G']\nlog ="), 6, "write [spdk] on a line of its own"),
        (edit("log =", "NAME = 'x'\nlog ="), 2, "\"name\" is given twice"),
        (edit("node-1", "node 1"), 2, "contains ' '"),
        (edit("node-1", "${CAIRN_UNSET}"), 2, "no variable \"CAIRN_UNSET\""),
        (edit("\"node-1\"", "['a']"), 2, "it takes one value"),
        (edit("10.0.0.2:7700", "10.0.0.2"), 3, "write HOST:PORT"),
        (edit("10.0.0.2:7700", "M1.example.org:7700"), 3, "listed twice"),
        (edit("\"debug\"", "\"\\u001b[2J\""), 6, r#""\u{1b}[2J" is not one of"#),
        (edit("\"90s\"", "90"), 9, "`master.repair_delay`: \"90\" has no unit"),
        (edit("\"1.5G\"", "100"), 15, "give a size from 1M to 1T"),
        (edit("\"1.5G\"", "\"1G/h\""), 15, "is not a rate"),
        (section("[rdma]\nretries = 7"), 12, "from 0 to 6"),
        (section("[rdma]\naddress = '10.0.0.1:1'"), 12, "without a port"),
        (section("[rdma]\naddress = ['::1', '::2', '::3']"), 12, "more than 2"),
        (section("[fabric]\nlink_groups = 0"), 12, "`fabric.link_groups`"),
        (section("[fabric]\nprotection = tls"), 12, "not one of connection"),
        (section("[watchdog]\npfc = [3, 8]"), 12, "from 0 to 7"),
        (section("[watchdog]\ndcqcn = '../mtu=1'"), 12, "no parameter's name"),
        (section("[watchdog]\nqos = 26"), 12, "such as \"26:3\""),
    ] {
        let error = refusal(text);
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(said), "{error}");
    }
}

#[test]
fn the_settings_in_force_are_shown_in_standard_form() {
    let text = "name = '${CARGO_PKG_NAME}'\ncpus = [2]\n[spdk]\nmemory = '1024 MB'";
    let mut file = parse(text).unwrap();
    let (spdk, mut memory_bytes) = (file.keys.spdk.as_mut().unwrap(), 0usize);
    spdk.memory.apply(&mut memory_bytes);
    spdk.timeout.apply(&mut Duration::from_secs(120));
    assert_eq!(memory_bytes, 1 << 30);
    assert_eq!(
        file.settings_as_lines().join("\n"),
        "name = \"cairn-config\"\ncpus = [2]\n\n[spdk]\nmemory = \"1G\"\ntimeout = \"2m\"  # default"
    );
    assert_eq!(file.settings()["spdk.timeout"], "2m".into());
}

#[test]
fn the_manual_has_every_key() {
    let manual = include_str!("../../docs/reference/configuration.md");
    for section in Keys::SECTIONS.map(|name| format!("[{name}]")).into_iter().chain([String::new()])
    {
        let error = refusal(format!("{section}\nxxxxxxxxxx = 1"));
        let keys = error.split_once("the keys here are ").unwrap().1.split(" (").next().unwrap();
        for key in keys.split(", ") {
            let is_section = section.is_empty() && Keys::SECTIONS.contains(&key);
            let listed = if is_section { format!("`[{key}]`") } else { format!("`{key}`") };
            assert!(manual.contains(&listed), "{section} {key}");
        }
    }
}
