//! What is wrong with a graph, whatever the settings.

use std::collections::BTreeSet;

use super::{Asked, Graph, Vertex, VertexKind};
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail};
use crate::dataflow::shape::Role;

const LONGEST_NAME_BYTES: usize = 200;

pub(super) fn check_graph(graph: &Graph) -> Result<()> {
    const MOST_VERTICES: usize = 2000;
    if let Some(mistake) = graph.mistakes.first() {
        return Err(mistake.clone());
    }
    let is_fed = |it: &Vertex| it.role() == Some(Role::Source) || it.asked == Some(Asked::Requests);
    if !graph.vertices.iter().any(is_fed) {
        fail!(Graph, "the job `{}` has no source or input, and no service or actor", graph.name);
    }
    if graph.vertices.len() > MOST_VERTICES {
        fail!(Graph, "a job may have at most {MOST_VERTICES} operators and steps");
    }
    let used: BTreeSet<_> =
        graph.vertices.iter().flat_map(|vertex| &vertex.inputs).map(|id| id.0).collect();
    let mut names = BTreeSet::new();
    for (index, vertex) in graph.vertices.iter().enumerate() {
        let is_head = matches!(vertex.kind, VertexKind::Head(..));
        let too_long = is_head && vertex.name.len() > LONGEST_NAME_BYTES;
        let problem =
            if vertex.name.is_empty() || too_long || vertex.name.contains(char::is_control) {
                "a name must have 1 to 200 bytes, and no control character"
            } else if !names.insert(&vertex.name) {
                "the name is used twice; names identify state, so each must be unique"
            } else if vertex.inputs.is_empty()
                && vertex.asked == Some(Asked::Requests)
                && vertex.idle_after.is_some()
            {
                "a service is never idle, so `idle_after` and `advance_after` would do nothing"
            } else if !used.contains(&index) && !vertex.discarded {
                "its output goes nowhere; end the stream with `sink`, `output` or `discard`"
            } else {
                continue;
            };
        let name = excerpt(&vertex.name.escape_debug().to_string(), LONGEST_NAME_BYTES);
        return Err(Error::new(ErrorKind::Graph, problem).in_operator(&name));
    }
    Ok(())
}
