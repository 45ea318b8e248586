"""Trains SmolLM2 for a step, and loads its export in transformers 4.57 and in vLLM: make test-exports."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import skerry

# Each prints the log-probs of a chat's tokens, with the export's own tokenizer and template.
PROMPT = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "Count on. " + " ".join(map(str, range(60)))}]
ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
"""
TRANSFORMERS = """
import torch
logits = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.tensor([ids])).logits[0]
print(json.dumps([transformers.__version__, logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()]))
"""
VLLM = """
import vllm
engine = vllm.LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=512)
(output,) = engine.generate([{"prompt_token_ids": ids}], vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
print(json.dumps([vllm.__version__, [each[token].logprob for token, each in zip(ids[1:], output.prompt_logprobs[1:])]]))
"""
QUIET_AND_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
TOLERANCE = 1e-3


def score(python, program, model, **variables):
    """The library's version, and its log-probs."""
    command = [python, "-c", PROMPT + program, str(model)]
    output = subprocess.check_output(command, env=os.environ | QUIET_AND_LOCAL | variables, text=True)
    return json.loads(next(line for line in output.splitlines() if line.startswith('["')))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old-transformers", required=True, help="a folder that pip has installed it into")
    parser.add_argument("--vllm-python", required=True)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": "Hello.", "completion": "Ahoy."}]
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        skerry.sft({"model": model, "output": f"{folder}/run", "steps": 1, "data": {"train": rows}})
        export = f"{folder}/run/model"
        _, expected = score(sys.executable, TRANSFORMERS, export)
        others = {
            "transformers": score(sys.executable, TRANSFORMERS, export, PYTHONPATH=options.old_transformers),
            "vLLM": score(options.vllm_python, VLLM, export),
        }

    for name, (version, logprobs) in others.items():
        error = max(abs(one - other) for one, other in zip(logprobs, expected, strict=True))
        print(f"{name} {version}: the log-probs of {len(expected)} tokens differ by at most {error:.1e}")
        assert error < TOLERANCE


if __name__ == "__main__":
    main()
