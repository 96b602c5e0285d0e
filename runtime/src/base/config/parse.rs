//! Reading settings from TOML and from the environment. Both go through one table of keys.

use std::path::Path;
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use super::text::read_text;
use super::{Config, Overrides};
use crate::base::data::without_zero_fraction;
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail, suggest};

const PREFIX: &str = "STANDFAST_";

type Setter<T> = fn(&mut T, &str) -> Result<()>;

macro_rules! keys {
    ($($key:literal => $($field:ident).+ = $parse:ident,)*) => {
        &[$(($key, |target, text| {
            target.$($field).+ = $parse(text)?.into();
            Ok(())
        }),)*]
    };
}

const KEYS: &[(&str, Setter<Config>)] = keys! {
    "parallelism" => parallelism = count,
    "threads" => threads = count,
    "fuse" => fuse = flag,
    "replication.mode" => mode = mode,
    "replication.standbys" => standbys = count,
    "replication.journal" => journal = flag,
    "replication.min_in_sync" => min_in_sync = count,
    "replication.catch_up" => catch_up = catch_up,
    "journal.folder" => journal_folder = path,
    "journal.limit" => journal_limit = bytes,
    "state.memory" => state_memory = bytes,
    "state.folder" => state_folder = path,
    "checkpoint.store" => store = path,
    "checkpoint.interval" => checkpoint_interval = duration,
    "checkpoint.alignment" => alignment = alignment,
    "checkpoint.alignment_timeout" => alignment_timeout = duration,
    "checkpoint.timeout" => checkpoint_timeout = duration,
    "checkpoint.retain" => retain_checkpoints = count,
    "checkpoint.restore" => restore = text,
    "checkpoint.drop_state" => drop_state = list,
    "checkpoint.check_values" => check_values = flag,
    "checkpoint.rebuild_from" => rebuild_from = number,
    "output.commit" => commit = commit,
    "output.accept_rollback" => accept_rollback = flag,
    "requests.timeout" => request_timeout = duration,
    "requests.keep_keys" => keep_request_keys = duration,
    "failure.poison" => poison = poison,
    "failure.max_restarts" => max_restarts = count,
    "failure.restart_window" => restart_window = duration,
    "failure.hang_timeout" => hang_timeout = duration,
    "failure.retry_for" => retry_for = duration,
    "failure.stop_timeout" => stop_timeout = duration,
    "limits.channel_bytes" => channel_bytes = bytes,
    "limits.channel_time" => channel_time = duration,
    "limits.outbox_bytes" => outbox_bytes = bytes,
    "monitor.listen" => monitor = address,
    "monitor.slack" => monitor_slack = duration,
    "monitor.drain_delay" => drain_delay = duration,
    "cluster.etcd" => cluster.etcd = list,
    "cluster.etcd_user" => cluster.etcd_user = text,
    "cluster.etcd_password" => cluster.etcd_password = text,
    "cluster.etcd_password_file" => cluster.etcd_password_file = path,
    "cluster.etcd_tls.ca" => cluster.etcd_tls.ca = path,
    "cluster.etcd_tls.certificate" => cluster.etcd_tls.certificate = path,
    "cluster.etcd_tls.key" => cluster.etcd_tls.key = path,
    "cluster.name" => cluster.name = text,
    "cluster.node" => cluster.node = text,
    "cluster.listen" => cluster.listen = address,
    "cluster.advertise" => cluster.advertise = address,
    "cluster.min_nodes" => cluster.min_nodes = count,
    "cluster.failure_timeout" => cluster.failure_timeout = duration,
    "cluster.placement" => cluster.placement = placement,
    "cluster.allow_plaintext" => cluster.allow_plaintext = flag,
    "cluster.tls.ca" => cluster.tls.ca = path,
    "cluster.tls.certificate" => cluster.tls.certificate = path,
    "cluster.tls.key" => cluster.tls.key = path,
};

const OPERATOR_KEYS: &[(&str, Setter<Overrides>)] = keys! {
    "mode" => mode = mode,
    "parallelism" => parallelism = count,
    "standbys" => standbys = count,
};

macro_rules! choice_parsers {
    ($($name:ident: $type:ident,)*) => {$(
        fn $name(text: &str) -> Result<super::$type> {
            text.parse()
        }
    )*};
}

choice_parsers! {
    mode: Mode,
    catch_up: CatchUp,
    alignment: Alignment,
    commit: Commit,
    poison: Poison,
    placement: Placement,
}

fn expect<T>(text: &str, parsed: Option<T>, what: &str) -> Result<T> {
    match parsed {
        Some(value) => Ok(value),
        None => fail!(Config, "`{}` is not {what}", excerpt(text, 60)),
    }
}

fn number(text: &str) -> Result<u64> {
    count(text).map(|count| count as u64)
}

