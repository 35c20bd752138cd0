//! The kinds of value that keys have. Flags of the command line use some of the same parsers.

use std::{
    marker::PhantomData,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_fabric::Sharing;
use cairn_protocol::names;
use cairn_reactor::{IoDriver, Spin, disk::NvmeName};
use cairn_security::Protection;
use toml::Value;

use crate::{
    Kind,
    key::text,
    units::{parse_duration, parse_rate, parse_size, show_duration, show_size},
};

/// Declares kinds, each from the function that parses its text and perhaps one that shows it.
macro_rules! kinds {
    ($(
        $(#[$doc:meta])*
        $kind:ident $(<$($bound:ident),*>)?: $value:ty = $parse:expr $(, $show:expr)?;
    )*) => {$(
        $(#[$doc])*
        pub struct $kind $(<$(const $bound: u64),*>)?;

        impl $(<$(const $bound: u64),*>)? Kind for $kind $(<$($bound),*>)? {
            type Value = $value;

            fn read(value: &Value) -> Result<$value> {
                let parse: fn(&str) -> Result<$value> = $parse;
                parse(&text(value)?)
            }

            $(fn show(value: &$value) -> Option<Value> {
                let show: fn($value) -> Value = $show;
                Some(show(*value))
            })?
        }
    )*};
}

kinds! {
    Flag: bool = parse_flag, Value::from;
    Count<MIN, MAX>: u64 = |text| parse_count(text, MIN, MAX), |count| count.cast_signed().into();
    /// Bytes.
    Size<MIN, MAX>: u64 = |text| within(parse_size(text)?, text, MIN, MAX),
        |bytes| show_size(bytes).into();
    /// Bytes a second.
    Rate<MIN, MAX>: u64 = |text| within(parse_rate(text)?, text, MIN, MAX),
        |bytes| (show_size(bytes) + "/s").into();
    /// A duration of up to a year.
    Time<MIN_MS>: Duration = |text| parse_time(text, MIN_MS), |time| show_duration(time).into();
    /// A socket's permission bits.
    Mode: u32 = parse_toml_mode, |mode| format!("{mode:04o}").into();
    /// Text whose meaning only the daemon knows.
    Text: String = |text| Ok(text.to_owned());
    Number: u32 = |text| text.parse().map_err(|_| anyhow!("{text:?} is not a whole number"));
    /// `None` for `auto`.
    FlagOrAuto: Option<bool> = parse_flag_or_auto;
    Path: FilePath = parse_path;
    /// A path, or an NVMe namespace.
    Disk: FilePath = parse_disk_in_file;
    Address: SocketAddr = parse_address;
    /// An address whose port is not left to the kernel.
    FixedAddress: SocketAddr = parse_fixed_address;
    MasterAddress: String = parse_master;
    Ip: IpAddr = parse_ip;
    NodeName: String = |text| parse_name("node", text);
    DomainName: String = |text| parse_name("failure domain", text);
    PodsetName: String = |text| parse_name("podset", text);
    LogLevel: String = parse_level;
    IsJson: bool = parse_log_format;
    Cpu: usize = parse_cpu;
    SpinTime: Spin = parse_spin;
    Driver: IoDriver = parse_driver;
    FrameProtection: Protection = |text| text.parse().map_err(anyhow::Error::msg);
    LinkGroups: Sharing = parse_sharing;
    /// An Ethernet priority.
    Priority: u8 = parse_priority;
    /// A priority's bit in a mask, or 0 for `none`.
    PriorityBit: u8 = parse_priority_bit;
    /// A driver's parameter and its value.
    Parameter: (String, u64) = parse_parameter;
    /// A DSCP value and its priority.
    DscpMapping: (u8, u8) = parse_mapping;
}

/// A list without repeats. One value stands for a list of one.
pub struct List<K, const MAX: usize = { usize::MAX }>(PhantomData<K>);

impl<K: Kind<Value: PartialEq>, const MAX: usize> Kind for List<K, MAX> {
    type Value = Vec<K::Value>;

    fn read(value: &Value) -> Result<Self::Value> {
        let mut items = Vec::new();
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let item = K::read(value)?;
            ensure!(!items.contains(&item), "{:?} is listed twice", text(value)?);
            items.push(item);
        }
        ensure!(!items.is_empty(), "the list is empty");
        ensure!(items.len() <= MAX, "the list has more than {MAX} values");
        Ok(items)
    }
}

/// A value of kind `K`, or `auto` for none.
pub struct OrAuto<K>(PhantomData<K>);

impl<K: Kind> Kind for OrAuto<K> {
    type Value = Option<K::Value>;

    fn read(value: &Value) -> Result<Self::Value> {
        (!text(value)?.eq_ignore_ascii_case("auto")).then(|| K::read(value)).transpose()
    }

    fn show(value: &Self::Value) -> Option<Value> {
        value.as_ref().map_or(Some("auto".into()), K::show)
    }
}

/// A path as the file has it, for [`crate::Source::resolve`].
#[derive(Clone, PartialEq)]
pub enum FilePath {
    /// From the file's directory, unless it is absolute.
    Relative(PathBuf),
    Resolved(PathBuf),
}

fn parse_path(text: &str) -> Result<FilePath> {
    ensure!(!text.is_empty(), "the path is empty");
    let Some(rest) = text.strip_prefix("~/") else { return Ok(FilePath::Relative(text.into())) };
    Ok(FilePath::Resolved(std::env::home_dir().context("HOME is not set")?.join(rest)))
}

/// A path, or the canonical name of an NVMe namespace.
pub fn parse_disk(text: &str) -> Result<PathBuf> {
    ensure!(!text.is_empty(), "the path is empty");
    Ok(NvmeName::of(text.as_ref())?.map_or_else(|| text.into(), |name| name.to_path()))
}

fn parse_disk_in_file(text: &str) -> Result<FilePath> {
    let namespace = NvmeName::of(text.as_ref())?;
    namespace.map_or_else(|| parse_path(text), |name| Ok(FilePath::Resolved(name.to_path())))
}

fn parse_flag(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => bail!("{text:?} is neither true nor false"),
    }
}

fn parse_flag_or_auto(text: &str) -> Result<Option<bool>> {
    let flag = (!text.eq_ignore_ascii_case("auto")).then(|| parse_flag(text));
    flag.transpose().map_err(|_| anyhow!("{text:?} is not one of auto, true and false"))
}

fn parse_count(text: &str, min: u64, max: u64) -> Result<u64> {
    let count = text.parse().ok().filter(|count| (min..=max).contains(count));
    count.with_context(|| format!("{text:?} is not a whole number from {min} to {max}"))
}

fn within(bytes: u64, text: &str, min: u64, max: u64) -> Result<u64> {
    let (from, to) = (show_size(min), show_size(max));
    let is_within = (min..=max).contains(&bytes);
    ensure!(is_within, "{text:?} is out of range; give a size from {from} to {to}");
    Ok(bytes)
}

fn lacks_unit(text: &str) -> bool {
    text.trim().parse::<f64>().is_ok_and(|number| number != 0.0)
}

fn parse_time(text: &str, min_ms: u64) -> Result<Duration> {
    ensure!(!lacks_unit(text), "{text:?} has no unit; write \"{text}s\" or \"{text}ms\"");
    let time = parse_duration(text)?;
    let range = Duration::from_millis(min_ms)..=Duration::from_secs(366 * 24 * 3600);
    ensure!(range.contains(&time), "{text:?} is out of range; give from {min_ms}ms to 366d");
    Ok(time)
}

fn parse_toml_mode(text: &str) -> Result<u32> {
    // A TOML octal such as 0o660 arrives in decimal. Read as octal, none of these is a valid mode.
    let usual = [0o600, 0o660, 0o666, 0o700, 0o770, 0o777];
    usual.into_iter().find(|mode| mode.to_string() == text).map_or_else(|| parse_mode(text), Ok)
}

/// Refuses a mode that denies its owner: that is more likely a decimal number, which as octal would
/// let others in.
pub fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok();
    mode.filter(|mode| (0o600..=0o777).contains(mode)).with_context(|| {
        format!("{text:?} is not an octal mode from 0600 to 0777; write it like \"0660\"")
    })
}

