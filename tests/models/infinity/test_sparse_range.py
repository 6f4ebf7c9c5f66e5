"""Local attention on some tokens, against plain attention under the mask that it stands for."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ponderweaver.kernels.attention import torch_attention
from ponderweaver.models.infinity.scale_range import ScaleRange
from ponderweaver.models.infinity.schedule import RATIOS, Schedule
from ponderweaver.models.infinity.sparse_range import TILES, SparseRange, TokenPlaces

CPU = torch.device("cpu")


def sparse_ranges(schedule, counts):
    """Yield the last scales' ranges, each on random tokens, and the places of the cache."""
    places, first = TokenPlaces(schedule, CPU), len(schedule) - len(counts)
    start = schedule.starts[first]
    for scale, count in enumerate(counts, first):
        whole = ScaleRange(schedule, range(scale, scale + 1), 8, CPU, False)
        span = SparseRange(whole, torch.randperm(schedule.sizes[scale])[:count], start, places)
        start = span.tokens.stop
        yield span, places


@settings(max_examples=12)
@given(st.sampled_from(list(RATIOS)), st.integers(1, 12), st.integers(1, 3), st.booleans())
def test_tiles_equal_masked_attention(ratio, per_tile, batch, shared):
    schedule = Schedule.nearest(ratio, "0.06M")
    *_, (span, places) = sparse_ranges(schedule, [TILES * per_tile] * 2)
    query = torch.randn(batch, 2, TILES * per_tile, 8)
    kv = torch.randn(2, 1 if shared else batch, 2, schedule.starts[-1], 8)
    own = {
        span.attend: torch.arange(span.tokens.start, span.tokens.stop),
        span.attend_condition: span.index,
    }
    for pattern, tokens in own.items():
        seen = torch.zeros(TILES, schedule.starts[-1], dtype=torch.bool).scatter(
            1, pattern.keys, True
        )
        seen = seen.repeat_interleave(per_tile, 0)
        assert seen[:, : places.coarse].all() and seen.gather(1, tokens[:, None]).all()
        assert not seen[:, pattern.count :].any() and seen.sum(1).max() < 0.5 * pattern.count
        expected = torch_attention(query, *kv.expand(-1, batch, -1, -1, -1), seen)
        torch.testing.assert_close(pattern(torch_attention, query, kv), expected)


def test_at_real_size_a_query_reads_its_neighbours_and_nothing_far():
    schedule = Schedule.nearest(1, "1M")
    *_, (span, places) = sparse_ranges(schedule, [621, 648, 693, 828])
    for pattern, tokens in ((span.attend, places.cached), (span.attend_condition, slice(None))):
        centres = places.centres[tokens][: pattern.count]
        for queries, keys in zip(span.index.view(TILES, -1), pattern.keys, strict=True):
            distance = torch.cdist(places.centres[queries], centres, p=torch.inf).amin(0)
            seen = torch.zeros(pattern.count, dtype=torch.bool).index_fill(0, keys, True)
            assert seen[distance < 2 / 64].all()
            assert distance[seen][places.coarse :].max() < 0.6


def test_tokens_keep_their_own_positions():
    schedule = Schedule.nearest(0.5, "0.06M")
    ((span, _),) = sparse_ranges(schedule, [2 * TILES])
    whole = ScaleRange(schedule, range(7), 8, CPU, False)
    assert torch.equal(span.freqs_cis, whole.freqs_cis[span.index])
    assert torch.equal(span.levels, whole.levels[span.index])
