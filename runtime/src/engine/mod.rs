//! What keeps a job running through failures, as pure state machines.
//!
//! Each takes inputs and the time, and returns effects. There are no threads, clocks or sockets
//! here, so the driver and the simulator run the very same code.

pub(crate) mod coordinator;
pub(crate) mod node;
pub(crate) mod open_requests;
pub(crate) mod replica;
pub(crate) mod store;
pub(crate) mod task;
