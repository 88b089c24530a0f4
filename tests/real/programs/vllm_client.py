"""Asks the vLLM server for one completion after another."""

import json
import time
import urllib.request

import pulse

BODY = json.dumps({"prompt": "A GPU is", "max_tokens": 2}).encode()
answered = 0
while answered < pulse.STEPS // 5:
    request = urllib.request.Request(
        "http://127.0.0.1:8000/v1/completions", BODY, {"Content-Type": "application/json"}
    )
    try:
        urllib.request.urlopen(request).read()
    except OSError:
        time.sleep(0.5)
        continue
    answered += 1
    pulse.beat()
    time.sleep(pulse.LONG if answered == pulse.STEPS // 10 else 0.2)
