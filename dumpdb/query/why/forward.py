"""Finds the forward op that a gradient op belongs to."""

import re

from dumpdb.query.rows import Row
from dumpdb.query.session import Session

_GRADIENT_SCOPE = r"(?:^|/)(?:gradients|gradient_tape)(?:_[0-9]+)?/"
_NAMED_AFTER = re.compile(rf".*{_GRADIENT_SCOPE}(.+?)_grad(?:_[0-9]+)?/.*", re.DOTALL)


def forward_op(session: Session, tensor: Row) -> str | None:
    if not re.search(_GRADIENT_SCOPE, tensor.node_name):
        return None
    if named := _NAMED_AFTER.fullmatch(tensor.node_name):
        return named[1]
    # A gradient tape does not name the op. The gradient reads the forward op's output, or shares an input with it.
    candidates = session.column(
        """
        WITH read AS (
            SELECT src_node, src_op FROM why_links
            WHERE graph_id = $graph AND dst_node = $node AND NOT regexp_matches(src_node, $scope)
        )
        SELECT src_node FROM read WHERE src_op || 'Grad' = $op
        UNION ALL
        SELECT DISTINCT dst_node FROM why_links SEMI JOIN read USING (src_node)
        WHERE graph_id = $graph AND NOT regexp_matches(dst_node, $scope) AND NOT ends_with($op, 'Grad')
        """,
        graph=tensor.graph_id,
        node=tensor.node_name,
        op=tensor.op_type,
        scope=_GRADIENT_SCOPE,
    )
    if len(candidates) > 1:
        own_scope = re.split(_GRADIENT_SCOPE, tensor.node_name)[-1]
        candidates = [name for name in candidates if own_scope.startswith(name + "/")]
    return str(candidates[0]) if len(candidates) == 1 else None
