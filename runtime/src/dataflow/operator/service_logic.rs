//! The head of a service's task: an operator that also answers requests, each once.

use super::Handler;
use super::logic::OperatorLogic;
use super::request_keys::RequestKeys;
use crate::base::codec::Packet;
use crate::base::data::{LARGEST_RECORD_BYTES, Part, key_group};
use crate::base::error::{Error, Result, fail};

use crate::dataflow::flow::{Chunk, Mark, Outlet};
use crate::dataflow::logic::{
    CallResult, Callers, Consumed, IoContext, Logic, LogicStatus, Readable, Restore, Scheduled,
    Served, Serving, Setup, Turn, predecessors,
};
use crate::dataflow::request::{Operation, Request, check_owner, measure};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::AnyTable;

/// A failure is kept too, or a copy of the request that comes later could succeed unseen.
type Outcome<H> = Result<<H as Handler>::Answer, Box<Error>>;

pub(crate) struct ServiceLogic<H: Handler> {
    operator: OperatorLogic<H, (H::Key, H::In)>,
    part: Part,
    keys: RequestKeys<Outcome<H>>,
    callers: Callers<Outcome<H>>,
}

impl<H: Handler> ServiceLogic<H> {
    pub(crate) fn new(operator: OperatorLogic<H, (H::Key, H::In)>, setup: &Setup<'_>) -> Self {
        let keys = RequestKeys::new(setup.config.keep_request_keys);
        Self { operator, part: setup.part, keys, callers: Callers::new() }
    }

    fn respond(&mut self, request: &Request, turn: &mut Turn<'_>) -> Result<Outcome<H>> {
        let Operation::Handle(pair, request_key) = &request.operation else {
            fail!(Request, "it takes requests, and nothing else");
        };
        if self.callers.is_stale(request) {
            fail!(Timeout, "nobody waits for this");
        }
        let known = match (self.callers.recall(request), *request_key) {
            (None, Some(key)) => self.keys.recall(key)?,
            (known, _) => known,
        };
        if let Some(known) = known {
            return Ok(known.clone());
        }
        if turn.clock.has_ended() {
            return Err(Error::stopped());
        }
        let (key, message) = request.unpack::<(H::Key, H::Request)>(pair)?;
        check_owner(key, self.part)?;
        let outcome = self.operator.attempt(key, turn, |handler, cx| {
            let answer = handler.handle(message.clone(), cx);
            measure("the answer", &answer, LARGEST_RECORD_BYTES).map(|_| answer)
        });
        let outcome = outcome.map_err(Box::new);
        turn.counters.records_in += 1;
        if let Some(request_key) = *request_key {
            self.keys.keep(request_key, outcome.clone());
        }
        if request.floor.is_some() {
            self.callers.keep(request, key_group(key), outcome.clone(), turn.now);
        }
        Ok(outcome)
    }
}

impl<H: Handler> Logic for ServiceLogic<H> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        let own = self.keys.tables().into_iter().chain(self.callers.tables());
        own.into_iter().nth(index).or_else(|| self.operator.table(index - 4))
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        self.operator.outlet()
    }

    fn accepts_input(&self) -> bool {
        self.operator.accepts_input()
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        self.operator.consume(chunk, limit, turn)
    }

    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        self.operator.forward(mark, turn);
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let status = self.operator.drive(io)?;
        let deadline = status.deadline.into_iter().chain(self.keys.sweep(io)).min();
        Ok(LogicStatus { deadline, ..status })
    }

    fn take_result(&mut self, result: CallResult) {
        self.operator.take_result(result);
    }

    fn scheduled(&mut self) -> Option<&mut dyn Scheduled> {
        Some(&mut self.operator)
    }

    fn serving(&mut self) -> Option<&mut dyn Serving> {
        Some(self)
    }

    fn readable(&mut self) -> Option<&mut dyn Readable> {
        Some(&mut self.operator)
    }
}

impl<H: Handler> Serving for ServiceLogic<H> {
    fn serve(&mut self, request: &Request, has_backlog: bool, turn: &mut Turn<'_>) -> Served {
        self.keys.tick(turn.steady);
        if has_backlog || !self.accepts_input() {
            return Served::NotYet;
        }
        let outcome = self.respond(request, turn).and_then(|it| it.map_err(|error| *error));
        Served::Done(outcome.map(Packet::new))
    }
}

impl<H: Handler> Restore for ServiceLogic<H> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        let mut operators = Vec::new();
        for (part, old) in predecessors::<Self>(old) {
            self.keys.adopt(old.keys, self.part);
            self.callers.adopt(old.callers, self.part);
            operators.push((part, Box::new(old.operator) as Box<dyn Logic>));
        }
        self.operator.adopt(operators)
    }

    fn restart(&mut self, published: bool, stored: Option<&Signature>) {
        self.operator.restart(published, stored);
    }

    fn has_only_keys_of(&self, part: Part) -> bool {
        self.operator.has_only_keys_of(part)
    }
}
