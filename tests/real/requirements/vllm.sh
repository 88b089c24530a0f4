#!/bin/sh
# Makes the environment $1 with vLLM's official wheel, which is built for CUDA, on a torch for the
# CPU. Its requirements that only a GPU needs are left out; programs/vllm_cpu.py makes up for them.
set -eu
"$1/bin/pip" install --quiet --no-deps vllm==0.28.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
sed -n 's/^Requires-Dist: //p' "$1"/lib/*/site-packages/vllm-*.dist-info/METADATA |
    grep -v 'extra ==' |
    grep -Eiv '^(torch|nvidia|nvtx|pynvvideo|flashinfer|fastsafe|humming|quack|tilelang|tokenspeed|xgrammar|apache-tvm)' \
        >"$1/needs.txt"
"$1/bin/pip" install --quiet --no-warn-conflicts torch==2.13.0 --requirement "$1/needs.txt"
"$1/bin/hf" download --quiet distilbert/distilgpt2 config.json generation_config.json \
    model.safetensors tokenizer.json tokenizer_config.json vocab.json merges.txt