fn count(text: &str) -> Result<usize> {
    expect(text, without_zero_fraction(text).parse().ok(), "a whole number, 0 or more")
}

fn flag(text: &str) -> Result<bool> {
    expect(text, text.to_lowercase().parse().ok(), "`true` or `false`")
}

fn duration(text: &str) -> Result<Duration> {
    expect(text, humantime::parse_duration(text).ok(), "a time with a unit, like \"500ms\"")
}

fn bytes(text: &str) -> Result<usize> {
    let size = text.parse::<bytesize::ByteSize>().ok();
    expect(text, size.and_then(|size| size.as_u64().try_into().ok()), "a size, like \"4MiB\"")
}

fn text(text: &str) -> Result<String> {
    Ok(text.to_owned())
}

fn address(text: &str) -> Result<String> {
    let fits = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
    let valid = text.rsplit_once(':').is_some_and(fits).then(|| text.to_owned());
    expect(text, valid, "a host and port, like \"127.0.0.1:7001\"")
}

fn path(text: &str) -> Result<std::path::PathBuf> {
    Ok(text.into())
}

fn list(text: &str) -> Result<Vec<String>> {
    Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
}

fn apply<T>(keys: &[(&str, Setter<T>)], target: &mut T, key: &str, value: &str) -> Result<()> {
    let Some((_, set)) = keys.iter().find(|(name, _)| *name == key) else {
        let nearest = suggest(key, keys.iter().map(|(name, _)| name));
        fail!(Config, "there is no setting `{}`{nearest}", excerpt(key, 100));
    };
    set(target, value).map_err(|error| error.within(format_args!("`{key}`")))
}

/// How a key or an operator's name is spelled in a variable.
pub(crate) fn variable_form(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_uppercase()
}

/// Whether Kubernetes sets such a variable, for a service whose name begins with `standfast`.
fn is_of_service(name: &str, value: &str) -> bool {
    let words = Vec::from_iter(name.split('_'));
    let is_protocol = |word: &str| ["TCP", "UDP", "SCTP"].contains(&&*word.to_uppercase());
    let is_link = |rest: &[&str]| match rest {
        ["SERVICE", "HOST"] | ["SERVICE", "PORT", ..] => true,
        ["PORT"] => value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)),
        ["PORT", number, protocol, ..] => number.parse::<u16>().is_ok() && is_protocol(protocol),
        _ => false,
    };
    words.get(1) != Some(&"OPERATORS") && (1..words.len()).any(|start| is_link(&words[start..]))
}