/// An address to listen on: IP:PORT, HOST:PORT, or a port of the loopback interface.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    let loopback = text.strip_prefix("localhost:").unwrap_or(text);
    if let Ok(port) = loopback.parse() {
        return Ok(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port));
    }
    let found = text.to_socket_addrs().and_then(|mut all| {
        all.next().ok_or_else(|| std::io::Error::other("the name has no address"))
    });
    found.map_err(|why| {
        anyhow!("{text:?} is no address ({why}); write HOST:PORT, such as 127.0.0.1:7701")
    })
}

pub fn parse_master(text: &str) -> Result<String> {
    cairn_masters_client::check_address(text)?;
    Ok(text.to_lowercase())
}

pub fn parse_name(kind: &'static str, text: &str) -> Result<String> {
    names::check(kind, text)?;
    Ok(text.to_owned())
}

fn parse_fixed_address(text: &str) -> Result<SocketAddr> {
    let address = parse_address(text)?;
    ensure!(address.port() != 0, "others must know the port, so it cannot be 0");
    Ok(address)
}

fn parse_driver(text: &str) -> Result<IoDriver> {
    match text.to_lowercase().replace('-', "_").as_str() {
        "auto" => Ok(IoDriver::Automatic),
        "io_uring" => Ok(IoDriver::IoUring),
        "portable" => Ok(IoDriver::Portable),
        _ => bail!("{text:?} is not one of auto, io_uring and portable"),
    }
}

