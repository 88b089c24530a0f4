"""The ways in which a job's errors and output come to hold a secret."""

import string

FORMS = (
    '{"lr": 0.1, "api_key": "SECRET!"}',
    "{'hf_token': 'SECRET!'}",
    "environ({'HOME': '/root', 'AWS_SECRET_ACCESS_KEY': 'SECRET!', 'LANG': 'C'})",
    'body was "{\\"client_secret\\": \\"SECRET!\\"}"',
    "X-Api-Key: SECRET!",
    "headers=[(b'x-api-key', b'SECRET!')]",
    "Cookie: theme=dark; session=SECRET!",
    "Authorization: Token SECRET!",
    "password: SECRET!",
    "passphrase: a few words SECRET!",
    "wandb_key: SECRET!",
    "bad API key: SECRET!",
    "Settings(user='me', password=SecretStr('SECRET!'))",
    "api_keys=['first', 'SECRET!']",
    "OPENAI_API_KEY_2 = SECRET!",
    "Server=db;Uid=me;Pwd=a;SECRET!;Port=1",
    "postgres://me:a/SECRET!@db/runs",
    "redis://:a@SECRET!@cache:6379",
    "https://host/a?v=1&access_token=SECRET!&page=2",
    "serve --api-keys first SECRET! --port 1",
    "rails --secret_key_base SECRET!",
    "Command '['upload', '--token', 'SECRET!']' returned 1",
    "/data/token=SECRET!/part-0",
    "hf_SECRET!",
    "-----BEGIN RSA PRIVATE KEY-----\nSECRET!\n-----END RSA PRIVATE KEY-----",
)


def new_secret(source):
    """Nothing in its own shape gives it away."""
    return "".join(source.choices(string.ascii_lowercase + string.digits, k=16)) + "7"
