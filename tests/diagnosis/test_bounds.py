"""An index that is out of range must be refused before it reaches a GPU, and any other must go through."""

import pytest
import torch

from llava_trt.diagnosis.explain.bounds import CheckedIndices, OutOfRange

HAS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
OPERATIONS = {
    "rows": lambda table, at: table[at],
    "columns": lambda table, at: table[:, at],
    "after a mask": lambda table, at: table[None][torch.ones(1, 3, dtype=torch.bool, device=at.device), at],
    "assignment": lambda table, at: table.index_put_((at,), table[0, 0].clone()),
    "embedding": lambda table, at: torch.nn.functional.embedding(at, table),
    "index_select": lambda table, at: table.index_select(1, at),
    "index_add": lambda table, at: table.index_add_(0, at, table[:1].clone()),
    "gather": lambda table, at: table.gather(-1, at[None]),
    "scatter": lambda table, at: table.scatter(0, at[None], 7.0),
    "masked_scatter": lambda table, at: table.masked_scatter(table < at, table.new_ones(2)),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, HAS_GPU])])
@pytest.mark.parametrize("name", OPERATIONS)
def test_exactly_what_the_cpu_refuses_is_refused_first(name, device):
    def outcome(at, device, refusal):
        try:
            table = torch.arange(12.0, device=device).view(3, 4)
            return OPERATIONS[name](table, torch.tensor([at], device=device)).tolist()
        except refusal:
            return None

    expected = [outcome(at, "cpu", (IndexError, RuntimeError)) for at in range(-6, 6)]
    with CheckedIndices():
        assert [outcome(at, device, OutOfRange) for at in range(-6, 6)] == expected
    assert 0 < expected.count(None) < len(expected)
