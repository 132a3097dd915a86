"""The private PyTorch names in `minigrad.bench.private` exist and behave as the benchmarks assume."""

from torch._inductor import config

from minigrad.bench import private


def test_precompilation_overrides_and_restores_the_inductor_config():
    initial = config.autotune_local_cache, config.compile_threads
    with private.configure_inductor_for_precompilation():
        assert (config.autotune_local_cache, config.compile_threads) == (False, 1)
    assert (config.autotune_local_cache, config.compile_threads) == initial
