"""`engine inspect`."""

import onnx

from engine.tools.node_names import node_list
from tests.engine.samples import counter


def test_the_fused_graph_speaks_in_the_models_names(cli):
    report = cli.json("inspect dense.onnx")
    ((step,),) = (segment["steps"] for segment in report["segments"])
    assert (step["kind"], step["nodes"]) == ("matmul", ["p", "s", "y"])
    assert (step["reads"], step["writes"]) == (["in0", "'w'", "'b'"], ["out0"])
    assert report["functions"][0]["inputs"][0]["name"] == "x"
    text = cli("inspect dense.onnx").out
    assert f"out0 = matmul {step['kernel']}(in0, 'w', 'b')" in text
    assert "'x': float32[N, 24] on cpu" in text


def test_a_kernels_code_by_its_name_or_a_nodes(cli, device):
    command = f"inspect dense.onnx --device {device}"
    (found,) = cli.json(f"{command} --kernel s")
    assert found["device"] == device and len(found["source"].splitlines()) > 5
    assert cli(f"{command} --kernel {found['kernel']}").out.split() == found["source"].split()
    assert "unknown kernel or node 'nothing'" in cli.error(f"{command} --kernel nothing")


def test_placement_and_transfers(cli, gpu):
    command = f"inspect encoder.onnx --device {gpu} --place table=cpu --place ids=cpu"
    report = cli.json(command)
    placement = {each["device"]: each for each in report["placement"]}
    assert "ids" in placement["cpu"]["inputs"]
    assert placement["cpu"]["constant_bytes"] >= 9000 * 32 * 4 > placement[gpu]["constant_bytes"]
    assert placement["cpu"]["launches"] and placement[gpu]["launches"]
    (transfer,) = report["transfers"]
    assert (transfer["from"], transfer["to"]) == ("cpu", gpu)
    assert "128" in transfer["bytes"] and "batch" in transfer["bytes"]
    assert transfer["reason"] in cli(command).out


def test_the_other_formats_of_a_saved_file(cli):
    onnx.save(counter(), "counter.onnx")
    cli("compile counter.onnx -o counter.engine")
    assert "jump to" in cli("inspect counter.engine").out
    assert "RunSegment" in cli("inspect counter.engine --format bytecode").out
    assert '"trips"' in cli("inspect counter.engine --format c").out
    assert (
        cli("inspect counter.engine --format json").out == cli("inspect counter.engine --json").out
    )
    cli("inspect counter.engine --format c --json", status=2)


def test_a_model_with_no_code_before_its_first_call(cli, write_model):
    write_model("g (float[2,3] x, int64[N] shape) => (float[] y) { y = Reshape(x, shape) }")
    assert "only after a call" in cli("inspect model.onnx").out
    assert "only after a call" in cli.error("inspect model.onnx --format bytecode")
    assert cli.json("compile model.onnx")["complete"] is False


def test_merged_nodes_are_found_by_their_own_names(cli):
    sources = [cli.json(f"inspect encoder.onnx --kernel {node}") for node in ("q1", "v1")]
    assert sources[0] == sources[1]
    assert node_list(["/a/b/q + /a/b/k", "/a/bc"]) == "/a/{b/q, b/k, bc}"
    assert node_list(["/a/x", "/b", "c"], most=2) == "/a/x, /b and 1 more"
