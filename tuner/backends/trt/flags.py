"""What the TensorRT back ends read of the settings. The flags themselves are in `tuner.settings`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TensorRtOptions:
    """How engines are built, loaded and timed."""

    model: Path | None
    load_engine: Path | None
    max_trials: int | None
    tuning_time_out: float | None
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
    avg_timing: int | None
    max_tactics: int | None
    tiling_optimization_level: int | None
    l2_limit_for_tiling: int | None
    profiling_verbosity: str | None
    no_builder_cache: bool
    no_compilation_cache: bool
    error_on_timing_cache_miss: bool
    input_io_formats: str | None
    output_io_formats: str | None
    direct_io: bool
    preview: str | None
    runtime_platform: str | None
    exclude_lean_runtime: bool
    ignore_parsed_plugin_libs: bool
    strip_weights: bool
    strip_all_weights: bool
    allow_weight_streaming: bool
    plugin_instance_norm: bool
    enable_plugin_override: bool
    decomposable_attentions: str | None
    distributive_independence: bool
    monitor_memory: bool
    mark_debug: str | None
    mark_unfused_tensors_as_debug_tensors: bool
    lean_dll_path: Path | None
    tempdir: Path | None
    tempfile_controls: str | None
    weight_streaming_budget: str | None
    allocation_strategy: str | None
    persistent_cache_ratio: float | None
    use_managed_memory: bool

    @property
    def strips_weights(self) -> bool:
        return self.strip_weights or self.strip_all_weights
