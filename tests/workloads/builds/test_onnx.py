"""ONNX files, against their torch model, each other, and themselves under other options."""

import numpy as np
import pytest
import torch
from torch import nn

import divergence
from tests.conftest import needs
from tests.support import builds, zoo

needs("onnx", "onnxruntime", "onnxscript")
import onnx
import onnxruntime
from onnxruntime import quantization

from divergence.report import advice
from divergence.sides.onnx import runtime

EXPORTERS = pytest.mark.parametrize("dynamo", [True, False])
EXACT = "cpu,cpu+int8=exact"  # on some processors, int8 products overflow otherwise


@pytest.fixture
def export(here):
    def save(model, x, name="model.onnx", dynamo=False):
        torch.onnx.export(model.eval(), (x,), name, dynamo=dynamo)
        return name

    return save


@EXPORTERS
@pytest.mark.parametrize("build", [zoo.cnn, builds.encoder])
def test_a_correct_export_is_rounding_going_forward(build, dynamo, export):
    result = divergence.compare(*build(), other=export(*build(), dynamo=dynamo))
    assert (result.verdict, result.header.backward) == ("rounding", False)
    assert any("no backward pass" in note for note in result.header.notes)


def test_an_export_in_float16_is_rounding(export):
    model, x = zoo.cnn()
    assert divergence.compare(*zoo.cnn(), other=export(model.half(), x.half())).verdict == "rounding"


@EXPORTERS
def test_an_option_that_the_exporter_drops_is_its_fault(dynamo, export):
    torch.manual_seed(0)
    pool = nn.AvgPool2d(2, divisor_override=3)
    model = zoo.chain(conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), pool=pool, head=nn.Conv2d(4, 2, 1))
    x = torch.randn(2, 3, 10, 10)
    (finding,) = divergence.compare(model, x, other=export(model, x, dynamo=dynamo)).findings
    assert (finding.layer, finding.stage) == ("pool", "the export") and "(AveragePool)" in finding.detail


@EXPORTERS
def test_a_fault_in_a_folded_batch_norm_is_placed(dynamo, export):
    model, x = zoo.cnn()
    model.second.norm.running_mean += 0.3
    other = export(builds.changed(model, second__norm=1.01), x, dynamo=dynamo)
    assert [finding.layer for finding in divergence.compare(model, x, other=other).findings] == [
        "second.norm"
    ]


@pytest.fixture
def faulty_optimiser(monkeypatch):
    """From the level `extended` on, a softplus becomes a ReLU."""
    real = runtime.session

    def session(model, side, level, **options):
        graph = onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)
        for node in graph.graph.node if level in ("extended", "all") else ():
            node.op_type = "Relu" if node.op_type == "Softplus" else node.op_type
        return real(graph.SerializeToString(), side, level, **options)

    monkeypatch.setattr(runtime, "session", session)


def test_a_fault_of_the_optimiser_is_told_from_one_of_the_export(export, faulty_optimiser):
    model, x = zoo.chain(a=nn.Linear(8, 8), act=nn.Softplus(), b=nn.Linear(8, 2)), torch.randn(4, 8)
    (finding,) = divergence.compare(model, x, other=export(model, x)).findings
    assert (finding.layer, finding.side, finding.stage) == ("act", 1, "ONNX Runtime's optimisation")
    assert [each.switch for each in finding.experiments if each.fixed] == ["optimise=basic", "optimise=off"]
    (finding,) = divergence.compare("model.onnx", devices="cpu+optimise=off,cpu").findings
    assert (finding.layer, finding.side) == ("act/Softplus", 1)


@pytest.mark.parametrize("draws", [False, True])
def test_the_outputs_are_those_of_the_graph_as_it_is_shipped(export, faulty_optimiser, draws):
    noise = zoo.Net(lambda self, x: x + torch.randn_like(x) / 100 if draws else x)
    name = export(zoo.chain(a=nn.Linear(8, 8), act=nn.Softplus(), noise=noise), torch.randn(4, 8))
    result = divergence.compare(name, devices="cpu+optimise=off,cpu")
    assert result.exit_status == 1 and result.outputs[0].difference.rel > 0.2


def test_two_files(export):
    model, x = zoo.cnn()
    np.save("x.npy", x.numpy())
    export(model, x, "traced.onnx"), export(model, x, "dynamo.onnx", dynamo=True)
    export(builds.changed(model, down=1.001), x, "wrong.onnx", dynamo=True)
    assert divergence.compare("traced.onnx", "x.npy", other="dynamo.onnx").exit_status == 0
    result = divergence.compare("traced.onnx", "x.npy", other="wrong.onnx")
    assert [finding.layer for finding in result.findings] == ["down/Conv"]


def test_optimisation_that_changes_bits_is_not_identical(export):
    assert divergence.compare(export(*zoo.cnn()), devices="cpu+optimise=off,cpu").verdict == "rounding"
    assert divergence.compare("model.onnx", devices="cpu,cpu+provider=cpu").verdict == "identical"


def with_external_weights(export, here):
    (here / "folder").mkdir()
    model = onnx.load(export(*zoo.cnn()))
    onnx.save(model, "folder/model.onnx", save_as_external_data=True, location="weights.bin")


def test_external_weights_are_read_from_beside_the_file(export, here, refused):
    with_external_weights(export, here)
    assert divergence.compare(*zoo.cnn(), other="folder/model.onnx").verdict == "rounding"
    (here / "folder/weights.bin").rename(here / "weights.bin")
    assert "Copy that file beside it" in refused("folder/model.onnx")


