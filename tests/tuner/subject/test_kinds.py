"""One declaration adds a kind of subject."""

import json

from tests.standins.rig import QUICK
from tests.tuner.subject import powers
from tuner.subject import kinds


def test_a_third_kind_is_swept_after_one_declaration(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kinds, "KINDS", [powers.KIND, *kinds.KINDS])
    routes = f"--tuneBuildRoutes={powers.METHOD}=*"
    ran = cli("run", "--workload=powers", "--backend=onnxruntime", routes, "--saveEngine=best.onnx", *QUICK)
    assert ran.code == 0, ran.err
    rows = [json.loads(line) for line in (tmp_path / "powers.tuning.jsonl").read_text().splitlines()]
    statuses = {row["build_route"]: row["status"] for row in rows if row["kind"] == "trial"}
    assert len(statuses) == 3
    assert [route for route, status in statuses.items() if status != "ok"] == [f"{powers.METHOD}=wrong"]
    assert (tmp_path / "best.onnx").is_file()
