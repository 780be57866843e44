"""What looks like a secret: a file or a variable by its name, and a URL by its password."""

from __future__ import annotations

import re

from pathspec import GitIgnoreSpec

FILES = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
        *(".aws/", ".azure/", ".docker/", ".gnupg/", ".kube/", ".ssh/", "credentials.json"),
        *("*.key", "*.pem", "*.p12", "*.pfx", "id_rsa", "id_ecdsa", "id_ed25519"),
        *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "*.tfstate"),
        *("**/huggingface/token", "**/huggingface/stored_tokens", "**/.config/gcloud/"),
        *(".pgpass", ".yatai.yaml", "kaggle.json"),
        *("!.env.example", "!.env.sample", "!.env.template"),
    ]
)
_NAME = re.compile(r"(?i)(token|secret|password|passwd|apikey|_key)$")
# Over HTTP, a user with no password is most often a token. `${NAME}` stands for a secret.
_URL = re.compile(r"https?://[^/@\s{]+@|://[^/@\s:]*:(?!x-oauth-basic)[^/@\s{]+@")


def has_password(text: str) -> bool:
    return bool(_URL.search(text))


def is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(value and (_NAME.search(name) or has_password(value)))
