"""What the TensorRT back ends read of the settings. The flags themselves are in `tuner.settings`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TensorRtOptions:
    """How engines are built, loaded and timed."""

    device: int | None
    use_profile: int
    mem_pool_size: str | None
    builder_optimization_level: int | None
    no_tf32: bool
    max_aux_streams: int | None
    sparsity: str | None
    timing_cache_file: Path | None
    tactic_sources: str | None
    hardware_compatibility_level: str | None
    version_compatible: bool
    refit: bool
    static_plugins: tuple[Path, ...]
    dynamic_plugins: tuple[Path, ...]
    plugins_to_serialize: tuple[Path, ...]
    no_cuda_graph: bool
    no_spin_wait: bool
    include_data_transfers: bool