@pytest.mark.parametrize("way", ["link", "relative", "absolute"])
def test_external_weights_elsewhere_are_refused(way, export, here, refused):
    with_external_weights(export, here)
    (here / "folder/weights.bin").rename(here / "weights.bin")
    (here / "folder/weights.bin").symlink_to(here / "weights.bin")
    model = onnx.load("folder/model.onnx", load_external_data=False)
    location = {"link": "weights.bin", "relative": "../weights.bin", "absolute": str(here / "weights.bin")}[
        way
    ]
    for item in (item for tensor in model.graph.initializer for item in tensor.external_data):
        item.value = location if item.key == "location" else item.value
    (here / "folder/model.onnx").write_bytes(model.SerializeToString())
    assert "outside its folder" in refused("folder/model.onnx")


def test_bad_files_and_sides_are_refused(export, here, refused):
    model = onnx.load(export(*zoo.cnn()))
    assert "has no provider 'nothing'" in refused("model.onnx", devices="cpu,cpu+provider=nothing")
    assert "Drop --train" in refused("model.onnx", "--train")
    assert "in the shape 4,3,16,16" in refused("model.onnx", "--shape", "2,3,8,8")
    (here / "cut.onnx").write_bytes(model.SerializeToString()[:500])
    assert "cut short" in refused("cut.onnx")
    model.graph.node[-1].domain = "mine"
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    onnx.save(model, "custom.onnx")
    with pytest.raises(divergence.DivergenceError, match="No library of custom ops is loaded"):
        divergence.compare("custom.onnx", devices="cpu,cpu")


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (20, 1)])
def test_a_quantised_file_can_be_allowed_unless_a_layer_is_far_off(factor, status, export):
    model, x = builds.encoder()
    quantization.quantize_dynamic(export(builds.changed(model, blocks__1__up=factor), x), "int8.onnx")
    result = divergence.compare(model, x, other="int8.onnx", devices=EXACT, allow="precision")
    assert result.exit_status == status


def test_a_file_that_resizes_to_a_size_runs(export):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(size=(16, 16), mode="bilinear"), nn.Conv2d(4, 2, 1))
    x = torch.randn(2, 3, 8, 8)
    for dynamo in (True, False):
        assert divergence.compare(model, x, other=export(model, x, dynamo=dynamo)).exit_status == 0


@pytest.fixture
def with_an_outlier(export):
    """A float file whose middle layer has one large weight on an input that is always zero."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
    with torch.no_grad():
        model[0].weight[0], model[1].weight[0, 0] = 0, 3
    x = torch.randn(16, 32)
    np.save("x.npy", x.numpy())
    return export(model, x, "float.onnx")


def output_error(file, options=None):
    if options is None:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")
    sessions = [onnxruntime.InferenceSession(name, options) for name in ("float.onnx", file)]
    a, b = (each.run(None, {each.get_inputs()[0].name: np.load("x.npy")})[0] for each in sessions)
    return np.linalg.norm(a - b) / np.linalg.norm(a)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{onnx.load("float.onnx").graph.input[0].name: np.load("x.npy")}])

    def get_next(self):
        return next(self.batches, None)


def quantise(is_static, **options):
    if is_static:
        quantization.quantize_static("float.onnx", "int8.onnx", Calibration(), **options)
    else:
        quantization.quantize_dynamic("float.onnx", "int8.onnx", **options)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_quantised_file_is_ranked_and_the_nodes_to_exclude_help(with_an_outlier, is_static):
    quantise(is_static)
    result = divergence.compare("float.onnx", "x.npy", other="int8.onnx", devices=EXACT)
    (found,) = result.findings
    assert found.cause == "precision" and "1/MatMul" in result.ranking[0].layer
    before = output_error("int8.onnx")
    quantise(is_static, nodes_to_exclude=found.excluded.layers)
    assert output_error("int8.onnx") < before / 2


@pytest.mark.parametrize("is_static", [False, True])
def test_int8_products_that_overflow_are_named_on_the_processors_that_have_them(export, is_static):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), torch.randn(2, 8, 32)
    np.save("x.npy", x.numpy())
    export(model, x, "float.onnx")
    quantise(is_static)
    as_shipped = output_error("int8.onnx", onnxruntime.SessionOptions())
    overflows = as_shipped > 2 * output_error("int8.onnx")
    result = divergence.compare(model, x, other="int8.onnx", allow="precision")
    faults = [(found.layer, found.reason) for found in result.findings if not found.allowed]
    assert faults == ([("0", "int8_overflow")] if overflows else [])
    assert divergence.compare("int8.onnx", "x.npy", devices=EXACT).exit_status == overflows
    assert divergence.compare("int8.onnx", "x.npy", devices="cpu,cpu+threads=1").exit_status == 0
    if overflows:
        names = {}
        exec("\n".join(advice.remedy(result, result.findings[0]).lines), names)
        assert output_error("int8.onnx", names["options"]) < as_shipped / 4
    quantise(is_static, reduce_range=True)
    assert divergence.compare(model, x, other="int8.onnx", allow="precision").exit_status == 0


def test_a_node_that_is_wrong_beyond_its_bit_width_is_a_finding_of_its_own(with_an_outlier):
    quantization.quantize_dynamic("float.onnx", "int8.onnx")
    quantised = onnx.load("int8.onnx")
    scale = [tensor for tensor in quantised.graph.initializer if tensor.name.endswith("_scale")][-1]
    scale.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(1.2), scale.name)
    )
    onnx.save(quantised, "int8.onnx")
    findings = divergence.compare("float.onnx", "x.npy", other="int8.onnx").findings
    assert ["2/MatMul" in found.layer for found in findings if found.reason == "wrong_scales"] == [True]
