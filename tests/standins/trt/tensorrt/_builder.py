"""The builder. A plan is a line of magic, a line of JSON that records the build, and the ONNX model."""

import ctypes
import json
import os
import resource
import secrets
import signal
import time
from importlib import resources

from simulated_gpu import DEVICE

from tensorrt import _enums as enums
from tensorrt._base import Bound, IPluginRegistry, operator_of, start
from tensorrt._network import INetworkDefinition

MAGIC = b"ftrt stand-in"
_CACHE_MAGIC = b"stand-in timing cache\n"
# Published sweeps saw these change which of the library's kernels wins.
TACTIC_TOKENS = ("-tactic:splitk=off", "-cask:fp16_acc=off")
# What the real compiler does with these is held in test_real_layers.py.
SPLITS_REDUCTIONS = "-kgen:fuse_reduction=off"
RENAMES_CODE = "-kgen:vectorization=off"
LENGTHENS_CODE = "-kgen:sigmoid_approx=off"
_CHANGE_KERNELS = (*TACTIC_TOKENS, SPLITS_REDUCTIONS, RENAMES_CODE, LENGTHENS_CODE)
_SHARE_OF_A_KNOB = 0.25


def _database():
    database = json.loads(resources.files("tuner.backends.trt").joinpath("knobs-11.3.json").read_text())
    wanted = DEVICE.scenario.knobs
    options = [option for option in database["tuner_options"] if wanted is None or option["option"] in wanted]
    return {"tuner_version": "stand-in", "tuner_options": options}


class IOptimizationProfile(Bound):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        if not len(min) == len(opt) == len(max):
            raise RuntimeError("Shape provided for opt is inconsistent with other shapes.")
        self._shapes[input] = [list(min), list(opt), list(max)]

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = [list(min), list(opt), list(max)]


class ITimingCache(Bound):
    def __init__(self, device, entries, luck=0):
        self._device, self._entries, self._luck = device, set(entries), luck

    def combine(self, input_cache, ignore_mismatch):
        if input_cache._device != self._device and not ignore_mismatch:
            return False
        self._entries |= input_cache._entries
        return True

    def serialize(self):
        return memoryview(_CACHE_MAGIC + json.dumps([self._device, sorted(self._entries), self._luck]).encode())


class IBuilderConfig(Bound):
    DLA_core = -1
    avg_timing_iterations = 1
    builder_optimization_level = 3
    default_device_type = enums.DeviceType.GPU
    hardware_compatibility_level = enums.HardwareCompatibilityLevel.NONE
    l2_limit_for_tiling = 0
    max_aux_streams = -1
    max_num_tactics = -1
    plugins_to_serialize = []  # noqa: RUF012
    profiling_verbosity = enums.ProfilingVerbosity.LAYER_NAMES_ONLY
    runtime_platform = enums.RuntimePlatform.SAME_AS_BUILD
    tiling_optimization_level = enums.TilingOptimizationLevel.NONE
    flags = property(lambda self: sum(1 << int(enums.BuilderFlag[name]) for name in self._flags))
    num_optimization_profiles = property(lambda self: len(self._profiles))

    def __init__(self, logger):
        self._logger, self._route, self._profiles, self._pools = logger, "", [], {}
        self._flags, self._sources, self._cache = {"TF32"}, 3, None
        self._previews = {}

    def _check_has_routes(self):
        if DEVICE.scenario.routes == "missing":
            raise AttributeError("'IBuilderConfig' object has no such attribute")

    @property
    def all_build_routes(self):
        self._check_has_routes()
        return json.dumps(_database()) if DEVICE.scenario.routes == "listed" else ""

    @property
    def build_route(self):
        self._check_has_routes()
        return self._route

    @build_route.setter
    def build_route(self, text):
        self._route = text if DEVICE.scenario.routes == "listed" else ""

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def get_flag(self, flag):
        return flag.name in self._flags

    def set_memory_pool_limit(self, pool, pool_size):
        self._pools[pool.name] = pool_size

    def set_preview_feature(self, feature, enable):
        self._previews[feature.name] = enable

    def get_tactic_sources(self):
        return self._sources

    def set_tactic_sources(self, tactic_sources):
        self._sources = tactic_sources
        return True

    def add_optimization_profile(self, profile):
        for name, bounds in (profile._shapes | profile._values).items():
            if not all(least <= best <= most for least, best, most in zip(*bounds, strict=True)):
                return self._error(f"Invalid optimization profiles for input tensors {name}: MIN<=OPT<=MAX", -1)
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        data = bytes(serialized_timing_cache)
        if data.startswith(_CACHE_MAGIC):
            return ITimingCache(*json.loads(data.removeprefix(_CACHE_MAGIC)))
        if data:
            self._error("Serialization assertion magicTagRead == kMAGIC_TAG failed")
        return ITimingCache(DEVICE.scenario.model, [])

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._device != DEVICE.scenario.model and not ignore_mismatch:
            return self._error("Timing cache header mismatch", False)
        self._cache = cache
        return True


