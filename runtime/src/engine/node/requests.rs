//! The requests of this node's application. Each new supervisor is asked again.

use std::collections::BTreeMap;

use super::context::NodeContext;
use super::message::NodeMessage;
use crate::base::codec::Packet;
use crate::base::error::{Error, ErrorKind, Result};
use crate::engine::coordinator::{JobRequest, Responder};

#[derive(Default)]
pub(super) struct OpenJobRequests {
    open: BTreeMap<u64, (JobRequest, Responder)>,
    last: u64,
}

impl OpenJobRequests {
    pub(super) fn ask(&mut self, request: JobRequest, responder: Responder, cx: &mut NodeContext) {
        self.last += 1;
        let message = NodeMessage::Request(self.last, request.clone());
        if let Err(error) = message.frame() {
            return drop(responder.send(Err(error)));
        }
        self.open.insert(self.last, (request, responder));
        cx.tell_leader(message);
    }

    pub(super) fn answer(&mut self, number: u64, answer: Result<Packet>) {
        self.open.remove(&number).map(|(_, responder)| responder.send(answer));
    }

    pub(super) fn repeat(&mut self, cx: &mut NodeContext) {
        self.open.retain(|_, (_, responder)| !responder.is_canceled());
        // A fault may have struck already, and a second could roll the job back.
        let faults = self.open.extract_if(.., |_, (it, _)| matches!(it, JobRequest::Inject(..)));
        for (_, (_, responder)) in faults {
            let message = "the supervisor changed, so the fault may or may not have struck";
            let _ = responder.send(Err(Error::new(ErrorKind::Request, message)));
        }
        for (&number, (request, _)) in &self.open {
            cx.tell_leader(NodeMessage::Request(number, request.clone()));
        }
    }

    /// Withdraws those that the application no longer waits for.
    pub(super) fn prune(&mut self, cx: &mut NodeContext) {
        let cancelled = self.open.extract_if(.., |_, (_, responder)| responder.is_canceled());
        for (number, _) in cancelled {
            cx.tell_leader(NodeMessage::Cancel(number));
        }
    }
}
