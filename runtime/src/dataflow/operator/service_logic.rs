//! The head of a service's task: an operator that also answers requests, each once.

use super::Handler;
use super::logic::OperatorLogic;
use super::outcomes::{Origin, Outcomes};
use crate::base::codec::Packet;
use crate::base::data::{LARGEST_RECORD_BYTES, Part, key_group};
use crate::base::error::{Error, Result, fail};

use crate::dataflow::flow::{Chunk, Mark, Outlet};
use crate::dataflow::logic::{
    CallResult, Consumed, IoContext, Logic, LogicStatus, Readable, Restore, Scheduled, Screening,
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
    outcomes: Outcomes<Outcome<H>>,
}

impl<H: Handler> ServiceLogic<H> {
    pub(crate) fn new(operator: OperatorLogic<H, (H::Key, H::In)>, setup: &Setup<'_>) -> Self {
        Self { operator, part: setup.part, outcomes: Outcomes::new(setup.config.keep_request_keys) }
    }

    fn respond(&mut self, request: &Request, turn: &mut Turn<'_>) -> Result<Outcome<H>> {
        let Operation::Handle(pair, _) = &request.operation else {
            fail!(Request, "it takes requests, and nothing else");
        };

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
        self.outcomes.keep(request, key_group(key), (outcome.clone(), true), turn.now);
        Ok(outcome)
    }
}

impl<H: Handler> Logic for ServiceLogic<H> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        self.outcomes.tables().into_iter().nth(index).or_else(|| self.operator.table(index - 4))
    }

    fn expire(&mut self) {
        self.outcomes.expire();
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
        let deadline = status.deadline.into_iter().chain(self.outcomes.keep_time(io)).min();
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
    fn screen(&mut self, request: &Request, screening: Screening) -> Option<Served> {
        self.outcomes.tick(screening.now);
        if screening.has_backlog || !self.accepts_input() {
            return Some(Served::NotYet);
        }
        self.outcomes
            .recall(request, Origin::of(request))
            .map(|known| known.cloned())
            .transpose()
            .map(served::<H>)
    }

    fn serve(&mut self, request: &Request, _: bool, turn: &mut Turn<'_>) -> Served {
        served::<H>(self.respond(request, turn))
    }
}

fn served<H: Handler>(outcome: Result<Outcome<H>>) -> Served {
    Served::Done(outcome.and_then(|it| it.map_err(|error| *error)).map(Packet::new))
}

impl<H: Handler> Restore for ServiceLogic<H> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        let mut operators = Vec::new();
        for (part, old) in predecessors::<Self>(old) {
            self.outcomes.adopt(old.outcomes, self.part);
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
