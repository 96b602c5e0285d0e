//! Decisions that the supervisor makes at awkward moments.

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{
    Action, Alignment, Captured, Cause, CheckpointId, EntryIndex, HostDisk, HostId, JobRecord,
    Mode, Placement, Policy, Status, Supervisor, TaskId, TaskSpec, Time,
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

#[test]
fn a_job_that_has_halted_tells_no_leaving_host_that_it_is_free() {
    let mut supervisor = started(Mode::Passive, None);
    let strict = Policy { may_roll_back: false, ..policy(None) };
    supervisor.want(strict, &[TaskSpec { mode: Mode::Passive, followers: 1, journal: false }]);
    let status = Status { ready: true, settled: true, ..Status::default() };
    supervisor.report(TASK, supervisor.record().fence(TASK), status, NOW);
    supervisor.add_host(HostId(3), 0);
    supervisor.drain(HostId(3));
    for has_halted in [false, true] {
        supervisor.take_over(|_| !has_halted, NOW);
        for _ in 0..3 {
            supervisor.poll(NOW);
            supervisor.saved(NOW);
        }
        assert!(supervisor.is_published());
        assert_eq!(supervisor.released().next(), (!has_halted).then_some(HostId(3)));
    }
}

/// A job whose journal has a copy on each of the nodes 1 to 3, all of which have died. Node 4 supervises.
struct Wreck {
    supervisor: Supervisor,
    before: JobRecord,
}

impl Wreck {
    fn new() -> Self {
        let policy = Policy { may_roll_back: false, ..policy(Some(Placement::Spread)) };
        let hosts = [1, 2, 3].map(|host| (HostId(host), 0));
        let mut first = Supervisor::new(policy.clone(), JobRecord::default(), hosts.into(), NOW);
        for (host, _) in hosts {
            first.add_disk(host, HostDisk { node: format!("n{host}"), ..HostDisk::default() });
        }
        first.begin(
            policy.clone(),
            &[TaskSpec { mode: Mode::Passive, followers: 1, journal: true }],
        );
        let before = JobRecord { settled: true, ..first.record().clone() };
        assert_eq!(before.tasks[0].copies.len(), 3);
        let mut supervisor = Supervisor::new(policy, before.clone(), [(HostId(4), 0)].into(), NOW);
        supervisor.add_disk(HostId(4), HostDisk::default());
        supervisor.resume(NOW);
        Self { supervisor, before }
    }

    /// The node with this copy starts again as `host`, with the entries up to `last`.
    fn bring_back(&mut self, copy: usize, host: u64, last: u64) {
        let copy = &self.before.tasks[0].copies[copy];
        let streams = [(copy.stream, (self.before.fence(TASK), EntryIndex(last)))].into();
        self.supervisor
            .add_disk(HostId(host), HostDisk { node: copy.node.clone(), job: 0, streams });
        self.supervisor.add_host(HostId(host), 0);
    }

    fn primary_at(&mut self, seconds: u64) -> HostId {
        let now = NOW + Duration::from_secs(seconds);
        for _ in 0..3 {
            self.supervisor.poll(now);
            self.supervisor.saved(now);
        }
        self.supervisor.record().tasks[0].primary.host
    }
}

#[test]
fn a_lone_copy_waits_for_a_second_however_late_it_comes() {
    let mut wreck = Wreck::new();
    assert_eq!(wreck.primary_at(60), HostId::NOWHERE);
    wreck.bring_back(0, 5, 10);
    assert_eq!([61, 65].map(|seconds| wreck.primary_at(seconds)), [HostId::NOWHERE; 2]);
    wreck.bring_back(1, 6, 20);
    assert_eq!(wreck.primary_at(65), HostId(6));
}

/// The one copy at hand may be an old backup. A disk that ails cannot show that it has a newer.
#[test]
fn a_lone_copy_is_not_trusted_at_once_while_another_disk_ails() {
    for (ailing, primary) in [(None, HostId(5)), (Some(HostId(6)), HostId::NOWHERE)] {
        let mut wreck = Wreck::new();
        wreck.bring_back(0, 5, 10);
        for (copy, host) in [(1, HostId(6)), (2, HostId(7))] {
            let node = wreck.before.tasks[0].copies[copy].node.clone();
            wreck.supervisor.add_disk(host, HostDisk { node, ..HostDisk::default() });
            wreck.supervisor.add_host(host, 0);
        }
        wreck.supervisor.set_ailing(ailing.into_iter().collect());
        assert_eq!(wreck.primary_at(1), primary);
    }
}

#[test]
fn a_lone_primary_whose_disk_fails_gives_way_to_another_copy() {
    let mut wreck = Wreck::new();
    wreck.bring_back(0, 5, 21);
    wreck.bring_back(1, 6, 20);
    wreck.bring_back(2, 7, 19);
    assert_eq!(wreck.primary_at(0), HostId(5));
    wreck.supervisor.set_ailing([HostId(5)].into());
    assert_eq!(wreck.primary_at(1), HostId(6));
}

/// Nobody may have noticed yet that the node which stays has died, and lost its disk.
#[test]
fn the_last_but_one_node_leaves_only_once_the_last_has_answered() {
    for is_last_alive in [true, false] {
        let policy = Policy { may_roll_back: false, ..policy(Some(Placement::Spread)) };
        let hosts = [1, 2, 3].map(HostId);
        let programs = hosts.map(|host| (host, 0)).into();
        let mut supervisor = Supervisor::new(policy.clone(), JobRecord::default(), programs, NOW);
        for host in hosts {
            supervisor.add_disk(host, HostDisk { node: format!("n{host}"), ..HostDisk::default() });
        }
        supervisor.begin(policy, &[TaskSpec { mode: Mode::Passive, followers: 1, journal: true }]);
        let last = supervisor.record().tasks[0].primary.host;
        let mut released = Vec::new();
        for (turn, host) in hosts.into_iter().filter(|&host| host != last).enumerate() {
            supervisor.drain(host);
            for _ in 0..4 {
                if turn == 0 || is_last_alive {
                    let record = supervisor.record();
                    let (fence, is_alone) = (record.fence(TASK), record.may_go_on_alone(TASK));
                    let status = Status { ready: true, is_alone, ..Status::default() };
                    supervisor.report(TASK, fence, status, NOW);
                }
                supervisor.poll(NOW);
                supervisor.saved(NOW);
            }
            released.push(supervisor.released().any(|it| it == host));
        }
        assert_eq!(released, [true, is_last_alive]);
    }
}
