"""What every subject must do. Each is made anew for each step, as it is in each job."""

import pkgutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.conftest import ROOT
from tests.tuner.subject import powers
from tuner.backends import traits_of
from tuner.core.plain import from_plain, to_plain
from tuner.data.accuracy.gate import make_gate
from tuner.settings import Settings
from tuner.subject.kinds import KINDS
from tuner.subject.protocol import Preparation, Workspace


def write_projection(path):
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 64]) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "project")
    graph = helper.make_graph([node], "projection", [x], [y], [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def model(folder):
    rule = {"accuracy_threshold": 0.1, "accuracy_confidence": 0}
    return {"model": write_projection(folder / "m.onnx"), "tune_precision": True, **rule}


def existing_engine(folder):
    return {"model": write_projection(folder / "m.onnx"), "load_engine": folder / "m.onnx"}


CASES = {
    "model": model,
    "workload": lambda folder: {"workload": "knapsack", "size": "small"},
    "existing engine": existing_engine,
    "recording": lambda folder: {"recording": ROOT / "tests/fixtures/recording-v1/calls", "tune_precision": True},
    "third kind": lambda folder: {"workload": "powers"},
}


@dataclass
class Case:
    settings: Settings
    folder: Path
    preparation: Preparation = None

    @property
    def kind(self):
        return next(kind for kind in (powers.KIND, *KINDS) if kind.named_in(self.settings))

    def subject(self):
        workspace = Workspace(self.folder / "prepared", self.new_folder(), print, print)
        backend = traits_of(self.settings.backend).open(self.settings)
        return pkgutil.resolve_name(self.kind.factory)(self.settings, backend, workspace)

    def new_folder(self):
        return Path(mkdtemp(dir=self.folder))

    def build(self, route):
        return self.subject().build(route, self.preparation.plan, self.new_folder())


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subject")
    (folder / "prepared").mkdir()
    case = Case(Settings(backend="onnxruntime", **CASES[request.param](folder)), folder)
    case.preparation = case.subject().prepare(())
    return case


def test_every_kind_has_a_case(tmp_path):
    covered = {Case(Settings(**settings(tmp_path)), tmp_path).kind for settings in CASES.values()}
    assert covered >= set(KINDS)


def test_what_is_prepared_travels_as_plain_data(case):
    plain = to_plain(case.preparation)
    assert to_plain(from_plain(plain, Preparation)) == plain


def test_it_has_the_knobs_that_it_searches_and_samples_to_time(case):
    knobs, plan = case.preparation.knob_list, case.preparation.plan
    assert set(knobs.searched) <= set(knobs.parse())
    assert sum(share for _, share in plan.mix) == pytest.approx(1)
    assert all(sample < len(plan.samples) for sample, _ in plan.mix)


def test_the_default_route_has_valid_graphs(case):
    graphs = case.subject().graphs({}, case.new_folder())
    assert graphs
    for graph in graphs:
        onnx.checker.check_model(graph)


def test_the_default_engine_passes_and_wrong_outputs_do_not(case):
    subject, plan = case.subject(), case.preparation.plan
    gate = make_gate(case.settings, None, reduced_precision=False)
    with closing(subject.load(case.build({}).engine)) as engine:

        def wrong(inputs):
            return {name: np.flip(output) + 1 for name, output in engine.run(inputs).items()}

        subject.check_runs(plan, engine.run)
        assert gate.passes(subject.check(plan, engine.run, None).overall)
        assert not gate.passes(subject.check(plan, wrong, engine.run).overall)


def test_an_engine_is_timed_and_profiled_on_its_inputs(case):
    subject, plan, built = case.subject(), case.preparation.plan, case.build({})
    with closing(subject.load(built.engine)) as engine:
        times = engine.time(subject.inputs(plan.timed), 3)
    assert len(times) == 3 and min(times) > 0
    assert subject.layers(built.engine, plan, 2)
    shares = subject.time_shares(built.engine, plan)
    assert not shares or sum(shares.values()) == pytest.approx(1, abs=1e-3)


def test_a_route_gives_one_identity_and_its_own_knobs_another(case):
    assert case.build({}).identity == case.build({}).identity
    knobs = case.preparation.knob_list.parse()
    own = [knob for name, knob in knobs.items() if name.startswith(("-precision:", "-workload:"))]
    assert bool(own) != bool(case.settings.load_engine)
    for knob in own[:1]:
        other = next(value for value in knob.values if value != knob.default)
        assert case.build({knob.name: other}).identity != case.build({}).identity
