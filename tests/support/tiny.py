"""Tiny random models of each family, and a byte-level tokenizer to go with them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from skerry.models import loading

BOS, EOS, START = 256, 257, 258
VOCAB = 260
WINDOW = 6
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=4096,
    initializer_range=0.15,  # large enough for attention to matter
    bos_token_id=BOS,
    eos_token_id=EOS,
    pad_token_id=EOS,
)
# Wide enough for vLLM's kernels.
SERVABLE = dict(hidden_size=128, intermediate_size=128, num_attention_heads=2, initializer_range=0.08)
MIXED = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
LONGROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[1.0, 3.0, 9.0, 27.0])
GRID_ROPE = dict(rope_type="default", rope_theta=10.0, mrope_section=[2, 2, 2])
DELTA_NET = dict(
    head_dim=16,
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_key_head_dim=8,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
NEMOTRON = dict(
    head_dim=8,
    num_hidden_layers=4,
    layers_block_type=["linear_attention", "moe", "full_attention", "mlp"],
    mamba_num_heads=4,
    mamba_head_dim=16,
    n_groups=2,
    ssm_state_size=8,
    chunk_size=16,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    moe_shared_expert_intermediate_size=16,
)
GRANITE = dict(
    layer_types=["linear_attention", "full_attention"],
    mamba_n_heads=4,
    mamba_d_state=8,
    mamba_chunk_size=16,
    num_local_experts=4,
    shared_intermediate_size=16,
)
SHARING = {
    "llama": ("llama", dict(tie_word_embeddings=True, attention_dropout=0.5)),
    "qwen2": ("qwen2", dict(use_sliding_window=True, **MIXED)),
    "qwen3": ("qwen3", dict(head_dim=16)),
    "mistral": ("mistral", dict(sliding_window=WINDOW)),
    "gemma2": (
        "gemma2",
        dict(head_dim=8, query_pre_attn_scalar=4, attn_logit_softcapping=1.5, final_logit_softcapping=2.0, **MIXED),
    ),
    "gemma3": ("gemma3_text", dict(head_dim=8, **MIXED)),
    "gpt2": ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, attn_pdrop=0.5, resid_pdrop=0.5)),
    "qwen2_moe": ("qwen2_moe", dict(use_sliding_window=True, **MIXED, **EXPERTS)),  # passes no window to attention
    "cohere": ("cohere", dict(logit_scale=0.3)),
    "phi": ("phi", dict()),  # its head has a bias
    "gpt_oss": ("gpt_oss", dict(head_dim=8, num_local_experts=4, num_experts_per_tok=2, **MIXED)),  # attention sinks
    "qwen3_5": ("qwen3_5_text", DELTA_NET | {"rope_parameters": GRID_ROPE | {"partial_rotary_factor": 0.75}}),
    "qwen3_next": ("qwen3_next", DELTA_NET | EXPERTS),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "granite": ("granitemoehybrid", GRANITE),
    "lfm2": ("lfm2", dict(layer_types=["conv", "full_attention"], conv_bias=True, block_auto_adjust_ff_dim=False)),
}
HYBRID = ["qwen3_5", "qwen3_next", "nemotron_h", "granite", "lfm2"]
UNSHARED = {
    "longrope": ("phi3", dict(original_max_position_embeddings=12, rope_parameters=LONGROPE)),
    "bloom": ("bloom", dict()),  # no AttentionInterface
}
FAMILIES = SHARING | UNSHARED
ON_A_GRID = ["qwen2_5_vl", "qwen3_vl", "qwen3_5_vision"]  # their images' tokens have three position ids
SEEING = ["idefics3", "gemma3_vision", *ON_A_GRID]  # the second has bidirectional image tokens
SEEING_CHATML = CHATML.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
)


def tokenizer(template=CHATML, merges=()):
    """Id i is byte i. It adds BOS, and pads with EOS."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    core = Tokenizer(models.BPE(vocab | {a + b: 256 + n for n, (a, b) in enumerate(merges)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|bos|>", "<|end|>", "<|start|>"])
    core.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def save(folder, family="llama", dtype=torch.float32, template=CHATML, seed=0, edit=None, **settings):
    transformers.utils.logging.disable_progress_bar()
    if family in SEEING:
        return save_seeing(folder, family)
    kind, own = FAMILIES[family]
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **COMMON | own | settings)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of 1 and biases of 0 would hide mistakes
                parameter.add_(0.1 * torch.randn_like(parameter))
        remember_long(model)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def remember_long(model):
    """A random recurrent layer forgets within a few tokens, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5, -1, len(parameter)))
        elif name.endswith("dt_bias"):
            parameter.normal_(0, 0.3)


def save_seeing(folder, family):
    torch.manual_seed(0)
    words, text = tokenizer(None), COMMON | {"vocab_size": 320}
    tower = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=4
    )
    if family in ON_A_GRID:
        processor, config = qwen_vl(family, words, text)
    elif family == "idefics3":
        pictures = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        processor = transformers.Idefics3Processor(pictures, words, image_seq_len=4, chat_template=SEEING_CHATML)
        settings = dict(
            text_config=text | {"model_type": "llama"}, image_token_id=processor.image_token_id, pad_token_id=EOS
        )
        config = transformers.Idefics3Config(vision_config=tower, initializer_range=0.15, **settings)
    else:
        words.add_special_tokens({"extra_special_tokens": ["<image>", "<soft>", "</image>"]})
        words._set_model_specific_special_tokens(
            {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
        )
        pictures = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(pictures, words, image_seq_length=4, chat_template=SEEING_CHATML)
        settings = dict(text_config=text | {"head_dim": 8} | MIXED, image_token_index=words.image_token_id)
        config = transformers.Gemma3Config(vision_config=tower, mm_tokens_per_image=4, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        remember_long(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def qwen_vl(family, words, text):
    """The processor and the config."""
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    words.add_special_tokens({"extra_special_tokens": marks})
    keys = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    tower = dict(depth=2, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=4, out_hidden_size=32)
    kind, text = family.removesuffix("_vision"), text | {"head_dim": 12, "rope_parameters": GRID_ROPE}
    if family == "qwen2_5_vl":
        tower |= dict(window_size=16, fullatt_block_indexes=[1])
        text = text | {"head_dim": 8, "rope_parameters": GRID_ROPE | {"mrope_section": [2, 1, 1]}}
    elif family == "qwen3_vl":
        tower |= dict(num_position_embeddings=16, deepstack_visual_indexes=[0])
    else:
        tower |= dict(num_position_embeddings=16)
        text = text | SHARING["qwen3_5"][1]
    ids = dict(zip(keys, words.convert_tokens_to_ids(marks), strict=True))
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **ids)

    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1024})
    template = SEEING_CHATML.replace("<image>", "".join(marks[:3]))
    processor_class = loading.without_videos(transformers.PROCESSOR_MAPPING[type(config)])
    return processor_class(pictures, words, chat_template=template), config


def plain(folder):
    """The model with nothing of Skerry's in it."""
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_logprobs(model, context, ids, temperature=1.0):
    logits = model(torch.tensor([context + ids[:-1]]), use_cache=False).logits[0, len(context) - 1 :]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids]