class Builder(Bound):
    _compiles_late = False

    def __init__(self, logger):
        self._logger = start(logger, DEVICE.scenario.builder_starts)
        self._registry = IPluginRegistry(logger)

    def get_plugin_registry(self):
        return self._registry

    def create_network(self, flags=0):
        return INetworkDefinition(self._registry)

    def create_builder_config(self):
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        assert network._parser_is_alive, "the parser owned the weights, and it has been freed"
        if problem := _find_problem(network, config):
            return self._error(f"IBuilder::buildSerializedNetwork: Error Code 4: API Usage Error ({problem})")
        if config._route and DEVICE.scenario.echoes_route:
            self._logger.log(enums.Severity.INFO, f"[TuningBuildRoute] Using build route: {config._route}")
        tokens = _kernel_tokens(config)
        cached = config._cache._entries if config._cache else set()
        native = [token for token in tokens if not token.startswith("-builder:")]
        misses = [token for token in native if not any(token in route.split() for route in cached)]
        if "ERROR_ON_TIMING_CACHE_MISS" in config._flags and (misses or not cached):
            return self._error("Error Code 4: Internal Error (Timing cache miss)")
        hides = DEVICE.scenario.cache_hides if cached else "nothing"
        if hides == "everything":
            tokens = []
        elif hides == "tactics":
            tokens = [token for token in tokens if token not in TACTIC_TOKENS]
        luck = _luck(config, is_timed=hides == "nothing" and config._route not in cached)
        _take_time(network, config, bool(cached), len(misses))
        effects = [DEVICE.scenario.effects.get(token, {}) for token in tokens]
        for effect in effects:
            if "crash" in effect:
                os.write(2, effect["crash"].encode() + b"\n")
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.kill(os.getpid(), signal.SIGSEGV)
            if "fail" in effect:
                return self._error(effect["fail"])
        header = {
            "name": network.name,
            "inputs": network._inputs,
            "outputs": network._outputs,
            "plugins": network._plugins,
            "stored_plugins": [operator_of(path) for path in config.plugins_to_serialize],
            "profiles": [profile._shapes | profile._values for profile in config._profiles],
            "nodes": network._nodes,
            "aliases": network._aliases,
            "kernels": sorted(tokens),
            "listed": [token for token in sorted(tokens) if _is_listed(token)],
            "luck": luck,
            "build": "" if self._compiles_late else secrets.token_hex(4),
            "route": config._route,
            "effects": effects,
            "flags": sorted(config._flags),
            "pools": config._pools,
            "tactic_sources": config._sources,
            "settings": config._settings(),
            "previews": config._previews,
            "parser_flags": sorted(network._parser_flags),
            "debugged": network._debugged,
            "decomposable": [attention.name for attention in network._attentions.values() if attention.decomposable],
            "cached_timings": sorted(config._cache._entries) if config._cache else [],
            "device": DEVICE.current,
            "compiles_late": self._compiles_late,
            "size": len(network._model),
        }
        if config._cache:
            config._cache._entries.add(config._route)
        # A plan's size follows its kernels, and not the length of this record.
        record = json.dumps(header).encode()
        padding = -len(record) % 32768 + (464 if LENGTHENS_CODE in tokens else 0)
        return memoryview(b"\n".join([MAGIC, record + b" " * padding, network._model]))


