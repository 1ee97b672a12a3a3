"""`megapack export`: a run's latest checkpoint as a folder that transformers loads.

One process does it, holding one shard at a time. The files are written aside and then moved in, config.json last, so
a folder that loads is whole. They replace nothing but an earlier export of the same run.
"""

from __future__ import annotations

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from megapack.data.config import as_list
from megapack.data.indexed import read_meta
from megapack.data.paths import locate
from megapack.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from megapack.errors import UserError
from megapack.hf.config import ExportConfig
from megapack.hf.hub import fetch, read_json
from megapack.hf.llama import tensor_shapes, to_hf
from megapack.hf.load import SHARD_INDEX, SINGLE_FILE

if TYPE_CHECKING:
    from megapack.config.schema import Config

EXPORT_VERSION = 1
RECEIPT = "megapack_export.json"
PARTIAL = ".megapack_export.partial"
ReadWeights = Callable[[list[str]], Mapping[str, torch.Tensor]]


def export(config: Config) -> None:
    from megapack.checkpoint.store import open_latest

    if not config.run.dir or not config.export.out:
        key = "export.out" if config.run.dir else "run.dir"
        raise UserError(f"{key} is not set. For example: megapack export run.dir=runs/first export.out=my-model")
    out, run_dir = Path(config.export.out).expanduser().resolve(), Path(config.run.dir).expanduser()
    run = hashlib.sha256(bytes(run_dir.resolve())).hexdigest()[:16]
    _check_replaceable(out, run)
    saved = open_latest(run_dir)
    tokenizer = load_tokenizer(config.data.tokenizer) if config.data.tokenizer else _tokenizer_of(saved.config)
    try:
        new = out / PARTIAL
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir(parents=True)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, new, ignore_errors=True)
            write_model(new, saved.config, saved.read_weights, tokenizer, config.export)
            files = sorted(path.name for path in new.iterdir())
            _write_json(new / RECEIPT, {"version": EXPORT_VERSION, "run": run, "step": saved.step, "files": files})
            for path in sorted({*out.iterdir()} - {new}, key=_arrival, reverse=True):
                path.unlink()
            for path in sorted(new.iterdir(), key=_arrival):
                path.rename(out / path.name)
    except (OSError, SafetensorError) as error:
        raise UserError(f"export.out={out} cannot be written: {error}. Free space, or choose another place.") from None
    words = f"with the tokenizer {tokenizer.name}" if tokenizer else "without a tokenizer"
    print(f"Exported step {saved.step} of {config.run.dir} to {config.export.out}, {words}")


def _arrival(path: Path) -> int:
    return {RECEIPT: 0, "config.json": 2}.get(path.name, 1)


def write_model(
    out: Path, run: Mapping[str, Any], read: ReadWeights, tokenizer: Tokenizer | None, options: ExportConfig
) -> None:
    """`run` is the run's config."""
    model = run["model"]
    dtype = _write_weights(out, tensor_shapes(model), read, options)
    ids = {f"{role}_id": tokenizer and tokenizer.special_id(role) for role in ("bos_token", "eos_token", "pad_token")}
    positions, generation = run["data"]["context"], dict(ids)
    if tokenizer is not None:
        tokenizer.save(out)
        if tokenizer.vocab > model["vocab"]:
            print(f"Warning: the tokenizer has {tokenizer.vocab:,} tokens, and the model only {model['vocab']:,}")
        if tokenizer.folder is not None:  # it may list more tokens that end a turn
            generation |= read_json(tokenizer.folder / "generation_config.json")
            generation.pop("_from_model_config", None)
    if model["from_pretrained"]:
        positions = max(positions, _pretrained_positions(model["from_pretrained"]))
    # transformers would keep the padding token's embedding from learning, as megapack has not.
    extras = {**ids, "pad_token_id": None, "max_position_embeddings": positions, "torch_dtype": dtype, "dtype": dtype}
    _write_json(out / "config.json", to_hf(model) | extras)
    _write_json(out / "generation_config.json", generation)


def _write_weights(out: Path, shapes: dict[str, tuple[int, ...]], read: ReadWeights, options: ExportConfig) -> str:
    norm = "model.norm.weight"
    dtype = read([norm])[norm].dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = options.shard_gib * 2**30
        shards[-1].append(name)
        room -= size
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: tensor.to(dtype).contiguous() for name, tensor in read(names).items()}
        save_file(tensors, out / file, metadata={"format": "pt"})
        (out / file).chmod(out.stat().st_mode & 0o666)  # safetensors lets only the owner read
        places |= dict.fromkeys(names, file)
        del tensors
    if len(shards) > 1:
        _write_json(out / SHARD_INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})
    return str(dtype).removeprefix("torch.")


def _tokenizer_of(run: Mapping[str, Any]) -> Tokenizer | None:
    """The one that `prepare` noted beside the data, which also has the chat template in use; else the run's own."""
    name, entries = run["data"]["tokenizer"], as_list(run["data"]["path"])
    if not entries and not run["model"]["from_pretrained"]:
        name = BYTES  # the built-in corpus uses no other
    problem = "the run's data does not say which it used"
    try:
        prefixes, _ = locate(entries[0], "data.path") if entries else ([], [])
        noted = read_meta(prefixes[0]).get("tokenizer") if prefixes else name or BYTES
    except UserError as error:
        noted, problem = None, str(error)
    for choice in filter(None, [noted, name]):
        try:
            return load_tokenizer(choice)
        except UserError as error:
            problem = str(error)
    print(f"Warning: no tokenizer was found ({problem}). To include one, export again with data.tokenizer=NAME.")
    return None


def _pretrained_positions(name: str) -> int:
    """Fine-tuning on short records does not shorten the model's context."""
    try:
        config = read_json(fetch(name, ["config.json"], "model.from_pretrained") / "config.json")
    except UserError:
        print(f"Warning: {name} was not found, so max_position_embeddings is the run's data.context")
        return 0
    return config.get("max_position_embeddings") or 0


def _check_replaceable(out: Path, run: str) -> None:
    receipt = read_json(out / RECEIPT)
    ours = {PARTIAL, RECEIPT, *receipt["files"]} if receipt.get("run") == run else {PARTIAL}
    if out.exists() and not (out.is_dir() and all(path.name in ours for path in out.iterdir())):
        raise UserError(
            f"export.out={out} exists, and holds more than an earlier export of this run. "
            "Choose another folder, or remove this one."
        )


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