impl Config {
    /// Reads a TOML file of at most 1 MiB. `STANDFAST_` variables override it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let source = read_text(path.as_ref()).map_err(|error| error.within(&name))?;
        Self::parse(&source, &format!("{name}, "))?.with_env()
    }

    /// Reads settings from TOML text alone. [`Self::with_env`] adds the variables.
    pub fn from_toml(source: &str) -> Result<Self> {
        Self::parse(source, "")
    }

    /// Lets variables override these settings: `STANDFAST_REPLICATION_MODE` stands for
    /// `replication.mode`, and `STANDFAST_OPERATORS_ACCOUNTS_MODE` for `operators.accounts.mode`.
    pub fn with_env(mut self) -> Result<Self> {
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            if name.starts_with(PREFIX) && !is_of_service(&name, &value.to_string_lossy()) {
                // The value may be a password, so it is not shown.
                let value = value
                    .to_str()
                    .ok_or_else(|| Error::new(ErrorKind::Config, "its value is not UTF-8"));
                let set = value.and_then(|value| self.set_variable(&name, value.trim()));
                set.map_err(|error| error.within(&name))?;
            }
        }
        Ok(self)
    }

    /// These settings with one changed, if a running job can take that up.
    pub(crate) fn with_change(mut self, key: &str, value: &str) -> Result<Self> {
        const READ_AT_START: [&str; 8] = [
            "threads",
            "checkpoint.restore",
            "checkpoint.drop_state",
            "checkpoint.rebuild_from",
            "failure.hang_timeout",
            "monitor.listen",
            "monitor.drain_delay",
            "cluster.",
        ];
        if READ_AT_START.iter().any(|it| key.starts_with(it)) {
            fail!(
                Config,
                "`{}` is read only at a start; change the settings file, and restart",
                excerpt(key, 100)
            );
        }
        match key.strip_prefix("operators.").and_then(|rest| rest.rsplit_once('.')) {
            Some((operator, setting)) => self.set(&["operators", operator, setting], value, key)?,
            None => self.set(&[key], value, key)?,
        }
        Ok(self)
    }

    fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        let spelled = variable_form(&name[PREFIX.len()..]);
        let for_operator =
            spelled.strip_prefix("OPERATORS_").and_then(|rest| rest.rsplit_once('_'));
        if let Some((operator, key)) = for_operator {
            let known = self.operators.keys().find(|known| variable_form(known) == operator);
            let operator = known.cloned().unwrap_or_else(|| operator.to_owned());
            return self.set(&["operators", &operator, &key.to_lowercase()], value, name);
        }
        match KEYS.iter().find(|(key, _)| variable_form(key) == spelled) {
            Some((key, _)) => self.set(&[key], value, name),
            None => {
                let known = KEYS.iter().map(|(key, _)| format!("{PREFIX}{}", variable_form(key)));
                fail!(Config, "there is no such setting{}", suggest(name, known))
            }
        }
    }

    fn set(&mut self, path: &[&str], value: &str, origin: &str) -> Result<()> {
        if let ["operators", operator, key @ ..] = path {
            if key.is_empty() {
                fail!(Config, "settings for an operator go under `[operators.NAME]`");
            }
            let overrides = self.overrides(operator);
            overrides.origin.get_or_insert_with(|| origin.to_owned());
            apply(OPERATOR_KEYS, overrides, &key.join("."), value)?;
        } else {
            let key = path.join(".");
            apply(KEYS, self, &key, value)?;
            self.in_cluster |= key.starts_with("cluster.");
        }
        self.check_ranges()
    }

    fn parse(source: &str, file: &str) -> Result<Self> {
        let source = source.trim_start_matches('\u{feff}');
        let origin = |offset: usize| {
            let line = source.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
            format!("{file}line {line}")
        };
        let table = DeTable::parse(source).map_err(|error| {
            let origin = origin(error.span().map_or(0, |span| span.start));
            Error::new(ErrorKind::Config, error.message()).within(origin)
        })?;
        let mut config = Self::new();
        config.read_table(table.get_ref(), &[], &origin)?;
        Ok(config)
    }

    fn read_table(
        &mut self,
        table: &DeTable<'_>,
        section: &[&str],
        origin: &dyn Fn(usize) -> String,
    ) -> Result<()> {
        for (key, value) in table {
            let path = [section, &[key.get_ref().as_ref()]].concat();
            let origin_here = origin(key.span().start);
            let here = |error: Error| error.within(&origin_here);
            if let DeValue::Table(inner) = value.get_ref() {
                self.enter(&path, &origin_here).map_err(here)?;
                self.read_table(inner, &path, origin)?;
            } else if let (DeValue::Array(items), Some(list)) = (value.get_ref(), self.list(&path))
            {
                let items = items.iter().map(|item| plain_text(item.get_ref()));
                *list = items.collect::<Result<_>>().map_err(here)?;
                self.in_cluster |= path[0] == "cluster";
                self.check_ranges().map_err(here)?;
            } else {
                let text = plain_text(value.get_ref()).map_err(here)?;
                self.set(&path, &text, &origin_here).map_err(here)?;
            }
        }
        Ok(())
    }

    fn list(&mut self, path: &[&str]) -> Option<&mut Vec<String>> {
        match path {
            ["checkpoint", "drop_state"] => Some(&mut self.drop_state),
            ["cluster", "etcd"] => Some(&mut self.cluster.etcd),
            _ => None,
        }
    }

    fn enter(&mut self, section: &[&str], origin: &str) -> Result<()> {
        let sections = KEYS.iter().filter_map(|(key, _)| Some(key.rsplit_once('.')?.0));
        let sections = sections.chain(["operators"]);
        let name = section.join(".");
        self.in_cluster |= name == "cluster";
        if let ["operators", operator] = section {
            self.overrides(operator).origin = Some(origin.to_owned());
        } else if !sections.clone().any(|known| known == name) {
            let nearest = suggest(&name, sections);
            fail!(Config, "there is no section `{}`{nearest}", excerpt(&name, 100));
        }
        Ok(())
    }
}

fn plain_text(value: &DeValue<'_>) -> Result<String> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        other => fail!(Config, "this setting cannot be a value of the type {}", other.type_str()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_of_a_kubernetes_service_are_told_from_misspelt_settings() {
        for service in ["STANDFAST", "STANDFAST_CLUSTER"] {
            for (rest, value) in [
                ("SERVICE_HOST", "10.0.0.1"),
                ("SERVICE_PORT", "80"),
                ("SERVICE_PORT_HTTP_API", "80"),
                ("PORT", "tcp://10.0.0.1:80"),
                ("PORT_80_TCP", "tcp://10.0.0.1:80"),
                ("PORT_53_UDP_ADDR", "10.0.0.1"),
            ] {
                assert!(is_of_service(&format!("{service}_{rest}"), value), "{service}_{rest}");
            }
        }
        for name in ["MONITOR_PORT", "PARALELISM", "OPERATORS_SERVICE_PORT_PARALLELISM"] {
            assert!(!is_of_service(&format!("{PREFIX}{name}"), "80"), "{name}");
        }
    }
}
