"""The trainer's side of vLLM's NCCL transfer, through vLLM's own classes. Only the GPUs' broadcast is left out."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file

import skerry

SENDER = """
import json, sys
from unittest import mock
from vllm.distributed.weight_transfer import clients, nccl_engine
from skerry.models.loading import ModelSpec
from skerry.models.policy import Policy
from skerry.training.weight_sender import WeightSender
from skerry.training.distributed.ranks import ALONE

posts, sums = [], {}
clients.HTTPVLLMWeightSyncClient._post = lambda _, path, body=None: posts.append((path, body))
nccl_engine.open_trainer_endpoint = mock.Mock()
nccl_engine.packed_nccl_broadcast_producer = lambda iterator, **_: sums.update((n, t.sum().item()) for n, t in iterator)
sender = WeightSender(Policy(ModelSpec(sys.argv[1])), ALONE)
for _ in range(2):
    sender.send("http://127.0.0.1:1", "fp32", 2, False, 1.0)
print(json.dumps([posts, sums]))
"""


def test_vllm_is_told_of_the_checkpoints_own_tensors_and_is_sent_those(server_settings, tmp_path):
    if server_settings["backend"] != "vllm":
        pytest.skip("it needs vLLM: make test-vllm")
    folder = tiny.save(tmp_path, "qwen2_moe", tie_word_embeddings=True)
    variables = os.environ | {"PYTHONPATH": str(Path(skerry.__file__).parents[1]), "VLLM_NO_USAGE_STATS": "1"}
    output = subprocess.check_output([server_settings["python"], "-c", SENDER, folder], env=variables, text=True)
    posts, sums = json.loads(output.splitlines()[-1])
    stored = load_file(Path(folder, "model.safetensors"))
    assert sums == pytest.approx({name: tensor.sum().item() for name, tensor in stored.items()})
    each_time = ["start_weight_update", "update_weights", "finish_weight_update"]
    assert [path for path, _ in posts] == ["init_weight_transfer_engine", *each_time * 2]
    assert posts[0][1]["init_info"].items() >= {"world_size": 3, "master_address": "127.0.0.1"}.items()
    assert posts[2][1]["update_info"]["names"] == list(sums)
