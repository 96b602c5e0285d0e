//! Serving the application's requests. Nothing upstream could send one again, so an entry holds either
//! what it changed, or the request itself.

use standfast_replication::Time;

use super::Task;
use crate::base::error::{Error, ErrorKind, Result, contain, fail};
use crate::base::sync::Signal;

use crate::dataflow::flow::Mark;
use crate::dataflow::graph::Asked;
use crate::dataflow::logic::{Screening, Served};
use crate::dataflow::request::{Operation, Read, Request};

impl Task {
    /// Sets the clock and the dice for the requests that follow.
    pub(crate) fn begin_serving(&mut self, now: Time, seed: u64) {
        self.steady = now;
        self.decide(self.now.max(self.plan.graph.wall.at(now)), seed);
    }

    /// Whether work that was put off has to come before any request.
    pub(crate) fn is_behind(&mut self) -> bool {
        self.suspended.any || self.logic_is_due()
    }

    /// Whether it has emitted a batch's worth, and so has to see whether it still has room.
    pub(crate) fn flush_if_full(&mut self) -> bool {
        let is_full = self.flow.bytes >= self.batch_bytes();
        if is_full {
            self.flush();
        }
        is_full
    }

    /// Serves a request that may change state.
    pub(crate) fn serve(&mut self, request: &Request, signal: &Signal) -> Result<Served> {
        let has_backlog = !self.channels.backlog().is_drained();
        let screening =
            Screening { has_backlog, is_congested: self.is_congested, now: self.steady };
        let screened = match (&request.operation, self.plan.head(self.id).asked) {
            (Operation::End, Some(Asked::Requests)) => has_backlog.then_some(Served::NotYet),
            _ => self.logic.serving().and_then(|logic| logic.screen(request, screening)),
        };
        if let Some(served) = screened {
            if matches!(served, Served::Done(_)) {
                self.cursor.set_changed(true);
            }
            return Ok(served);
        }
        let seed = self.random.get_seed();
        // An actor's handler may outlast this, and has a span of its own.
        let is_traced = !request.trace.is_none() && self.logic.acting().is_none();
        let name = &self.plan.operator(self.id).name;
        let _span = is_traced.then(|| request.trace.span("handle", name, &"request").entered());
        let served = self.carry_out(request, signal)?;
        if matches!(served, Served::Done(_) | Served::Later(_)) {
            self.records_taken += 1;
            self.record_request(request, seed);
        }
        Ok(served)
    }

    /// The part of serving that a standby can repeat.
    pub(super) fn carry_out(&mut self, request: &Request, signal: &Signal) -> Result<Served> {
        let has_backlog = !self.channels.backlog().is_drained();
        let served = match (&request.operation, self.plan.head(self.id).asked) {
            (Operation::End, Some(Asked::Requests)) => {
                self.clock.observe(self.channels.backlog_number(), Mark::End);
                Served::with(())
            }
            _ => {
                let (logic, _, mut turn) = self.lend(signal);
                match logic.serving() {
                    Some(logic) => logic.serve(request, has_backlog, &mut turn),
                    None => {
                        Served::Done(Err(Error::new(ErrorKind::Request, "it takes no requests")))
                    }
                }
            }
        };
        self.settle_rejected()?;
        self.end_pause().map(|()| served)
    }

    /// Looks at state. That runs the user's code too, but changes nothing.
    pub(crate) fn read(&mut self, read: &Read, awaited: &mut Option<u64>) -> Served {
        let panicked =
            |panic| Err(Error::new(ErrorKind::Operator, format!("a read panicked: {panic}")));
        let outcome = contain(|| {
            if let Some(ticket) = self.logic.acting().and_then(|it| it.hold_read(read, awaited)) {
                return Ok(Served::Later(ticket));
            }
            match self.logic.readable() {
                Some(logic) => logic.read(read),
                None => fail!(Request, "it has no keyed state to query"),
            }
        })
        .unwrap_or_else(panicked);
        outcome.unwrap_or_else(|error| Served::Done(Err(error)))
    }

    /// Has another entry sealed, even if nothing changes.
    pub(crate) fn demand_entry(&mut self) {
        self.cursor.demand();
    }
}