fn parse_cpu(text: &str) -> Result<usize> {
    text.parse().ok().with_context(|| format!("{text:?} is no CPU's number; write it like [2, 3]"))
}

pub fn parse_spin(text: &str) -> Result<Spin> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Spin::Adaptive);
    }
    match parse_duration(text) {
        Ok(time) if !lacks_unit(text) && time <= Duration::from_secs(3600) => Ok(Spin::For(time)),
        _ => bail!("{text:?} is neither auto nor a time of up to 1h; write it like 50us"),
    }
}

/// Returns whether the format is JSON.
pub fn parse_log_format(text: &str) -> Result<bool> {
    let format = text.trim().to_lowercase();
    ensure!(["text", "json"].contains(&format.as_str()), "{text:?} is neither text nor json");
    Ok(format == "json")
}

fn parse_level(text: &str) -> Result<String> {
    let level = text.to_lowercase().replace("warning", "warn");
    let levels = ["error", "warn", "info", "debug", "trace"];
    ensure!(levels.contains(&level.as_str()), "{text:?} is not one of {}", levels.join(", "));
    Ok(level)
}

fn parse_sharing(text: &str) -> Result<Sharing> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(Sharing::Automatic),
        "mesh" => Ok(Sharing::Mesh),
        number => number.parse().ok().map(Sharing::Groups).with_context(|| {
            format!("{text:?} is neither a number of groups from 1 up, nor \"mesh\" or \"auto\"")
        }),
    }
}

/// Parses an IP address that identifies a NIC.
pub fn parse_ip(text: &str) -> Result<IpAddr> {
    let address: IpAddr = text.trim().parse().ok().with_context(|| {
        format!("{text:?} is no IP address; write one without a port, such as 10.0.0.1")
    })?;
    ensure!(!address.is_unspecified(), "{address} names no interface; give the NIC's own address");
    Ok(address)
}

/// Parses two addresses of this machine. A single address is used for both.
pub fn parse_rdma(text: &str) -> Result<[IpAddr; 2]> {
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    let addresses = [parse_ip(first)?, parse_ip(second)?];
    for address in addresses {
        TcpListener::bind((address, 0)).map_err(|why| {
            anyhow!("cannot listen on {address}: {why}; choose an address of this machine")
        })?;
    }
    Ok(addresses)
}

fn parse_priority(text: &str) -> Result<u8> {
    let priority = text.trim().parse().ok().filter(|&priority| priority < 8);
    priority.with_context(|| format!("{text:?} is not a priority from 0 to 7"))
}

fn parse_priority_bit(text: &str) -> Result<u8> {
    if text.eq_ignore_ascii_case("none") { Ok(0) } else { Ok(1 << parse_priority(text)?) }
}

fn parse_parameter(text: &str) -> Result<(String, u64)> {
    let (name, value) = text.split_once('=').unwrap_or_default();
    let (name, value) = (name.trim(), value.trim().parse().ok());
    let value = value.with_context(|| format!("{text:?} is not like \"rp_time_reset=300\""))?;
    let is_plain = !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    ensure!(is_plain, "{name:?} is no parameter's name, which has only letters, digits and `_`");
    Ok((name.to_owned(), value))
}

fn parse_mapping(text: &str) -> Result<(u8, u8)> {
    let (dscp, priority) = text.split_once(':').unwrap_or_default();
    let dscp = dscp.trim().parse().ok().filter(|&dscp| dscp < 64).with_context(|| {
        format!("{text:?} is not a DSCP value below 64 and its priority, such as \"26:3\"")
    })?;
    Ok((dscp, parse_priority(priority)?))
}
