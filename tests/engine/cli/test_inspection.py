"""`engine inspect`."""

import onnx

from engine.tools.node_names import node_list
from tests import cuda_emulator
from tests.engine.samples import counter, normal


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


def test_the_plan_for_a_model_that_overflows_needs_no_gpu(cli, write_model):
    weights = {"table": normal(4000, 128)} | {f"w{n}": normal(128, 128, seed=n) for n in range(32)}
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(32))
    write_model(f"g (int64[N] ids) => (x32) {{ x0 = Gather(table, ids) {body} }}", weights)
    command = "inspect model.onnx --device cuda --arch sm_90 --max-shape N=200 --threads 1"
    with cuda_emulator.install(devices=0):
        whole = cli(f"{command} --memory-limit 1MiB").out
        report = cli.json(f"{command} --memory-limit 1MiB --overflow cpu")
        text = cli(f"{command} --memory-limit 1MiB --overflow cpu").out
        refusal = cli.error(f"{command} --memory-limit 1MiB --overflow cuda:1")
    assert "does not fit" in whole and "does not fit" not in text
    assert "there is 1.0 MiB on cuda:0, 1.0 MiB on cuda:1" in refusal
    gpu, host = report["memory"]
    kinds = ("weights", "cache", "tensors", "block", "graphs")
    assert sum(gpu[kind] for kind in kinds) == gpu["peak"] <= gpu["budget"] == 1 << 20
    assert gpu["weights"] + host["weights"] == sum(each.nbytes for each in weights.values())
    table, sent = report["overflowed"]
    assert (table["run_on"], table["bytes"], table["nodes"]) == ("cpu", 4000 * 512, ["x0"])
    assert sent["run_on"] == "cuda:0" and sent["bytes"] == len(report["sent"]) << 16
    assert [(each["name"], each["to"]) for each in report["transfers"]] == [("x0", "cuda:0")]
    assert "memory, for ids 200" in text and "weights sent from the host in each run" in text
