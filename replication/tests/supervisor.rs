//! Decisions that the supervisor makes at awkward moments.

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{
    Action, Alignment, Captured, Cause, CheckpointId, HostId, JobRecord, Mode, Placement, Policy,
    Status, Supervisor, TaskId, TaskSpec, Time,
};

const NOW: Time = Time(0);
const TASK: TaskId = TaskId(0);

fn published(supervisor: &mut Supervisor) -> Vec<Arc<JobRecord>> {
    let record = |action| if let Action::Publish(record) = action { Some(record) } else { None };
    supervisor.poll(NOW).into_iter().filter_map(record).collect()
}

fn policy(placement: Option<Placement>) -> Policy {
    let hour = Duration::from_secs(3600);
    Policy {
        has_one_disk: false,
        interval: hour,
        timeout: hour,
        alignment: Alignment::Aligned,
        retain: 1,
        join_from_checkpoint: true,
        max_restarts: 10,
        restart_window: hour,
        may_roll_back: true,
        shared: false,
        placement,
        program: 0,
    }
}

/// One task with one follower, on two hosts.
fn started(mode: Mode, placement: Option<Placement>) -> Supervisor {
    let policy = policy(placement);
    let hosts = [(HostId(1), 0), (HostId(2), 0)].into();
    let mut supervisor = Supervisor::new(policy.clone(), JobRecord::default(), hosts, NOW);
    supervisor.begin(policy, &[TaskSpec { mode, followers: 1, journal: false }]);
    published(&mut supervisor);
    supervisor
}

/// Checkpoint 1 exists, and the primary has just been lost for `cause` while checkpoint 2 is being named.
fn lose_while_naming(mode: Mode, cause: Cause) -> Supervisor {
    let mut supervisor = started(mode, None);
    let fence = supervisor.record().fence(TASK);
    supervisor.report(TASK, fence, Status { ready: true, ..Status::default() }, NOW);
    for id in [CheckpointId(1), CheckpointId(2)] {
        supervisor.saved(NOW);
        supervisor.request_checkpoint();
        published(&mut supervisor);
        assert!(supervisor.snapshot(
            TASK,
            fence,
            Captured { id, is_base: true, row_bytes: 1, calm: true, renewed: None }
        ));
        supervisor.written(id);
        published(&mut supervisor);
    }
    supervisor.lose(supervisor.record().tasks[0].primary.replica, cause, NOW);
    supervisor
}

/// A neighbour that fails a moment later loads checkpoint 2, and can resend nothing from before.
#[test]
fn a_keeper_is_promoted_only_with_that_checkpoint() {
    let mut supervisor = lose_while_naming(Mode::UpstreamBackup, Cause::Killed);
    let mut records = Vec::new();
    for _ in 0..3 {
        records.extend(published(&mut supervisor));
        supervisor.saved(NOW);
    }
    let promotion = records.iter().find(|record| record.tasks[0].epoch.0 == 2).unwrap();
    assert_eq!(promotion.latest_own(), Some(CheckpointId(2)));
}

#[test]
fn the_successor_of_a_primary_that_panicked_stays_guarded() {
    let mut supervisor = lose_while_naming(Mode::Passive, Cause::Panicked("a bug".into()));
    supervisor.saved(NOW);
    assert_eq!(supervisor.record().latest_own(), Some(CheckpointId(2)));
    assert!(supervisor.record().tasks[0].guarded);
}

/// The primary may already have forgotten what was deleted before it.
#[test]
fn a_standby_joins_from_that_checkpoint() {
    let mut supervisor = lose_while_naming(Mode::Passive, Cause::Killed);
    assert_eq!(published(&mut supervisor)[0].tasks[0].joining[0].from, Some(CheckpointId(2)));
}

/// Under `min_in_sync` it is not ready until it has a follower, and only the move gives it one.
#[test]
fn a_lone_primary_that_waits_for_a_follower_is_moved_off_a_leaving_host() {
    let mut supervisor = started(Mode::Passive, Some(Placement::Spread));
    supervisor.saved(NOW);
    let task = supervisor.record().tasks[0].clone();
    supervisor.drain(task.in_sync[0].host);
    supervisor.lose(task.primary.replica, Cause::Killed, NOW);
    let (fence, waiting) =
        (supervisor.record().fence(TASK), Status { lacks_followers: true, ..Status::default() });
    supervisor.report(TASK, fence, waiting, NOW);
    published(&mut supervisor);
    let joiners = supervisor.record().tasks[0].joining.iter().map(|joiner| joiner.seat.host);
    assert_eq!(Vec::from_iter(joiners), [task.primary.host]);
}

/// Its new followers are listed only when the shift ends, and that takes a checkpoint.
#[test]
fn a_primary_that_lacks_followers_in_a_shift_goes_on_with_its_output_held() {
    let mut supervisor = started(Mode::Passive, None);
    supervisor.saved(NOW);
    let fence = supervisor.record().fence(TASK);
    supervisor.report(TASK, fence, Status { ready: true, ..Status::default() }, NOW);
    supervisor.want(
        policy(None),
        &[TaskSpec { mode: Mode::UpstreamBackup, followers: 1, journal: false }],
    );
    supervisor.saved(NOW);
    published(&mut supervisor);
    supervisor.report(TASK, fence, Status { lacks_followers: true, ..Status::default() }, NOW);
    supervisor.unblock(false);
    assert!(supervisor.record().tasks[0].shift.is_some() && supervisor.record().holds_output);
}

#[test]
fn a_job_that_may_not_roll_back_starts_over_only_while_it_has_promised_nothing() {
    for has_settled in [false, true] {
        let (mut supervisor, strict) =
            (started(Mode::Passive, None), Policy { may_roll_back: false, ..policy(None) });
        supervisor.want(strict, &[TaskSpec { mode: Mode::Passive, followers: 1, journal: false }]);
        let status = Status { ready: has_settled, settled: has_settled, ..Status::default() };
        supervisor.report(TASK, supervisor.record().fence(TASK), status, NOW);
        published(&mut supervisor);
        supervisor.take_over(|_| false, NOW);
        let halts = supervisor.poll(NOW).iter().any(|action| matches!(action, Action::Halt(_)));
        assert_eq!(halts, has_settled);
    }
}
