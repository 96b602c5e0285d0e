//! Reaching keys, handlers and dead letters without knowing their types.

use serde_json::{Value, json};

use crate::api::running::Handle;
use crate::base::codec::{self, Packet};
use crate::base::data::{KEY_GROUPS, Part};
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail};
use crate::base::event::DeadLetter;
use crate::base::time::Timestamp;
use crate::dataflow::actor::{Address, Command, KeptLetter};
use crate::dataflow::request::{NewRequest, Operation, Read};
use crate::driver::Timeout;

async fn read(handle: &Handle, operator: &str, group: usize, read: Read) -> Result<Packet> {
    let request = NewRequest::new(group, Operation::Read(read));
    handle.router().ask(operator.into(), request, Timeout::Default, true).await
}

/// Has `ask` try `text` as JSON, and then as bare text, until it fits the type of key.
async fn with_key<T, F: Future<Output = Result<T>>>(
    text: &str,
    ask: impl Fn(Packet) -> F,
) -> Result<T> {
    let readings = serde_json::from_str(text).into_iter().chain([Value::from(text)]);
    let mut misfit = None;
    for key in Vec::from_iter(readings) {
        match ask(Packet::encoded(codec::encode(&key)?)).await {
            Err(error) if error.kind() == ErrorKind::Encoding => misfit = misfit.or(Some(error)),
            outcome => return outcome,
        }
    }
    let misfit = misfit.unwrap_or_else(Error::stopped);
    Err(misfit.within(format_args!("`{}` is not a key of its type", excerpt(text, 100))))
}

/// The state of a key. Only a task can tell which has it, so each is asked.
pub(super) async fn state(handle: &Handle, operator: &str, key: &str) -> Result<Value> {
    let tasks = handle.board().plan().tasks_of(operator)?.len();
    let ask_all = |key: Packet| async move {
        let mut found = Err(Error::stopped());
        for task in 0..tasks {
            let group = Part::new(task, tasks).groups().start;
            found = read(handle, operator, group, Read::State(key.clone())).await;
            if !found.as_ref().is_err_and(|error| error.kind() == ErrorKind::Incompatible) {
                break;
            }
        }
        found
    };
    match codec::decode::<Vec<rmpv::Value>>(with_key(key, ask_all).await?.bytes()?)?.pop() {
        Some(state) => Ok(codec::to_json(state)),
        None => fail!(Request, "`{operator}` has no state for `{}`", excerpt(key, 100)),
    }
}

/// The handlers that have waited longest.
pub(super) fn waiting(handle: &Handle) -> Vec<String> {
    let mut lines = Vec::new();
    for task in handle.snapshot().tasks {
        for it in task.actors.into_iter().flat_map(|it| it.longest_waiting) {
            let key = serde_json::from_str(&it.key).unwrap_or_else(|_| Value::from(it.key));
            let line = json!({
                "actor": task.name.operator(), "key": key, "message": it.message, "since": it.since.to_string(),
                "waits_for": it.waits_for, "held": it.held, "mailbox_messages": it.mailbox_messages,
            });
            lines.push(line.to_string());
        }
    }
    lines
}

/// Returns whether there was anything to do.
async fn command(handle: &Handle, actor: &str, to: Address, command: Command) -> Result<bool> {
    let request = command.into_request(to, (&(), &()), None)?;
    handle.router().ask(actor.into(), request, Timeout::Default, true).await?.get().copied()
}

pub(super) async fn cancel(handle: &Handle, actor: &str, key: &str) -> Result<()> {
    let address = with_key(key, |key| read(handle, actor, 0, Read::Address(key))).await?;
    if !command(handle, actor, address.get::<Address>()?.clone(), Command::Cancel).await? {
        fail!(Request, "`{actor}` has no handler under way for `{}`", excerpt(key, 100));
    }
    Ok(())
}

/// Some of the dead letters from the key `group` on, and where the rest begin.
pub(super) async fn dead_letters(
    handle: &Handle,
    actor: &str,
    group: usize,
) -> Result<(Vec<KeptLetter>, Option<usize>)> {
    let found = read(handle, actor, group, Read::DeadLetters(group)).await?;
    let (letters, next) = found.get::<(Vec<KeptLetter>, usize)>()?.clone();
    Ok((letters, (next < KEY_GROUPS).then_some(next)))
}

pub(super) async fn take_dead_letter(
    handle: &Handle,
    actor: &str,
    id: u64,
    retries: bool,
) -> Result<bool> {
    let plan = handle.board().plan();
    if plan.tasks_of(actor).map(|_| !plan.actors().any(|it| it == actor))? {
        fail!(Request, "`{actor}` is no actor, and keeps no dead letters");
    }
    let to = Address::of_group(KeptLetter::group_of(id));
    command(handle, actor, to, Command::TakeDeadLetter { id, retries }).await
}

fn show(id: Option<u64>, time: Timestamp, letter: &DeadLetter) -> String {
    let DeadLetter { operator, position, record, cause } = letter;
    let time = time.to_string();
    json!({ "operator": operator, "id": id, "time": time, "position": position, "record": record, "cause": cause }).to_string()
}

pub(super) fn show_letter(kept: &KeptLetter) -> String {
    show(Some(kept.id), kept.time, &kept.letter)
}

/// They have no id, as only their text is known.
pub(super) fn stream_letters(handle: &Handle) -> Vec<String> {
    handle.board().stream_letters().iter().map(|(time, letter)| show(None, *time, letter)).collect()
}
