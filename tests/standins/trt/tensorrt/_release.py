"""Taking from the stand-in what TensorRT 10.3 does not have, while the scenario names that release."""

import enum

from simulated_gpu import DEVICE

from tensorrt._enums import _enum

NOT_IN_10_3 = {
    "": ("EngineStat", "IAttention", "IAttentionInputLayer", "IRuntimeConfig", "TilingOptimizationLevel"),
    "BuilderFlag": ("DISTRIBUTIVE_INDEPENDENCE", "MONITOR_MEMORY"),
    "DataType": ("FP4",),
    "HardwareCompatibilityLevel": ("SAME_COMPUTE_CAPABILITY",),
    "IBuilderConfig": (
        "all_build_routes",
        "build_route",
        "l2_limit_for_tiling",
        "max_num_tactics",
        "tiling_optimization_level",
    ),
    "ICudaEngine": ("create_runtime_config", "get_aliased_input_tensor", "get_engine_stat"),
    "INetworkDefinition": ("mark_unfused_tensors_as_debug_tensors",),
    "LayerType": ("ATTENTION_INPUT",),
    "OnnxParserFlag": ("ENABLE_PLUGIN_OVERRIDE",),
    "PreviewFeature": ("RUNTIME_ACTIVATION_RESIZE_10_10",),
}


def follow_scenario(module):
    """`module` holds the stand-in's public names."""
    whole, members = dict(module), []
    for owner, names in NOT_IN_10_3.items():
        if owner and not isinstance(whole[owner], enum.EnumMeta):
            members += [(whole[owner], name, vars(whole[owner])[name]) for name in names]

    def update():
        module.update(whole, __version__=DEVICE.scenario.release)
        for owner, name, member in members:
            setattr(owner, name, member)
        if not DEVICE.scenario.release.startswith("10."):
            return
        for owner, name, _ in members:
            delattr(owner, name)
        for name in NOT_IN_10_3[""]:
            del module[name]
        for owner, names in NOT_IN_10_3.items():
            if isinstance(whole.get(owner), enum.EnumMeta):
                module[owner] = _enum(
                    owner, **{each.name: each.value for each in whole[owner] if each.name not in names}
                )
        module["TacticSource"] = _enum(
            "TacticSource", CUBLAS=0, CUBLAS_LT=1, CUDNN=2, EDGE_MASK_CONVOLUTIONS=3, JIT_CONVOLUTIONS=4
        )

    DEVICE.listeners.append(update)
    update()
