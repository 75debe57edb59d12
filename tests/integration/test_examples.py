"""The examples, each in a fresh process as a user would run it."""

import json
import os
import re
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from support.harness import (
    ROOT,
    assert_close,
    kernels,
    lower_for_cuda,
    normal,
    run_python,
    run_script,
    steps,
)

ON_CPU = dict(JAX_PLATFORMS="cpu")
TOO_SMALL_FOR_A_KERNEL = ("data_parallel", "resnet")


def run_example(name, directory, *arguments, **environment):
    printed = run_script(f"examples.{name}", arguments, directory, **environment)
    on_gpu = jax.default_backend() == "gpu" and not environment
    assert ("custom calls" in printed) == (on_gpu and name not in TOO_SMALL_FOR_A_KERNEL)
    return printed


def figure(label, printed):
    return float(re.search(rf"{label}: ([\d.]+)", printed)[1])


@pytest.mark.long
def test_the_digits_example_learns(tmp_path):
    assert figure("accuracy", run_example("train_digits", tmp_path)) >= 97


@pytest.mark.long
def test_the_strips_example_learns(tmp_path):
    printed = run_example("read_digit_strips", tmp_path)
    assert figure("Misread in training strips", printed) < 1
    assert figure("within half a digit of that", printed) > 90
    assert figure("error rate", printed) < 5
    assert (tmp_path / "digit_strips.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_photos_example_finds_the_warp(tmp_path):
    assert figure("Largest error", run_example("align_photos", tmp_path)) < 0.5
    assert (tmp_path / "aligned_photos.png").read_bytes().startswith(b"\x89PNG")


def test_a_cell_of_ones_own_learns_as_well_when_accelerated(tmp_path):
    printed = run_example("own_cell", tmp_path, "--steps", "60", "--length", "32")
    plain, accelerated = (figure(f"{name} loss", printed) for name in ("plain", "accelerated"))
    assert plain < 0.05
    assert accelerated == pytest.approx(plain, rel=0.2)
    assert len(re.findall(r"[\d.]+ ms a step", printed)) == 2


@pytest.mark.long
def test_an_export_from_a_cpu_is_served(tmp_path):
    exported = run_example("export_and_serve", tmp_path, "export", "digits.jax", **ON_CPU)
    served = run_example("export_and_serve", tmp_path, "serve", "digits.jax")
    assert figure("accuracy", served) >= 95
    assert figure("loss", served) == pytest.approx(figure("loss", exported), rel=0.02)


@pytest.mark.long
def test_the_data_parallel_example_learns(tmp_path):
    assert figure("accuracy", run_example("data_parallel", tmp_path)) >= 97


@pytest.mark.cpu
@pytest.mark.long
def test_two_processes_train_as_one_device_does(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = ["--coordinator", address, "--processes", "2", "--process"]

    def train(arguments):
        devices = dict(JAX_NUM_CPU_DEVICES="2" if arguments else "1")
        return run_example("data_parallel", tmp_path, "--steps", "10", *arguments, **devices)

    with ThreadPoolExecutor(3) as pool:
        alone, together, _ = pool.map(train, [[], [*cluster, "0"], [*cluster, "1"]])
    assert "4 x cpu in 2 processes" in together
    losses = [np.array(re.findall(r"loss ([\d.]+)", text), float) for text in (together, alone)]
    assert len(losses[0]) == 10
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_data_parallel_compiles_for_four_devices_without_gathering(tmp_path):
    """With no GPU, the real custom calls are compiled for CPUs."""
    code = f"""
        import os, re, sys, jax
        sys.path += [{str(ROOT)!r}, {str(ROOT / "tests")!r}]
        from support import emulator, rules
        from examples.data_parallel import create, train_step

        rules.lift()
        if os.environ.get("JAX_PLATFORMS") == "cpu":
            jax.config.update("jax_num_cpu_devices", 4)
            emulator.install()
        else:
            jax.config.update("jax_mock_gpu_topology", "1x4x1")
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        rows = jax.NamedSharding(mesh, jax.P("data"))
        images = jax.ShapeDtypeStruct((64, 8, 8, 1), "f", sharding=rows)
        labels = jax.ShapeDtypeStruct((64,), "i", sharding=rows)
        with jax.set_mesh(mesh), emulator.mode("compile"):
            state = jax.eval_shape(lambda: create(1))
            text = train_step.lower(*state, images, labels).compile().as_text()
        print(*sorted(set(re.findall(r"all-[a-z]+|jax_cudnn_ops_[a-z_]+_v1", text))))
    """
    flags = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    assert run_python(code, tmp_path, XLA_FLAGS=flags).split() == [
        "all-reduce",
        "jax_cudnn_ops_cudnn_graph_v1",
        "jax_cudnn_ops_native_kernel_v1",
    ]


@pytest.mark.long
def test_the_resnet_trains_as_on_flaxs_layers(emulated, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    from benchmarks.cases.resnet import FlaxResNet, ResNet
    from examples.resnet import ARCHITECTURES

    monkeypatch.setitem(ARCHITECTURES, "short", ((1, 3, 1), (1,)))

    def step(network):
        model = network("short", 5, rngs=nnx.Rngs(0))
        gradients = nnx.grad(lambda model: (model(normal((2, 10, 10, 3))) ** 2).sum())(model)
        return jax.tree.leaves([gradients, nnx.state(model, nnx.BatchStat)])

    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(partial(step, network))() for network in (ResNet, FlaxResNet)), 1e-3)
        calls = Counter(steps(lower_for_cuda(partial(step, ResNet))))
    assert calls == dict(convolution=14, kernel=22)


def resnet_in_torch(torch, tensors, image):
    """Reads the architecture off the names, as torchvision and timm give them."""
    nn, tensors = torch.nn.functional, {k: torch.from_numpy(x) for k, x in tensors.items()}

    def unit(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        names = ("running_mean", "running_var", "weight", "bias")
        y = nn.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return nn.batch_norm(y, *(tensors[f"{norm}.{name}"] for name in names))

    x = unit(torch.from_numpy(image).movedim(-1, 1), "conv1", "bn1", 2)
    x = nn.max_pool2d(x.relu(), 3, 2, 1)
    for at in sorted({name[:8] for name in tensors if name.startswith("layer")}):
        stride, depth = 1 + (at[-1] == "0" and at != "layer1.0"), 2 + (f"{at}.bn3.bias" in tensors)
        y = x
        for i in range(1, depth + 1):
            y = unit(y.relu(), f"{at}.conv{i}", f"{at}.bn{i}", stride if i == depth - 1 else 1)
        if f"{at}.downsample.0.weight" in tensors:
            x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = (x + y).relu()
    return nn.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()


def check_resnet(torch, source, tensors, directory):
    printed = run_example("resnet", directory, "--weights", source, "--save", "saved.npz")
    with np.load(directory / "saved.npz") as saved:
        assert_close(saved["logits"], resnet_in_torch(torch, tensors, saved["image"])[0], 1e-4)
    return printed


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
@pytest.mark.long
def test_pretrained_resnets_give_pytorchs_logits(name, torch, tmp_path):
    from huggingface_hub import hf_hub_download

    tensors = load_file(hf_hub_download(name, "model.safetensors"))
    assert re.search("palace|monastery|stupa", check_resnet(torch, name, tensors, tmp_path))


@pytest.mark.cpu
@pytest.mark.long
def test_a_pretrained_resnet_agrees_with_itself_in_int8(tmp_path):
    printed = run_example("quantized_resnet", tmp_path, "--batch", "4")
    assert figure("first five", printed) == 100
    assert figure("Correlation of the logits", printed) > 0.97
    assert len(re.findall(r"[\d.]+ ms a batch", printed)) == 2


def test_each_unit_of_the_int8_resnet_is_one_kernel(emulated, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    from examples.quantized_resnet import Int8ResNet
    from examples.resnet import ARCHITECTURES, ResNet

    monkeypatch.setitem(ARCHITECTURES, "short", ((1, 3, 1), (1,)))
    model, images = ResNet("short", 5, rngs=nnx.Rngs(0)), normal((2, 12, 12, 3))
    model.eval()
    quantized, call = jax.jit(Int8ResNet)(model, images), jax.jit(lambda model, x: model(x))
    assert_close(call(quantized, images), call(model, images), 3e-2)
    assert Counter(kernels(call, quantized, images)) == dict(quantized_conv=5, unfold=1)


@pytest.mark.gpu
@pytest.mark.long
def test_a_resnet_from_a_folder_gives_pytorchs_logits(torch, tmp_path):
    """With random weights, since a machine with a GPU may have no network."""
    torch.manual_seed(0)
    network = pytest.importorskip("torchvision.models").resnet18(num_classes=10)
    network(torch.randn(4, 3, 64, 64))  # Moves the running statistics.
    tensors = {name: x.numpy() for name, x in network.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    photos = dict(input_size=[3, 64, 64], crop_pct=1, mean=[0.5] * 3, std=[0.25] * 3)
    config = dict(architecture="resnet18", num_classes=10, pretrained_cfg=photos)
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_resnet(torch, ".", tensors, tmp_path)
    printed = run_example("quantized_resnet", tmp_path, "--weights", ".")
    assert figure("Correlation of the logits", printed) > 0.97
