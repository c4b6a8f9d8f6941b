"""Reads the part of cinch's configuration that the PyTorch trainer implements, with cinch's defaults.

Any other key is an error: ignoring one would compare two different training runs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import yaml

from tools.convert.pytorch.cinch_settings import SECTIONS, Settings, with_kind

Tree = dict[str, Any]
Section = TypeVar("Section")

PRESETS = Path(__file__).resolve().parents[2] / "configs"
MAX_EXTENDS = 8
DESIGN_NAMES = ("pre_ln", "sandwich", "lns", "deepnorm", "keel", "moda", "hc", "mhc", "block_attnres", "full_attnres")
PATH_KEYS = ("model.init_from", "data.train")
# These say how or where cinch runs, and do not change what it computes.
LAYOUT_KEYS = ("parallel", "checkpoint", "log", "device", "threads", "output", "train.recompute", "train.deterministic")


class ConfigError(Exception):
    """The configuration is wrong, or asks for something that this trainer lacks."""


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    layers: int
    z_loss: float = 0.0
    init_from: str | None = None


@dataclass(frozen=True)
class Data:
    train: str
    sequence: int
    shuffle: bool = True


@dataclass(frozen=True)
class Train:
    steps: int
    batch: int
    micro_batch: int = 1
    seed: int = 0
    precision: str = "auto"


@dataclass(frozen=True)
class Schedule:
    kind: str = "constant"
    warmup: int = 0
    decay: int = 0
    final_ratio: float = 0.0
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0


@dataclass(frozen=True)
class Optimizer:
    lr: float
    weight_decay: float
    schedule: Schedule
    kind: str = "adamw"
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8
    decay_norms: bool = False
    clip: float = 1.0
    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class Config:
    model: Model
    data: Data
    train: Train
    optimizer: Optimizer


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Reads the file and applies `key=value` overrides as cinch does."""
    tree: Tree = _without_nulls(_read(path))
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise ConfigError(f"expected key=value, got '{override}'")
        _assign(tree, key, _without_nulls(_parse(value)))
    for key in LAYOUT_KEYS:
        _assign(tree, key, None)

    tree["model"] = _model(tree.get("model", {}))
    tree["data"] = _build(Data, "data", tree.get("data", {}))
    tree["train"] = _build(Train, "train", tree.get("train", {}))
    tree["optimizer"] = _optimizer(tree.get("optimizer", {}))
    config = _build(Config, "the configuration", tree)
    _check(config)
    return config


def _read(path: Path, depth: int = 0) -> Tree:
    """The file over what it `extends`: a file beside it, or a preset."""
    tree: Tree = _parse(path.read_text())
    for key in PATH_KEYS:
        section, name = key.split(".")
        if isinstance((tree.get(section) or {}).get(name), str):
            tree[section][name] = str(path.parent / tree[section][name])
    base = tree.pop("extends", None)
    if base is None:
        return tree
    if depth == MAX_EXTENDS:
        raise ConfigError(f"{path}: `extends` goes more than {MAX_EXTENDS} files deep")
    beside = path.parent / base
    return _merged(_read(beside if beside.is_file() else PRESETS / f"{base}.yaml", depth + 1), tree)


def _merged(base: Tree, top: Tree) -> Tree:
    maps = [key for key in top if isinstance(top[key], dict) and isinstance(base.get(key), dict)]
    return base | top | {key: _merged(base[key], top[key]) for key in maps}


def _without_nulls(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without_nulls(value) for key, value in node.items() if value is not None}