def _is_listed(token):
    """Whether a test gave it an effect that the inspector shows."""
    return token in DEVICE.scenario.effects and not DEVICE.scenario.effects[token].get("unlisted")


def _luck(config, is_timed):
    """A cache repeats the outcome of the first timing that it took in."""
    cache = config._cache
    if cache and not is_timed:
        return cache._luck
    luck = 0
    if DEVICE.scenario.luck and DEVICE.scenario.luck > DEVICE.random.random():
        luck = DEVICE.random.getrandbits(32)
    if cache and not cache._entries:
        cache._luck = luck
    return luck


def _kernel_tokens(config):
    tokens = _obeyed_tokens(config) if DEVICE.scenario.obeys_route else []
    return [token for token in tokens if token in DEVICE.scenario.effects or token in _CHANGE_KERNELS]


def _take_time(network, config, has_cache, misses):
    """Each knob that changes kernels has a quarter of them timed again. Level 0 ignores the cache."""
    scenario, level = DEVICE.scenario, config.builder_optimization_level
    untimed = min(1, misses * _SHARE_OF_A_KNOB) if has_cache and level else 1
    seconds = scenario.build_seconds.get(str(level), 0) * (1 - (1 - scenario.cached_share) * (1 - untimed))
    if seconds:
        monotonic = time.monotonic
        time.monotonic = lambda: monotonic() + seconds
    if scenario.build_log:
        line = {"node": network._nodes[0][0], "level": level, "route": config._route, "seconds": seconds}
        with open(scenario.build_log, "a") as file:
            print(json.dumps(line | {"has_cache": has_cache}), file=file)


def _find_problem(network, config):
    if not network._outputs:
        return "Network must have at least one output"
    for tensor in network._inputs:
        if tensor["is_shape"] or -1 in tensor["shape"]:
            if not config._profiles:
                return "Network has dynamic or shape inputs, but no optimization profile has been defined."
            if any(tensor["name"] not in (p._values if tensor["is_shape"] else p._shapes) for p in config._profiles):
                return f"{tensor['name']}: dynamic input is missing dimensions or values in a profile"
    names = [option["option"] for option in _database()["tuner_options"]]
    for token in config._route.split():
        if not token.startswith("-") or "=" not in token:
            return f"Build route token '{token}' must match format -name=value"
        if token.partition("=")[0] not in names:
            return f"Build route knob '{token.partition('=')[0]}' is not a valid knob"
    return None


def _obeyed_tokens(config):
    """A bad value is dropped, and only the compiler's raw output says so."""
    allowed = {option["option"]: option["allowed_values"].partition("=")[2] for option in _database()["tuner_options"]}
    tokens = [f"-builder:optimization_level={config.builder_optimization_level}"]
    for token in [*os.environ.get("__LUNOWUD", "").split(), *config._route.split()]:
        name, _, value = token.partition("=")
        values = allowed.get(name, "")
        is_valid = value in values.strip("[]").split("|") or (value.isdigit() and values.endswith(("int", "...]")))
        descriptor = DEVICE.scenario.effects.get(token, {}).get("ignored", None if is_valid else 1)
        complaint = f'{token} invalid compilation option, ignored (invalid value "{value}")\n'.encode()
        if descriptor and not DEVICE.scenario.complains_of_values:
            continue
        if descriptor == 1:
            # As the real compiler does: through C's buffer for standard output, which nothing flushes.
            ctypes.CDLL(None).printf(b"%s", complaint)
        elif descriptor == 2:
            os.write(2, complaint * 100)
        else:
            tokens.append(token)
    return tokens
