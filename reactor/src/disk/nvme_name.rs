//! The names of NVMe namespaces that are driven from user space.

use std::path::{Path, PathBuf};

use crate::error::OpenError;

const SCHEME: &str = "spdk:";

/// A namespace of a PCI controller, written `spdk://0000:5e:00.0/1`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{SCHEME}//{address}/{namespace}")]
pub struct NvmeName {
    address: String,
    namespace: u32,
}

fn hex(text: &str, digits_max: usize, max: u32) -> Option<u32> {
    let plain = text.len() <= digits_max && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    u32::from_str_radix(text, 16).ok().filter(|&number| plain && number <= max)
}

impl NvmeName {
    /// What `path` names, or `None` if it is an ordinary path.
    pub fn of(path: &Path) -> Result<Option<Self>, OpenError> {
        let text = path.to_string_lossy();
        match text.split_at_checked(SCHEME.len()) {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case(SCHEME) => {
                Self::parse(rest).map(Some).ok_or_else(|| OpenError::BadName(path.into()))
            }
            _ => Ok(None),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (address, namespace) = text.strip_prefix("//")?.split_once('/')?;
        let (address, function) = address.rsplit_once('.')?;
        let (address, device) = address.rsplit_once(':')?;
        // lspci leaves out the domain where there is only one.
        let (domain, bus) = address.rsplit_once(':').unwrap_or(("0", address));
        let (domain, bus) = (hex(domain, 8, u32::MAX)?, hex(bus, 2, 0xff)?);
        let (device, function) = (hex(device, 2, 0x1f)?, hex(function, 1, 7)?);
        Some(Self {
            address: format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"),
            // The greatest number stands for all namespaces at once.
            namespace: namespace.parse().ok().filter(|id| (1..u32::MAX).contains(id))?,
        })
    }

    /// The controller's PCI address, as sysfs spells it.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The namespace's identifier, from 1.
    pub fn namespace(&self) -> u32 {
        self.namespace
    }

    /// The namespace's canonical name, as a path.
    pub fn to_path(&self) -> PathBuf {
        self.to_string().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_spelling_and_a_typo_is_never_taken_for_a_file() {
        let read = |text| NvmeName::of(Path::new(text)).map(|name| Some(name?.to_string())).ok();
        for text in ["spdk://0000:5e:00.0/1", "SPDK://5E:0.0/01"] {
            assert_eq!(read(text), Some(Some("spdk://0000:5e:00.0/1".into())));
        }
        assert_eq!(read("spdk://10000:01:1f.7/9"), Some(Some("spdk://10000:01:1f.7/9".into())));
        for text in ["/dev/nvme0n1", "./spdk://5e:00.0/1", "spdk", "spdké"] {
            assert_eq!(read(text), Some(None));
        }
        for text in [
            "spdk:",
            "spdk://0000:5e:00.0",
            "spdk:/0000:5e:00.0/1",
            "spdk://5e:00.0/0",
            "spdk://5e:00.0/4294967295",
            "spdk://5e:20.0/1",
            "spdk://5e:00.8/1",
            "spdk://+5:00.0/1",
            "spdk://../../5e:00.0/1",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
