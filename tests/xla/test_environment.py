"""The checks and the environment variables that come before the XLA runtime starts."""

import ctypes
import socket
from types import SimpleNamespace

import pytest
import torch

from seqtrain import load
from seqtrain.backends.xla import environment
from seqtrain.config.devices import environment_asks_for_bf16
from seqtrain.errors import InputError
from seqtrain.launch.rendezvous import connect
from seqtrain.launch.xla_replica import agree_on_store, host_address
from tests.launch.forks import call_in_fork
from tests.launch.test_sockets import NAME, listeners
from tests.stored.test_version_1 import CHECKPOINT
from tests.support.commands import TINY, seqtrain


@pytest.mark.parametrize(
    ("installed", "problem"),
    [(None, "torch_xla, which is not installed"), ("1.13.0", "1.13.0 does not work with torch 2.")],
)
def test_a_missing_or_mismatched_torch_xla_gets_the_install_command(
    data, tmp_path, monkeypatch, installed, problem
):
    real_version = environment.metadata.version

    def version(name):
        if name == "torch_xla" and installed is None:
            raise environment.metadata.PackageNotFoundError(name)
        return installed if name == "torch_xla" else real_version(name)

    monkeypatch.setattr(environment.metadata, "version", version)
    flags = "--max-tokens", 64, "--max-update", 1, "--save-dir", tmp_path / "run", "--tpu"
    error = seqtrain("train", data, *TINY, *flags, status=2).err
    assert problem in error and "pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("minor", "is_too_new"), [(12, False), (13, True), (14, True)])
def test_a_python_that_is_too_new_for_tpus_is_named(monkeypatch, minor, is_too_new):
    monkeypatch.setattr(environment, "sys", SimpleNamespace(version_info=(3, minor, 0)))
    for fails in (
        lambda: environment.check_versions(None, "2.9.0"),
        lambda: environment.check_device(requested=None, chosen="CPU"),
    ):
        with pytest.raises(InputError) as refusal:
            fails()
        assert (f"3.10 to 3.12, and this is 3.{minor}" in refusal.value.remedy) == is_too_new


def test_a_hidden_or_missing_libpython_gets_its_own_remedy(monkeypatch, tmp_path):
    name = "libpython3.99.so.1.0"

    def remedy():
        with pytest.raises(InputError, match=f"does not load: {name}") as refusal:
            environment.load_torch_xla(1)
        return refusal.value.remedy

    def import_module(_):
        try:
            ctypes.CDLL(name)
        except OSError as error:  # the loader's own words
            raise ImportError(str(error)) from None

    monkeypatch.setattr(environment, "import_module", import_module)
    monkeypatch.setattr(environment, "prepare", lambda *_: None)
    monkeypatch.setattr(environment.sys, "base_prefix", str(tmp_path))
    assert "apt-get install libpython3.99." in remedy()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / name).touch()
    assert f'export LD_LIBRARY_PATH="{tmp_path}/lib' in remedy()


def test_patch_releases_and_builds_need_not_match():
    environment.check_versions("2.9.0+git1234", "2.9.1+cpu")


def test_the_cpu_device_is_refused_unless_it_was_asked_for():
    environment.check_device(requested="CPU", chosen="CPU")
    with pytest.raises(InputError, match=r"(?s)found no TPU.*PJRT_DEVICE=CPU"):
        environment.check_device(requested=None, chosen="CPU")


def test_only_the_cpu_device_is_told_how_many_replicas_to_make():
    on_cpu, elsewhere = {"PJRT_DEVICE": "CPU"}, {}
    for variables in (on_cpu, elsewhere):
        variables.update(XLA_USE_BF16="1", XLA_DOWNCAST_BF16="1", XLA_USE_FP16="0")
        environment.prepare(variables, 8)
    assert int(on_cpu.pop("XLA_THREAD_POOL_SIZE")) >= 16
    assert on_cpu == {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8"} and elsewhere == {}


@pytest.mark.parametrize(
    ("value", "asks"), [("1", True), ("true", True), ("0", False), ("", False)]
)
def test_the_bf16_variables_are_read_as_torch_xla_reads_them(monkeypatch, value, asks):
    monkeypatch.setenv("XLA_DOWNCAST_BF16", value)
    assert environment_asks_for_bf16() == asks


def test_the_fp16_variables_are_refused():
    with pytest.raises(InputError, match=r"(?s)XLA_USE_FP16.*--fp16"):
        environment.prepare({"XLA_USE_FP16": "1"}, 1)


def test_every_host_learns_the_address_of_rank_0_from_one_sum(monkeypatch):
    monkeypatch.setenv("SEQTRAIN_HOST_ADDRESS", "127.0.0.1")
    sent = []
    address, server = agree_on_store(0, 0, lambda own: sent.append(own) or own, spans_hosts=True)
    # Even a sum that a TPU rounds to bf16 must carry it.
    received, nothing = agree_on_store(
        5, 0, lambda own: (own + sent[0]).to(torch.bfloat16), spans_hosts=True
    )
    assert received == address and nothing is None
    server.set("word", "hello")
    assert connect(received, 60).get("word") == b"hello"


def test_s68_the_host_channel_of_a_pod_listens_on_the_hosts_address_alone(monkeypatch):
    monkeypatch.setenv("SEQTRAIN_HOST_ADDRESS", NAME)
    address, _server = agree_on_store(0, 0, lambda own: own, spans_hosts=True)
    assert [host for host, port in listeners() if port == address.port] == ["127.0.0.1"]


def test_a_host_name_that_means_loopback_is_refused_on_a_pod(monkeypatch):
    monkeypatch.delenv("SEQTRAIN_HOST_ADDRESS", raising=False)
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")
    with pytest.raises(InputError, match="SEQTRAIN_HOST_ADDRESS"):
        host_address()


def decoding_dtype(fp16):
    translator = load(CHECKPOINT, tpu=True, fp16=fp16)
    return translator._pipeline(None, None).generator.models[0].output_weight.dtype


@pytest.mark.slow
@pytest.mark.parametrize(("fp16", "expected"), [(False, torch.bfloat16), (True, torch.float16)])
def test_decoding_reads_the_bf16_variable_unless_fp16_is_given(fp16, expected):
    assert call_in_fork(decoding_dtype, fp16, XLA_USE_BF16=1) == expected
