"""A Hugging Face tokenizer, or bytes, with its end-of-document token and chat template."""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from megapack.errors import UserError
from megapack.hf.hub import fetch, read_json

BYTES = "bytes"
BYTES_END = 255  # never occurs in UTF-8, so the vocabulary stays at 256
KEY = "data.tokenizer"
COPIED_FILES = ["special_tokens_map.json", "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"]
FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "config.json", "generation_config.json"]
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
DEFAULT_CHAT_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: tokenizers.Tokenizer
    special: dict[str, str]  # eos_token, and bos_token, pad_token and unk_token where there are such
    chat_template: str
    folder: Path | None

    @property
    def vocab(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def special_id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    def vocabulary_digest(self) -> str:
        """Equal for tokenizers whose ids mean the same. They may still name their special tokens differently."""
        special = self.backend.get_added_tokens_decoder()
        words = sorted((number, word) for word, number in self.backend.get_vocab().items() if number not in special)
        return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]

    def save(self, out: Path) -> None:
        """As files that transformers' AutoTokenizer loads."""
        settings: dict[str, Any] = {}
        if self.folder is not None:
            settings = read_json(self.folder / "tokenizer_config.json")
            for name in COPIED_FILES:
                if (self.folder / name).is_file():
                    shutil.copyfile(self.folder / name, out / name)
        # With no class, transformers would take the model's, and rebuild this tokenizer as Llama's.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings, **self.special}
        settings["chat_template"] = settings.get("chat_template") or self.chat_template
        (out / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        (out / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        (out / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")


def load_tokenizer(name: str | None) -> Tokenizer:
    if name is None or name == BYTES:
        return _byte_tokenizer()
    path = Path(name).expanduser()
    if not path.is_file():
        path = fetch(name, FILES + COPIED_FILES, KEY) / "tokenizer.json"
    if not path.is_file():
        raise UserError(
            f"{KEY}={name} has no tokenizer.json. Load it with transformers' AutoTokenizer and call "
            f"`save_pretrained`, or set {KEY} to another tokenizer or to `bytes`."
        )
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer that can be read: {error}. Download it again.") from None
    backend.no_truncation()
    backend.no_padding()
    settings = read_json(path.parent / "tokenizer_config.json")
    special = _special_tokens(backend, path.parent, settings)
    if "eos_token" not in special:
        raise UserError(f'{KEY}={name} has no end-of-document token. Name one as "eos_token" in tokenizer_config.json.')
    name = str(Path(name).expanduser().absolute()) if Path(name).expanduser().exists() else name
    return Tokenizer(name, backend, special, _chat_template(path.parent, settings), path.parent)


def _special_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    older = read_json(folder / "special_tokens_map.json")
    special = {}
    for role in ("eos_token", "bos_token", "pad_token", "unk_token"):
        token = settings.get(role) or older.get(role)
        choices = [token.get("content") if isinstance(token, dict) else token]
        if role == "eos_token" and token is None:
            number = read_json(folder / "config.json").get("eos_token_id")
            choices = [backend.id_to_token(number) if isinstance(number, int) else None, *USUAL_END_TOKENS]
        if known := [choice for choice in choices if choice and backend.token_to_id(choice) is not None]:
            special[role] = known[0]
    return special


def _chat_template(folder: Path, settings: dict[str, Any]) -> str:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return template or DEFAULT_CHAT_TEMPLATE


def _byte_tokenizer() -> Tokenizer:
    end = USUAL_END_TOKENS[0]
    words = {f"<0x{byte:02X}>": byte for byte in range(BYTES_END)} | {end: BYTES_END}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    backend.add_special_tokens([end])
    return Tokenizer(BYTES, backend, {"eos_token": end}, DEFAULT_CHAT_TEMPLATE, None)
