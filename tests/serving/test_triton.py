import shutil
from dataclasses import replace

import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from swin_deploy.bundle.builds import Engine
from swin_deploy.bundle.signature import Port
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.kernels import instruction_set
from swin_deploy.serving.triton_config import shared_memory_mib
from tests.conftest import LABELS
from tests.models import noise


def config_of(repository):
    return text_format.Parse((repository / "swin/config.pbtxt").read_text("utf-8"), schema.ModelConfig())


@pytest.mark.skipif(not instruction_set(), reason="the fused kernels do not run here")
def test_an_int8_bundle_with_batching_labels_and_kernels(bundles, tmp_path, cli):
    repository = tmp_path / 'my "models" é'
    cli("triton", bundles("int8").path, "--output", repository, "--mount", repository, "--threads", 3)
    config = config_of(repository)
    assert (config.name, config.backend, config.max_batch_size) == ("swin", "onnxruntime", 8)
    assert config.parameters["intra_op_thread_count"].string_value == "3"
    assert config.dynamic_batching.max_queue_delay_microseconds == 100
    assert (config.input[0].data_type, config.input[0].dims, config.output[0].dims) == (
        schema.TYPE_FP32,
        [3, 32, 32],
        [10],
    )
    assert (repository / "swin" / config.output[0].label_filename).read_text("utf-8").splitlines() == LABELS
    # What Triton's backend does with this config.
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(*config.model_operations.op_library_filename)
    session = onnxruntime.InferenceSession(repository / "swin/1/model.onnx", options)
    assert session.run([config.output[0].name], {config.input[0].name: noise((32, 32), 3)})[0].shape == (3, 10)


@pytest.mark.parametrize(("batch", "leading"), [(3, 3), ("2:2:4", -1)])
def test_graphs_that_cannot_take_every_batch_state_the_axis(batch, leading, bundles, tmp_path, cli):
    result = cli("triton", bundles(batch=batch, input_type="uint8").path, "--output", tmp_path)
    config = config_of(tmp_path)
    assert (config.max_batch_size, config.input[0].dims) == (0, [leading, 32, 32, 3])
    assert config.input[0].data_type == schema.TYPE_UINT8
    assert "no dynamic batching" in result.stderr
    assert not config.output[0].label_filename


def test_a_float_bundle_gets_either_the_kernels_or_a_gpu_without_tf32(bundles, tmp_path, cli):
    assert "--provider cpu" in cli("triton", bundles().path, "--output", tmp_path).stderr
    config = config_of(tmp_path)
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    assert not config.instance_group
    assert not config.model_operations.op_library_filename
    cli("triton", bundles().path, "--output", tmp_path, "--provider", "cpu")
    config = config_of(tmp_path)
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_CPU
    assert bool(config.model_operations.op_library_filename) == bool(instruction_set())
    cli("triton", bundles("int8").path, "--output", tmp_path, "--provider", "cuda", status=2)


def test_a_range_of_sizes_turns_memory_patterns_off(bundles, tmp_path, cli):
    cli("triton", bundles().path, "--output", tmp_path)
    assert "enable_mem_pattern" not in config_of(tmp_path).parameters
    cli("triton", bundles(size="32:48:64").path, "--output", tmp_path)
    assert config_of(tmp_path).parameters["enable_mem_pattern"].string_value == "0"


def test_a_model_of_images_never_outlives_its_bundle(bundles, tmp_path, cli):
    cli("triton", bundles().path, "--output", tmp_path, "--images")
    cli("triton", bundles().path, "--output", tmp_path)
    assert "another bundle" in cli("triton", bundles("int8").path, "--output", tmp_path, status=2).stderr
    cli("triton", bundles("int8").path, "--output", tmp_path, "--images")
    cli("triton", bundles(outputs="features").path, "--output", tmp_path, "--images", status=2)


def test_only_regular_tensorrt_engines_are_offered(bundles, tmp_path, cli):
    source = bundles("fp16", backend="tensorrt", engine="none")
    folder = shutil.copytree(source, tmp_path / "bundle")
    (folder / "model.plan").write_bytes(b"only copied, never opened")
    for flavour, status in (("tensorrt-rtx", 2), ("tensorrt", 0)):
        seal(Bundle(folder, replace(source.manifest, engine=Engine(flavour, "11.1", "8.0"))))
        cli("triton", folder, "--output", tmp_path / "models", status=status)
    config = config_of(tmp_path / "models")
    assert (config.backend, config.optimization.cuda.graphs) == ("tensorrt", False)
    assert config.dynamic_batching.preferred_batch_size == [2, 8]
    assert (tmp_path / "models/swin/1/model.plan").exists()
    cli("triton", folder, "--output", tmp_path / "models", "--cuda-graphs")
    assert config_of(tmp_path / "models").optimization.cuda.graphs
    cli("triton", bundles().path, "--output", tmp_path / "models", "--cuda-graphs", status=2)
    with_scalar = replace(source.manifest.signature, ports={"mean": Port("float32", (), batched=False)})
    seal(Bundle(folder, replace(source.manifest, engine=Engine("tensorrt", "11.1", "8.0"), signature=with_scalar)))
    assert "--keep" in cli("triton", folder, "--output", tmp_path / "models", status=2).stderr


def test_the_images_model_is_given_the_shared_memory_for_its_tensors(bundles, tmp_path, cli):
    manifest = bundles().manifest
    advice = cli("triton", bundles().path, "--output", tmp_path, "--images").stdout
    assert f"--shm-size={shared_memory_mib(manifest)}m" in advice
    segmenter = replace(manifest.signature, size=(512, 512), outputs={"logits": (150, 512, 512)})
    two_instances = 2 * segmenter.bulk * 150 * 512 * 512 * 4 / 2**20
    assert two_instances < shared_memory_mib(replace(manifest, signature=segmenter)) < 4 * two_instances


@pytest.mark.parametrize("file", ["labels.txt", "1/model.onnx"])
def test_an_edit_to_any_of_its_files_is_kept(file, bundles, tmp_path, cli):
    cli("triton", bundles().path, "--output", tmp_path)
    (tmp_path / "swin" / file).write_text("mine")
    cli("triton", bundles().path, "--output", tmp_path, status=2)
    assert (tmp_path / "swin" / file).read_text() == "mine"


def test_it_replaces_only_its_own_model(bundles, tmp_path, cli):
    arguments = ("triton", bundles().path, "--output", tmp_path)
    cli(*arguments)
    cli(*arguments)
    (tmp_path / "swin/2").mkdir()
    cli(*arguments, status=2)
    cli(*arguments, "--name", "../out", status=2)
    assert (tmp_path / "swin/2").exists()
    (tmp_path / "swin/2").rmdir()
    with (tmp_path / "swin/config.pbtxt").open("a") as config:
        config.write("instance_group { count: 4 }\n")
    cli(*arguments, status=2)
    assert config_of(tmp_path).instance_group[0].count == 4
