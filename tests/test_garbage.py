import gc

import pytest

from relayq.garbage import fewer_collections


@pytest.mark.parametrize(("before", "during"), [(700, 20_000), (0, 0), (50_000, 50_000)])
def test_the_collectors_threshold_is_only_raised_and_then_restored(before, during):
    own = gc.get_threshold()
    gc.set_threshold(before)
    try:
        with fewer_collections():
            with pytest.raises(KeyError), fewer_collections():
                raise KeyError
            assert gc.get_threshold() == (during, *own[1:])
        assert gc.get_threshold() == (before, *own[1:])
    finally:
        gc.set_threshold(*own)
