"""`shard_batch` gives what one collator would have made of all rows."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from tests.compare import assert_close
from tests.loops import Devices, snapshot
from tests.ranks import on_ranks

PAD = 9


def collated(lengths, side="right"):
    """A text's tokens depend only on its length."""
    lengths = torch.tensor(lengths, dtype=torch.int64)[:, None]
    width = lengths.max() if len(lengths) else 0
    places = torch.arange(width) - (width - lengths) * (side == "left")
    mask = (places >= 0) & (places < lengths)
    ids = (places + 10 * lengths).masked_fill(~mask, PAD)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


@on_ranks(2)
@pytest.mark.parametrize("side", ["right", "left"])
def test_lengths_and_rows_may_differ(mesh, side):
    # In the second no row is padded, so only the earlier batch shows the token and the side.
    for by_rank in ([[2, 3], [5, 5]], [[2], [4]], [[4], [2, 3]], [[2, 3, 4], [5]], [[], [2, 3]], [[3], []]):
        for absent in (collated([]), None):
            own = by_rank[dist.get_rank()]
            joined = spmd.shard_batch(collated(own, side) if own else absent, mesh)
            assert_close(snapshot(joined), collated([*by_rank[0], *by_rank[1]], side), 0)


@on_ranks(2, 2)
@pytest.mark.parametrize("layout", [None, {"tp": Shard(0)}])
def test_rows_change_ranks_on_two_dimensions(mesh, layout):
    by_shard = [[2, 3], [], [4], [5, 2]] if layout is None else [[2], [4, 5, 3, 2]]
    own = by_shard[dist.get_rank() if layout is None else mesh.get_local_rank("tp")]
    expected = collated([length for each in by_shard for length in each])
    assert_close(snapshot(spmd.shard_batch(collated(own), mesh, layout)), expected, 0)


@on_ranks(2)
def test_what_is_not_known_is_asked_for(mesh):
    length = 2 + dist.get_rank()
    text, weights = collated([length]), torch.ones(1, length)
    classified = text | {"labels": torch.zeros(1)}
    for batch, message in [
        (text | {"weights": weights}, r"pad batch\['weights'\] with\. Pass pad=\{'weights': value\}"),
        (classified, r"which token pads batch\['input_ids'\]"),
        ({"input_ids": text["input_ids"]}, "No attention_mask"),
        (text | {"cu_seq_lens_q": torch.tensor([0, length])}, "cannot be joined"),
        (collated([1, length], ["left", "right"][dist.get_rank()]), "on both sides"),
    ]:
        with pytest.raises(spmd.SpmdError, match=message):
            spmd.shard_batch(batch, mesh)
    joined = spmd.shard_batch(
        classified | {"weights": weights}, mesh, pad={"input_ids": 7, "weights": 0.5}, side="left"
    )
    assert joined["input_ids"].full_tensor()[0].tolist() == [7, 20, 21]
    assert joined["weights"].full_tensor()[0].tolist() == [0.5, 1, 1]


@on_ranks(2)
@pytest.mark.parametrize("first", [[[3, 4], [4, 2]], [[3, 4], [5, 2]]])
def test_changing_shapes_cost_two_graphs(mesh, first):
    def mean(batch):
        return (batch["input_ids"] * batch["attention_mask"]).sum(1).float().mean()

    compiled, before = Devices(mesh).compile(mean), counters["stats"]["unique_graphs"]
    for by_rank in (first, [[6, 2], [3, 3]], [[7, 2], [3, 3]], [[4], [2, 5]], [[2, 3, 2], []], [[2, 3, 8], [3, 4, 5]]):
        batch = spmd.shard_batch(collated(by_rank[dist.get_rank()]), mesh)
        assert_close(compiled(batch), mean(collated([*by_rank[0], *by_rank[1]])))
    assert counters["stats"]["unique_graphs"] - before == 2
