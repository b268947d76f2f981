import node_tests
import pytest

from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.targets.coreml.lowerings import LOWERINGS, Lowering
from normfold.converter.targets.coreml.ops.elementwise import binary


def test_no_onnx_node_test_is_wrong_and_the_page_gives_the_counts():
    # One test, so that parallel workers do not each spend seconds collecting ONNX's cases.
    wrong = {
        name: verdict.detail
        for op in node_tests.CLAIMED
        for name, verdict in node_tests.verdicts(op).items()
        if verdict.kind == "wrong"
    }
    assert wrong == {}
    for op in node_tests.CLAIMED:
        kinds = {verdict.kind for verdict in node_tests.verdicts(op).values()}
        assert not kinds or "passed" in kinds, f"{op} is claimed, but all its cases are refused"
    assert node_tests.PAGE.read_text("utf-8") == node_tests.page(), (
        "run `uv run python tests/support/node_tests.py`"
    )


@pytest.mark.parametrize("minimum_os", ["iOS15", "iOS18"])
def test_ops_that_changed_between_os_versions_are_never_wrong(minimum_os):
    options = CoreMLOptions(minimum_os=minimum_os)
    changed = "Gather GatherND ScatterND ScatterElements Reshape TopK GridSample LSTM Resize Log"
    kinds = {
        case.name: node_tests.judge(case, options).kind
        for op in changed.split()
        for case in node_tests.cases_by_op()[op][:8]
    }
    assert [name for name, kind in kinds.items() if kind == "wrong"] == []
    assert list(kinds.values()).count("passed") > 0.8 * len(kinds)


def test_the_sweep_notices_a_wrong_lowering(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Sub", Lowering(binary("add")))
    case = next(case for case in node_tests.cases_by_op()["Sub"] if case.name == "test_sub")
    assert node_tests.judge(case).kind == "wrong"
