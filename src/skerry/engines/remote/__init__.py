"""Stock vLLM and SGLang servers, behind the engine protocol."""
