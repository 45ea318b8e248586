"""Each private name that Skerry uses still does what Skerry relies on, and has a way out for when it does not."""

import ctypes
import sys
import types

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from skerry import private_apis
from skerry.errors import UsageError
from skerry.models import experts


def plain_attention(query, key, value, scale, visible):
    """Output and log-sum-exp. Tensors are [..., heads, tokens, head_dim]."""
    scores = (query @ key.mT * scale).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def test_torch_says_whether_the_cpu_has_bf16(monkeypatch):
    assert hasattr(torch.cpu, "get_capabilities") or hasattr(torch.cpu, "_is_amx_tile_supported")
    answer = private_apis.cpu_has_native_bf16()

    monkeypatch.setattr(torch, "cpu", types.SimpleNamespace(get_capabilities=lambda: {"amx_tile": True}))
    assert private_apis.cpu_has_native_bf16()
    monkeypatch.setattr(torch, "cpu", types.SimpleNamespace())
    assert not private_apis.cpu_has_native_bf16()
    assert isinstance(answer, bool)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has GNU OpenMP")
def test_a_function_runs_on_torchs_openmp_threads():
    work_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    parallel_type = ctypes.CFUNCTYPE(None, work_type, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel = parallel_type(private_apis.openmp_parallel_address())
    calls = []

    parallel(work_type(calls.append), 7, 1, 0)

    assert calls == [7]


@pytest.mark.parametrize("causal", [False, True])
def test_cpu_flash_attention_gives_the_output_the_log_sum_exp_and_the_gradients(causal):
    assert private_apis.has_cpu_flash_attention()
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(3)]
    visible = torch.ones(5, 5, dtype=torch.bool).tril()
    mask = None if causal else torch.zeros(5, 5).masked_fill(~visible, -1e30)
    settings = {"scale": 0.3, "mask": mask, "causal": causal}
    expected = plain_attention(*inputs, 0.3, visible)
    grad = torch.randn_like(expected[0])

    with torch.no_grad():
        found = private_apis.cpu_flash_attention(*inputs, **settings)
        gradients = private_apis.cpu_flash_attention_backward(grad, *inputs, *found, **settings)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected[0], inputs, grad))


def test_varlen_flash_attention_takes_its_arguments_in_the_order_that_skerry_gives_them():
    """This needs no GPU: on the meta device, torch checks the arguments and computes only shapes."""
    assert private_apis.has_varlen_flash_attention()
    layout_names = ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]
    forward = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    backward = [argument.name for argument in torch.ops.aten._flash_attention_backward.default._schema.arguments]
    assert forward[:10] == ["query", "key", "value", *layout_names, "return_debug_mask"]
    assert backward[:12] == ["grad_out", "query", "key", "value", "out", "logsumexp", *layout_names]

    query, key, value = (torch.empty(rows, 2, 8, dtype=torch.bfloat16, device="meta") for rows in (4, 6, 6))
    starts = torch.empty(2, dtype=torch.int32, device="meta")
    layout = private_apis.VarlenLayout(starts, starts, 4, 6)
    output, state = private_apis.varlen_flash_attention(query, key, value, layout, scale=0.3, window=3)
    gradients = private_apis.varlen_flash_attention_backward(
        output, query, key, value, output, state, layout, scale=0.3, window=3
    )
    assert output.shape == query.shape
    assert len(gradients) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 3])
def test_varlen_flash_attention_is_causal_from_the_end_of_a_sequence(window):
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 2, 16, device="cuda").bfloat16() for rows in (4, 6, 6)]
    starts = torch.tensor([[0, 4], [0, 6]], dtype=torch.int32, device="cuda")
    layout = private_apis.VarlenLayout(starts[0], starts[1], 4, 6)
    distance = torch.arange(2, 6, device="cuda")[:, None] - torch.arange(6, device="cuda")
    visible = (distance >= 0) & (distance < (window or 6))
    exact = [tensor.float().requires_grad_() for tensor in inputs]
    expected = plain_attention(*(tensor.transpose(0, 1) for tensor in exact), 0.3, visible)[0].transpose(0, 1)
    grad = torch.randn_like(inputs[0])

    output, state = private_apis.varlen_flash_attention(*inputs, layout, scale=0.3, window=window)
    gradients = private_apis.varlen_flash_attention_backward(
        grad, *inputs, output, state, layout, scale=0.3, window=window
    )

    tolerance = {"atol": 0.05, "rtol": 0.05, "check_dtype": False}
    torch.testing.assert_close(output, expected, **tolerance)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, exact, grad.float()), **tolerance)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_packed_linear_layer_is_a_linear_layer():
    assert private_apis.has_packed_linear(torch.float32)
    assert isinstance(private_apis.has_packed_linear(torch.bfloat16), bool)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    expected = nn.functional.linear(x, weight, bias)

    packed = private_apis.pack_linear_weight(weight)

    torch.testing.assert_close(private_apis.packed_linear(x, packed, bias), expected)


