//! Imports run one way: between the layers of this crate, and among the files of every folder of
//! the three libraries. A folder's `mod.rs` holds what its files share, so it is on no circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Each layer, and those that it may import.
const LAYERS: [(&str, &[&str]); 6] = [
    ("base", &[]),
    ("dataflow", &["base"]),
    ("engine", &["base", "dataflow"]),
    ("driver", &["base", "dataflow", "engine"]),
    ("connector", &["base", "dataflow"]),
    ("api", &["base", "dataflow", "engine", "driver", "connector"]),
];

/// A module, or an item, as its path from the crate's root.
type Name = Vec<String>;

/// The code of each module, without its comments and tests.
struct Crate(BTreeMap<Name, String>);

impl Crate {
    fn read(folder: &str) -> Self {
        let mut all = Self(BTreeMap::new());
        all.add(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), Vec::new());
        all
    }

    fn add(&mut self, folder: &Path, parent: Name) {
        for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let name = [&parent[..], &[stem.to_owned()]].concat();
            if path.is_dir() {
                self.add(&path, name);
            } else if path.extension().is_some_and(|it| it == "rs") {
                let text = std::fs::read_to_string(&path).unwrap();
                let code = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
                let code: Vec<_> =
                    code.filter(|line| !line.trim_start().starts_with("//")).collect();
                let code = code.join(" ");
                self.0.insert(
                    if ["mod", "lib"].contains(&stem) { parent.clone() } else { name },
                    code,
                );
            }
        }
    }

    /// Every path in `module` that begins with `crate`, `super`, `self` or one of its modules.
    fn paths(&self, module: &Name) -> Vec<Name> {
        let (mut rest, mut paths) = (&self.0[module][..], Vec::new());
        while !rest.is_empty() {
            let first = take_word(&mut { rest });
            let is_child = self.0.contains_key(&[&module[..], &[first.to_owned()]].concat());
            if is_child || ["crate", "super", "self"].contains(&first) {
                let before = paths.len();
                take_tree(&mut rest, module.clone(), &mut paths);
                paths.truncate(if paths[before..] == [module.clone()] {
                    before
                } else {
                    paths.len()
                });
            } else {
                rest = &rest[rest.ceil_char_boundary(first.len().max(1))..];
            }
        }
        paths
    }

    /// The module that defines what `path` names, whoever exports it again.
    fn home(&self, path: &[String], paths: &BTreeMap<&Name, Vec<Name>>) -> Name {
        let (mut path, mut seen) = (path.to_vec(), BTreeSet::new());
        loop {
            let known = (0..=path.len()).rfind(|&end| self.0.contains_key(&path[..end])).unwrap();
            let module = path[..known].to_vec();
            let is_origin = |other: &Name| {
                other
                    .split_last()
                    .is_some_and(|(last, within)| Some(last) == path.get(known) && within != module)
            };
            match paths[&module].iter().find(|it| is_origin(it)).cloned() {
                // A macro names itself by the path under which it is exported again.
                Some(origin) if known < path.len() && seen.insert(origin.clone()) => path = origin,
                _ => return module,
            }
        }
    }

    /// Pairs of files or folders that lie side by side, of which the first imports the second.
    fn imports(&self) -> BTreeSet<(Name, Name)> {
        let beside = |from: &Name, to: Name| {
            let fork = from.iter().zip(&to).position(|(from, to)| from != to)?;
            Some((from[..=fork].to_vec(), to[..=fork].to_vec()))
        };
        let paths: BTreeMap<_, _> =
            self.0.keys().map(|module| (module, self.paths(module))).collect();
        let pairs = paths.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to)));
        pairs.filter_map(|(from, to)| beside(from, self.home(to, &paths))).collect()
    }

    /// The imports that lie on circles.
    fn circles(&self) -> Vec<String> {
        let mut imports = self.imports();
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = imports.iter().cloned().unzip();
            let before = imports.len();
            imports.retain(|(from, to)| used.contains(from) && users.contains(to));
            if imports.len() == before {
                let show =
                    |(from, to): &(Name, Name)| format!("{} -> {}", from.join("/"), to.join("/"));
                return imports.iter().map(show).collect();
            }
        }
    }
}

fn take_word<'a>(text: &mut &'a str) -> &'a str {
    let end = text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len());
    let (word, rest) = text.split_at(end);
    *text = rest;
    word
}

/// Reads a path like `super::{a, b::C}`, and adds each of its leaves.
fn take_tree(text: &mut &str, mut name: Name, leaves: &mut Vec<Name>) {
    match take_word(text) {
        "crate" => name.clear(),
        "super" => drop(name.pop()),
        "self" | "" => {}
        word => name.push(word.to_owned()),
    }
    if let Some(rest) = text.strip_prefix("::{") {
        *text = rest;
        while !text.starts_with('}') {
            *text = text.trim_start_matches([',', ' ']);
            if !text.starts_with('}') {
                take_tree(text, name.clone(), leaves);
            }
            *text = &text[text.find([',', '}']).unwrap()..];
        }
        *text = &text[1..];
    } else if let Some(rest) = text.strip_prefix("::") {
        *text = rest;
        take_tree(text, name, leaves);
    } else {
        leaves.push(name);
    }
}

#[test]
fn a_layer_imports_only_those_below_it() {
    let runtime = Crate::read("src");
    let imports = runtime.imports().into_iter().filter(|(from, _)| from.len() == 1);
    let found: BTreeSet<_> = imports
        .map(|(from, to)| (from[0].clone(), to[0].clone()))
        .filter(|(from, _)| !["internal", "bin"].contains(&from.as_str()))
        .collect();
    let allowed =
        LAYERS.iter().flat_map(|(from, all)| all.iter().map(|&to| (from.to_string(), to.into())));
    assert_eq!(found, allowed.collect());
}

#[test]
fn the_engine_has_no_threads_clocks_files_sockets_or_chance() {
    let banned =
        ["thread::", "Instant", "SystemTime", "fs::", "net::", "tokio", "actix", "fastrand::u"];
    let runtime = Crate::read("src");
    let engine: Vec<_> =
        runtime.0.iter().filter(|(name, _)| name.starts_with(&["engine".into()])).collect();
    assert!(engine.len() > 30);
    for (name, code) in engine {
        assert_eq!(banned.iter().find(|word| code.contains(*word)), None, "in {name:?}");
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for folder in ["src", "../replication/src", "../chaos-tests/src"] {
        let library = Crate::read(folder);
        assert!(library.imports().len() > 20, "the imports of {folder} were not understood");
        assert_eq!(library.circles(), [""; 0], "in {folder}");
    }
}

#[test]
fn a_circle_is_found_through_a_name_that_is_exported_again() {
    let files = [
        ("", "pub use a::A;"),
        ("a", "use super::{b::B, c};"),
        ("b", "fn f(_: crate::A) {}"),
        ("c", ""),
    ];
    let module = |(name, code): (&str, &str)| {
        (name.split_terminator('/').map(Into::into).collect(), code.into())
    };
    assert_eq!(Crate(files.map(module).into()).circles(), ["a -> b", "b -> a"]);
}
