import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.secrets import FORMS, new_secret

from gpuwatch.formats.snapshots.schema import Snapshot
from gpuwatch.model.messages import gist
from gpuwatch.model.report import Report
from gpuwatch.model.secrets import Masked, masked, secret_values, without_secrets
from gpuwatch.sensors.jobs.commands import short_name

X = "zq8vt3nb7xk2mw5r9"  # it has no prefix, and is too short to be known by its looks


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            [flag, X]
            for flag in ("--wandb_key", "--secret_key", "--hf-token", "--apiKey", "-password")
        ),
        [f"--db.password={X} {X}"],
        [f"AWS_SECRET_ACCESS_KEY={X}"],
        [f"PGPASSWORD={X}"],
        ["-H", f"Authorization: Bearer {X}"],
        ["-H", f"Authorization: Basic {X}"],
        ["-H", f"X-Api-Key: {X}"],
        [f"https://{X}@host/repo.git"],
        [f"--queue=redis://:{X}@host:6379"],
        [f"https://host/data?v=1&token={X}&page=2"],
        [f"https://b.s3.example/k?X-Amz-Credential={X}%2Fs3&X-Amz-Signature={X}"],
        [f"https://a.blob.example/c?sv=2022&sig={X}"],
        ["--config", f'{{"lr": 0.1, "api_key": "{X} {X}", "accessToken":"{X}"}}'],
        ["bash", "-c", f"export HF_TOKEN={X}; python train.py --wandb_key '{X}'"],
        ["bash", "-c", f'TOKEN="{X}" wandb login {X} && curl -s -u me:{X} host; python train.py'],
        ["sh", "-c", f'run --json "{{\\"secret\\": \\"{X}\\"}}"'],
        ["wandb", "login", X],
        ["--api-keys", "first", X, "--port", "1"],
        ["--secret_key_base", X],
        ["docker", "login", "-u", "me", "-p", X],
        [f"+logger.api_key={X}"],
        [f"hf_{X}"],
        [f"--notify=https://hooks.slack.com/services/T0/B0/{X}"],
    ],
)
def test_secrets_are_hidden(arguments):
    assert X not in masked(["python", *arguments]) + short_name(["python", *arguments])


def test_the_rest_is_kept():
    command = (
        "python -u train.py --tokenizer gpt2 --max_tokens 9 --monkey 1 --data s3://b/k?v=1 lr=3"
    )
    assert masked(command.split()) == command.replace("s3://b/k?v=1", "'s3://b/k?v=1'")
    assert without_secrets("KeyError: unknown key: 'lr'") == "KeyError: unknown key: 'lr'"


def test_a_command_that_an_error_quotes():
    assert X not in without_secrets(f"Command '['upload', '--token', '{X}']' returned 1")


@given(st.lists(st.binary(max_size=30), max_size=5))
def test_any_bytes_give_text_that_json_can_hold(raw):
    arguments = [each.decode(errors="surrogateescape") for each in raw]
    text = masked(arguments) + short_name(arguments)
    assert text.encode().decode() == text


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=15)
@given(seed=st.integers(), before=st.integers(0, 300), after=st.integers(0, 100))
def test_no_part_of_a_secret_is_left_wherever_a_message_is_cut(form, seed, before, after):
    secret = new_secret(random.Random(seed))
    text = f"{'word ' * (before // 5)}{form.replace('SECRET!', secret)}\n{'word ' * (after // 5)}"
    for shown in (without_secrets(text), gist(text), masked(["sh", "-c", text])):
        assert secret[:6] not in shown and secret[-6:] not in shown


@given(st.lists(st.sampled_from([*FORMS, *"'\" \n=:,./\\", "token", "--api-keys", "key"])))
def test_masked_text_is_left_as_it_is(pieces):
    once = without_secrets(" ".join(pieces))
    assert without_secrets(once) == once


@pytest.mark.parametrize(
    "text",
    [
        "NoCredentialsError: Unable to locate credentials",
        "Missing key(s) in state_dict: \"fc.weight\"; missing_keys=['fc.bias']",
        "max_tokens=9 pad_token_id=0 tokenizer: gpt2 token_type_ids: None use_auth_token_file=a",
        "Qwen2VLForConditionalGeneration in _ZN2at6native13reduce_kernelILi512ELi1ENS0_8ReduceOp",
        "git+https://github.com/a/b@main at 3f786850e387550fdab836ed7e6dc881de23001b",
        "hf_transfer_download_file in huggingface_hub/sk_learn_compatible_model.py",
        '  File "/job/secrets.py", line 3, in get_token',
        "tcp://127.0.0.1:29500 and GPU-8f6a1c3e-52aa-4d10-9c1b-7be0d2c44f01",
    ],
)
def test_what_tells_the_cause_is_kept(text):
    assert without_secrets(text) == text


def test_a_random_word_is_hidden_without_a_name():
    assert without_secrets("login with Zq8vT3nB7xK2mW5r9Ld4 failed") == "login with ... failed"


def test_a_jobs_own_secrets_are_known_by_their_values():
    environment = {"DB_PASSWORD": "swordfish", "PWD": "/home/me2", "SORT_KEY": "accuracy"}
    assert secret_values(["a.py", "--key", "hunter22"], environment) == {"swordfish", "hunter22"}


def test_every_part_of_a_report_or_a_snapshot_that_holds_text_is_masked():
    """Except for those whose text comes from the driver, the kernel, torch or gpuwatch itself."""
    trusted = {"Report", "Snapshot", "Gpu", "MigInstance", "Port", "Trend", "Trail", "Rate"}
    trusted |= {"TorchMemory"}
    trusted |= {"RankPace", "CallShape", "Group", "StackCall", "Rank"}
    seen, unmasked = set(), set()
    waiting = list(msgspec.inspect.multi_type_info([Report, Snapshot]))
    while waiting:
        kind = waiting.pop()
        if not isinstance(kind, msgspec.inspect.StructType):
            waiting += [*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", 0)])]
        elif kind.cls not in seen:
            seen.add(kind.cls)
            waiting += (own := [field.type for field in kind.fields])
            plain = (each for field in own for each in getattr(field, "types", [field]))
            if any(isinstance(each, msgspec.inspect.StrType) for each in plain):
                unmasked |= set() if issubclass(kind.cls, Masked) else {kind.cls.__name__}
    assert unmasked == trusted