def test_operators_that_torch_lacks_are_reported_as_missing(monkeypatch):
    monkeypatch.setattr(torch, "ops", types.SimpleNamespace(aten=object(), mkldnn=object()))

    assert not private_apis.has_cpu_flash_attention()
    assert not private_apis.has_varlen_flash_attention()
    assert not private_apis.has_packed_linear(torch.float32)


def test_a_shard_becomes_a_sharded_tensor_without_a_copy(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parameter = distribute_tensor(torch.zeros(4, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
        without_spec = types.SimpleNamespace(
            device_mesh=parameter.device_mesh,
            placements=parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride,
        )
        assert hasattr(parameter, "_spec")

        for template in (parameter, without_spec):
            shard = torch.rand(4, 3)
            found = private_apis.dtensor_like(shard, template)
            assert found.placements == parameter.placements
            assert found.shape == parameter.shape
            assert found.to_local().data_ptr() == shard.data_ptr()
    finally:
        dist.destroy_process_group()


def test_a_model_says_which_attention_it_has_and_whether_that_can_be_set(model_of):
    llama, bloom = tiny.plain(model_of("llama")), tiny.plain(model_of("bloom"))
    assert private_apis.can_set_attention(llama)
    assert not private_apis.can_set_attention(bloom)
    assert private_apis.attention_implementation(llama) == "eager"

    llama.set_attn_implementation("sdpa")
    assert private_apis.attention_implementation(llama) == "sdpa"

    changed = types.SimpleNamespace(config=object())
    assert private_apis.can_set_attention(changed)
    with pytest.raises(UsageError, match=r'pip install "transformers==5\.\d+\.\*"'):
        private_apis.attention_implementation(changed)


def test_stacked_experts_go_back_to_the_layout_of_their_files(model_of, monkeypatch):
    folder = model_of("qwen2_moe")
    model, stored = tiny.plain(folder), load_file(f"{folder}/model.safetensors")
    assert model.state_dict().keys() != stored.keys()

    torch.testing.assert_close(dict(private_apis.to_checkpoint_layout(model, model.state_dict())), stored)

    monkeypatch.setitem(sys.modules, "transformers.core_model_loading", None)
    with pytest.raises(UsageError, match="pip install"):
        private_apis.to_checkpoint_layout(model, {})


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe", "nemotron_h"])
def test_the_steps_of_an_experts_module_make_up_its_forward(family, model_of, monkeypatch):
    module = next(filter(experts.is_experts, tiny.plain(model_of(family)).modules()))
    torch.manual_seed(0)
    inputs = torch.randn(9, 32), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    expected = module(*inputs)
    torch.testing.assert_close(experts.Experts(module, {})(*inputs), expected)

    monkeypatch.delattr("transformers.integrations.moe._grouped_mm")
    torch.testing.assert_close(experts.Experts(module, {})(*inputs), expected)
    with pytest.raises(UsageError, match="how experts apply their gate"):
        private_apis.activate_experts(types.SimpleNamespace(has_gate=True), expected)
    with pytest.raises(UsageError, match="how experts norm"):
        private_apis.norm_experts(types.SimpleNamespace(has_post_expert_norm=True), expected, inputs[1])


def test_an_adapter_of_a_bare_parameter_names_it(model_of):
    model = tiny.plain(model_of("gpt_oss"))
    base = model.model.layers[0].mlp.experts
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["layers.0.mlp.experts.down_proj"])
    modules = peft.get_peft_model(model, settings).modules()
    assert list(filter(None, map(private_apis.adapted_parameter, modules))) == [(base, "down_proj")]


def test_a_device_map_leaves_some_tensors_unread_and_adds_no_hooks(model_of):
    folder = model_of("qwen2_moe")
    whole = tiny.plain(folder)
    skipped = [name for name, _ in whole.named_parameters() if ".layers.1." in name]

    device_map = private_apis.device_map_that_skips(skipped)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, use_kernels=False)

    private_apis.check_skipped(model, skipped)
    for name, parameter in model.named_parameters():
        assert parameter.is_meta if name in skipped else torch.equal(parameter, whole.get_parameter(name))
    with pytest.raises(UsageError, match="pip install"):
        private_apis.check_skipped(whole, skipped)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapters_factors_give_the_change_that_peft_makes(use_dora):
    layers = nn.ModuleDict({"linear": nn.Linear(4, 3), "words": nn.Embedding(5, 4), "plain": nn.Linear(3, 3)})
    settings = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["linear", "words"], init_lora_weights=False, use_dora=use_dora
    )
    peft.inject_adapter_in_model(settings, layers)

    down, up, scaling, is_base_transposed = private_apis.lora_weights(layers.linear, "default")

    torch.testing.assert_close(scaling * up @ down, layers.linear.get_delta_weight("default"))
    assert not is_base_transposed
    assert [private_apis.has_lora(layer) for layer in layers.values()] == [True, True, False]
    assert [private_apis.is_lora_linear(layer) for layer in layers.values()] == [True, False, False]
    assert private_apis.has_lora_variant(layers.linear) == use_dora
    with pytest.raises(UsageError, match='pip install "peft=='):
        private_apis.lora_weights(layers.plain, "default")
