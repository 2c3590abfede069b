"""Times whole models in vLLM, with and without blockscale."""
