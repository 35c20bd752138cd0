//! The Protocol Buffers schemas still have all that each release had.
//!
//! A release's `schemas.txt` has a line for each message, field, enum value and gRPC method. After
//! ` # ` comes the name of a field or value, which may change since it is neither stored nor sent.

use std::{collections::BTreeSet, fs, path::Path};

use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind};

use super::pins::ADVICE;
use crate::released::releases;

fn compile(directory: &str) -> DescriptorPool {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let includes =
        [directory, "masters/client/proto", "protocol/proto"].map(|directory| root.join(directory));
    let files = fs::read_dir(&includes[0]).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|it| it == "proto"));
    protox::Compiler::new(&includes).unwrap().open_files(files).unwrap().descriptor_pool()
}

fn type_of(field: &FieldDescriptor) -> String {
    match field.kind() {
        // An entry's message is named after its field.
        Kind::Message(entry) if field.is_map() => {
            let (key, value) = (entry.map_entry_key_field(), entry.map_entry_value_field());
            format!("map<{},{}>", type_of(&key), type_of(&value))
        }
        Kind::Message(message) => message.full_name().to_owned(),
        Kind::Enum(values) => values.full_name().to_owned(),
        scalar => format!("{scalar:?}"),
    }
}

fn label_of(field: &FieldDescriptor) -> String {
    match field.containing_oneof() {
        _ if field.field_descriptor_proto().proto3_optional() => "optional".to_owned(),
        Some(oneof) => format!("oneof:{}", oneof.name()),
        None if field.is_list() || field.is_map() => "repeated".to_owned(),
        None => "singular".to_owned(),
    }
}

fn listing() -> Vec<String> {
    let mut lines = Vec::new();
    let directories =
        ["protocol/proto", "masters/proto", "masters/client/proto", "masters/metadata/proto"];
    for pool in directories.map(compile) {
        let mut messages: Vec<_> = pool.all_messages().filter(|it| !it.is_map_entry()).collect();
        messages.sort_by_key(|message| message.full_name().to_owned());
        for message in messages {
            let parent = message.full_name();
            lines.push(format!("message {parent}"));
            lines.extend(message.fields().map(|field| {
                let (number, label, kind) = (field.number(), label_of(&field), type_of(&field));
                format!("field {parent} {number} {label} {kind} # {}", field.name())
            }));
        }
        let mut enums: Vec<_> = pool.all_enums().collect();
        enums.sort_by_key(|values| values.full_name().to_owned());
        for values in enums {
            let parent = values.full_name();
            let line = |number, name: &str| format!("value {parent} {number} # {name}");
            lines.extend(values.values().map(|value| line(value.number(), value.name())));
        }
        for service in pool.services() {
            lines.extend(service.methods().map(|method| {
                let stream = |streams| if streams { "stream:" } else { "" };
                format!(
                    "method /{}/{} {}{} {}{}",
                    service.full_name(),
                    method.name(),
                    stream(method.is_client_streaming()),
                    method.input().full_name(),
                    stream(method.is_server_streaming()),
                    method.output().full_name(),
                )
            }));
        }
    }
    // A schema that another imports is listed with both.
    let mut seen = BTreeSet::new();
    lines.retain(|line| seen.insert(line.clone()));
    lines
}

/// The released lines that `today` breaks. A name that has moved to another number breaks its line
/// too, since otherwise two fields of one type could be swapped unnoticed.
fn broken<'a>(released: &'a str, today: &[String]) -> Vec<&'a str> {
    fn layout(line: &str) -> &str {
        line.split_once(" # ").map_or(line, |(layout, _)| layout)
    }
    fn parent_and_name(line: &str) -> Option<(&str, &str)> {
        Some((line.split(' ').nth(1)?, line.split_once(" # ")?.1))
    }
    let layouts: BTreeSet<_> = today.iter().map(|line| layout(line)).collect();
    let names: BTreeSet<_> = today.iter().filter_map(|line| parent_and_name(line)).collect();
    let is_broken = |line: &&str| {
        let is_renumbered = parent_and_name(line).is_some_and(|name| names.contains(&name))
            && !today.iter().any(|it| it == line);
        is_renumbered || !layouts.contains(layout(line))
    };
    released.lines().filter(is_broken).collect()
}

#[test]
fn nothing_that_a_release_had_is_gone_or_changed() {
    let today = listing();
    for release in releases() {
        let path = release.join("schemas.txt");
        let is_this_release = release.ends_with(cairn_protocol::VERSION);
        if is_this_release && !path.exists() && std::env::var_os("CAIRN_ADD_PINS").is_some() {
            fs::write(&path, today.join("\n") + "\n").unwrap();
        }
        let released = fs::read_to_string(&path).unwrap_or_else(|why| {
            panic!("{path:?}: {why}; at that release's commit, run with CAIRN_ADD_PINS=1")
        });
        let broken = broken(&released, &today).join("\n");
        assert!(
            broken.is_empty(),
            "The schemas no longer have these lines of {path:?}:\n{broken}\n{ADVICE} If only a \
             message, enum or oneof was renamed, rename it in that file too."
        );
    }
}

#[test]
fn only_additions_and_renames_pass() {
    let (a, b) = ("field M 1 singular uint64 # a", "field M 2 singular uint64 # b");
    for (today, expected) in [
        (vec![a, b, "field M 3 singular bool # c"], vec![]),
        (vec![a, "field M 2 singular uint64 # renamed"], vec![]),
        (vec![a], vec![b]),
        (vec![a, "field M 2 singular fixed64 # b"], vec![b]),
        (vec![a, "field M 2 repeated uint64 # b"], vec![b]),
        (vec!["field M 1 singular uint64 # b", "field M 2 singular uint64 # a"], vec![a, b]),
    ] {
        let today: Vec<_> = today.into_iter().map(str::to_owned).collect();
        assert_eq!(broken(&format!("{a}\n{b}\n"), &today), expected, "{today:?}");
    }
}