def _parse(text: str) -> Any:
    """YAML, with 1e-10 as a number: PyYAML follows YAML 1.1, where a float needs a dot."""

    def convert(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: convert(value) for key, value in node.items()}
        if isinstance(node, list):
            return [convert(value) for value in node]
        if isinstance(node, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", node):
            return float(node)
        return node

    return convert(yaml.safe_load(text))


def _assign(tree: Tree, key: str, value: Any) -> None:
    """Sets a dotted key; None removes it."""
    *parents, name = key.split(".")
    for parent in parents:
        tree = tree.get(parent, {}) if value is None else tree.setdefault(parent, {})
        if not isinstance(tree, dict):
            raise ConfigError(f"cannot set {key}: {parent} is not a mapping")
    if value is None:
        tree.pop(name, None)
    else:
        tree[name] = value


def _build(section: type[Section], name: str, values: Tree) -> Section:
    unknown = values.keys() - {field.name for field in fields(section)}  # type: ignore[arg-type]
    if unknown:
        raise ConfigError(f"unsupported in {name}: {', '.join(sorted(unknown))}")
    try:
        return section(**values)
    except TypeError as error:
        raise ConfigError(f"{name} is incomplete: {error}") from error


def _sizes(values: Tree) -> Tree:
    """Takes the keys that give the layers' sizes out of `values`."""
    if missing := {"width", "layers", "heads"} - values.keys():
        raise ConfigError(f"model is incomplete: it lacks {', '.join(sorted(missing))}")
    reference, heads, size = values["width"], values.pop("heads"), values.pop("head_size", None)
    kv_heads, widths = values.pop("kv_heads", heads), values.pop("widths", [reference] * values["layers"])
    if not isinstance(widths, list) or len(widths) != values["layers"]:
        raise ConfigError("model.widths must list one width per layer; `cinch plan CONFIG --json` gives them")
    if "moe" in values and values.keys() & {"mlp_ratio", "mlp_inner"}:
        raise ConfigError("experts replace the MLP; set model.moe.inner, not model.mlp_ratio or model.mlp_inner")
    ratio = values.pop("mlp_ratio", 4)
    inner = values["moe"].get("inner") if "moe" in values else values.pop("mlp_inner", None)
    if any(isinstance(value, list) for value in (heads, kv_heads, size, inner)):
        raise ConfigError("unsupported in model: lists of heads, head sizes or inner sizes")
    return {
        "widths": widths,
        "inners": [round(width * inner / reference if inner else width * ratio) for width in widths],
        "attention_shapes": [[heads, kv_heads, size or width // heads] for width in widths],
    }


def _model(values: Tree) -> Model:
    scaling = with_kind(values.get("scaling", {}))
    if scaling.get("kind") == "mup" and {"init_std", "width_mult", "embedding_mult", "residual_mult"} - scaling.keys():
        raise ConfigError("model.scaling: mup needs init_std, width_mult, embedding_mult and residual_mult")
    if "bias_rate" in values.get("moe", {}):
        values["moe"].setdefault("aux_weight", 0)
    sizes = _sizes(values)
    for name in SECTIONS.keys() & values.keys():
        values[name] = _build(SECTIONS[name], f"model.{name}", with_kind(values[name]))
    return _build(Model, "model", values | sizes)


def _optimizer(values: Tree) -> Optimizer:
    schedule = with_kind(values.get("schedule", {}))
    if schedule.get("kind") == "cosine":
        schedule.setdefault("final_ratio", 0.1)
    if schedule.get("kind") == "power" and not schedule.keys() >= {"a", "b", "c"}:
        raise ConfigError("optimizer.schedule: power needs a, b and c")
    defaults = {"weight_decay": 0.0 if values.get("kind") == "sgd" else 0.01}
    resolved = {"schedule": _build(Schedule, "optimizer.schedule", schedule)}
    return _build(Optimizer, "optimizer", defaults | values | resolved)


def _check_residual(model: Model) -> None:
    residual = model.residual
    if residual.block is not None and (residual.kind != "block_attnres" or residual.block < 1):
        raise ConfigError("model.residual.block is for block_attnres, and at least 1")
    if residual.sum_before_norm and residual.kind != "hc":
        raise ConfigError("model.residual.sum_before_norm is for hc")
    if residual.kind != "pre_ln" and model.expand != "carry":
        raise ConfigError(f"model.residual: {residual.kind} takes only model.expand: carry")
    if residual.kind == "moda" and len(set(model.widths)) > 1:
        raise ConfigError("model.residual: moda needs one width in all layers")


def _check(config: Config) -> None:
    model = config.model
    for key, value, supported in (
        ("model.kind", model.kind, ("transformer",)),
        ("model.expand", model.expand, ("carry", "zero", "project", "project_all")),
        ("model.residual", model.residual.kind, DESIGN_NAMES),
        ("model.moe.balance", model.moe.balance if model.moe else "sequence", ("sequence", "micro_batch", "replicas")),
        ("model.scaling.kind", model.scaling.kind, ("standard", "mup")),
        ("train.precision", config.train.precision, ("auto", "fp32", "bf16")),
        ("optimizer.kind", config.optimizer.kind, ("adamw", "sgd")),
        ("optimizer.schedule.kind", config.optimizer.schedule.kind, ("constant", "power", "cosine", "wsd")),
    ):
        if value not in supported:
            raise ConfigError(f"{key} is '{value}'; supported: {', '.join(supported)}")
    _check_residual(model)
    if model.moe and not 1 <= model.moe.top_k <= model.moe.experts:
        raise ConfigError("model.moe.top_k must be from 1 to model.moe.experts")
    if config.data.shuffle or not str(config.data.train).endswith(".npy"):
        raise ConfigError("data.train must be one .npy file, with data.shuffle: false")
    if config.train.batch % config.train.micro_batch:
        raise ConfigError("train.micro_batch must divide train.batch")
