//! Finds an installed SPDK, checks the bindings against its headers, and links it.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const PACKAGES: [&str; 3] = ["spdk_nvme", "spdk_env_dpdk", "spdk_syslibs"];

fn main() {
    println!("cargo::rerun-if-changed=abi.c");
    if env::var_os("CARGO_FEATURE_LINK").is_some()
        && let Err(cause) = link()
    {
        cause.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn program(variable: &str, default: &str) -> Command {
    println!("cargo::rerun-if-env-changed={variable}");
    let line = env::var(variable).unwrap_or_default();
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or(default));
    command.args(words);
    command
}

fn output_words(command: &mut Command, remedy: &str) -> Result<Vec<String>, String> {
    let output = command.output().map_err(|why| format!("cannot run {command:?}: {why}"))?;
    if !output.status.success() {
        return Err(format!("{remedy}\n{}", String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).split_whitespace().map(String::from).collect())
}

fn link() -> Result<(), String> {
    println!("cargo::rerun-if-env-changed=PKG_CONFIG_PATH");
    let ask = |what: &[&str]| {
        output_words(
            program("PKG_CONFIG", "pkg-config").args(what).args(PACKAGES),
            "the feature `spdk` needs SPDK; install it, and set PKG_CONFIG_PATH to the directory \
             that has spdk_nvme.pc (see docs/guide/spdk.md)",
        )
    };
    output_words(
        program("CC", "cc").args(ask(&["--cflags"])?).args(["-fsyntax-only", "abi.c"]),
        "this SPDK's headers differ from Cairn's bindings; docs/guide/spdk.md names the releases that fit",
    )?;
    let mut seen = Vec::new();
    for word in ask(&["--libs", "--static"])? {
        if !seen.contains(&word) {
            emit_link_flag(&word);
            seen.push(word);
        }
    }
    Ok(())
}

fn emit_link_flag(word: &str) {
    let path = Path::new(word);
    let archive =
        path.file_name().and_then(|name| name.to_str()?.strip_prefix("lib")?.strip_suffix(".a"));
    if let Some(directory) = word.strip_prefix("-L") {
        println!("cargo::rustc-link-search=native={directory}");
        let nvme = Path::new(directory).join("libspdk_nvme.a");
        if fs::exists(&nvme).unwrap_or(false) {
            println!("cargo::rerun-if-changed={}", nvme.display());
        }
    } else if let Some(name) = word.strip_prefix("-l") {
        // Transports and bus drivers register themselves from constructors that nothing refers to.
        let whole = name.starts_with("spdk_") || name.starts_with("rte_");
        let kind = if whole { "static:+whole-archive,-bundle=" } else { "" };
        println!("cargo::rustc-link-lib={kind}{name}");
    } else if let Some((name, directory)) = archive.zip(path.parent()) {
        println!("cargo::rustc-link-search=native={}", directory.display());
        println!("cargo::rustc-link-lib=static:-bundle={name}");
    }
}
