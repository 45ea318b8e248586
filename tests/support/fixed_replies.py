"""Real models that say fixed replies: the next token depends only on the last one."""

import itertools

import real_templates
import tiny
import torch
import transformers


def save(folder, template, chains):
    """A model with a real `template`, in which each token of a chain predicts the next.

    A chain is a list of pieces, each of which becomes one token. Its first piece is the token that a prompt ends with.
    """
    plain = real_templates.tokenizer(template)
    pieces = {piece for chain in chains for piece in chain if len(plain.encode(piece, add_special_tokens=False)) > 1}
    words = real_templates.tokenizer(template, sorted(pieces))
    pairs = {}
    for chain in chains:
        ids = [words.encode(piece, add_special_tokens=False)[0] for piece in chain]
        for token, following in itertools.pairwise(ids):
            assert pairs.setdefault(token, following) == following, "a token can predict only one other"

    ends = dict(eos_token_id=words.eos_token_id, pad_token_id=words.eos_token_id)
    sizes = dict(vocab_size=len(words), max_position_embeddings=2**17, num_hidden_layers=1)
    heads = dict(num_attention_heads=1, num_key_value_heads=1, head_dim=8)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.COMMON | ends | sizes | heads))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "embed_tokens.weight", "lm_head.weight")):
                parameter.zero_()
        # Dimension 0 is that of all other tokens, which end the reply.
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[words.eos_token_id, 0] = 10
        for dimension, (token, following) in enumerate(pairs.items(), 1):
            model.model.embed_tokens.weight[token] = torch.eye(model.config.hidden_size)[dimension]
            model.lm_head.weight[following, dimension] = 10
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
