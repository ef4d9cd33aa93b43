"""`Estimate.status` against the verdicts in the source and in the manual."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import packlab_jax as pj
from packlab_jax.stats import Status

PACKAGE = Path(pj.__file__).parent
VERDICT_PATTERN = re.compile(r"[a-z]+( [a-z]+){0,2}: ")


def list_verdict_literals():
    """The strings of the form "prefix: ..." in the modules that handle verdicts.

    Only the start of an f-string counts, and the message of an exception does not.
    """
    literals = []

    def visit_node(node):
        if isinstance(node, ast.Raise):
            return
        if isinstance(node, ast.JoinedStr):
            node = node.values[0]
        if isinstance(node, ast.Constant) and VERDICT_PATTERN.match(str(node.value)):
            literals.append(node.value)
        for child in ast.iter_child_nodes(node):
            visit_node(child)

    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        is_producer = path.parent.name in ("stats", "diagnostics")
        if is_producer or re.search(r"with_verdict\(|\b(Estimate|Assessment)\(", source):
            visit_node(ast.parse(source))
    return literals


def test_status_covers_exactly_the_verdicts_in_the_source():
    statuses = {Status.from_verdict(verdict) for verdict in list_verdict_literals()}
    assert statuses == set(Status) - {Status.OK}


def test_status_covers_exactly_the_verdicts_in_the_manual():
    page = (PACKAGE.parent / "docs/error-bars.md").read_text()
    rows = re.findall(r"^\| (`.*?`) \| (`[A-Z_]+`.*?) \|", page, re.MULTILINE)
    documented = set()
    for verdicts, names in rows:
        statuses = [Status.from_verdict(verdict) for verdict in re.findall("`(.*?)`", verdicts)]
        assert [status.name for status in statuses] == re.findall("`(.*?)`", names)
        documented.update(statuses)
    assert documented == set(Status) - {Status.OK}


def test_status_exists_on_an_estimate_pickled_without_it():
    stored = (
        b"ccopy_reg\n_reconstructor\n(cpacklab_jax.stats.estimate\nEstimate\nc__builtin__\nobject\n"
        b"NtR(dVmean\nF1.0\nsVstandard_error\nNsVinterval\nNsVtau\nF2.0\nsVess\nF3.0\nsVrhat\nF1.0\n"
        b"sVverdict\nVdrifting: the start still shows, so lengthen the burn-in\nsb."
    )
    assert pickle.loads(stored).status is Status.DRIFTING


def test_status_rejects_an_unknown_prefix():
    with pytest.raises(ValueError, match="'okay' is not a valid Status"):
        Status.from_verdict("okay: no such verdict")
