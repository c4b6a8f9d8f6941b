"""The ten designs and their analyses in NumPy and f64, from their equations. Arrays are [windows, T, width]."""

import itertools
import math
from types import SimpleNamespace

import numpy as np

STREAMS = 4
MIXER_EPS = 1e-5


def rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def softmax(x):
    return np.exp(log_softmax(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def fit(x, width):
    """Cut, or padded with zeros."""
    return np.concatenate([x, np.zeros((*x.shape[:-1], max(0, width - x.shape[-1])))], -1)[..., :width]


def with_front(x, front):
    return np.concatenate([front, x[..., front.shape[-1] :]], -1)


def rope(x):
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 10000.0 ** (-np.arange(half) / half)
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1)


def sinkhorn(logits):
    m = softmax(logits) + 1e-6
    m /= m.sum(-2, keepdims=True) + 1e-6
    for _ in range(19):
        m /= m.sum(-1, keepdims=True) + 1e-6
        m /= m.sum(-2, keepdims=True) + 1e-6
    return m


def sub(k):
    return f"model.layers.{k // 2}.{'mlp' if k % 2 else 'self_attn'}."


class Pass:
    """One forward pass, which notes all that the analyses need. `settings` is the model section of config.yaml."""

    def __init__(self, settings, weights, ids, skip=None, swap=(), eos=None):
        residual, scaling = settings["residual"], settings["scaling"]
        self.options = residual if isinstance(residual, dict) else {"kind": residual}
        self.kind, self.settings, self.skip = self.options["kind"], settings, skip
        self.layers, self.d, self.eps = settings["layers"], settings["width"], float(settings["norm_eps"])
        self.widths = [len(weights[f"model.layers.{i}.input_layernorm.weight"]) for i in range(self.layers)]
        self.widest = max(self.d, *self.widths)
        self.mup, self.mult = scaling["kind"] == "mup", scaling.get("residual_mult", 1)
        self.w = {name: values.astype(np.float64) for name, values in weights.items()}
        self.origin = dict(zip(swap, reversed(swap), strict=True))
        if swap:
            self.swap(*swap)
        self.head = self.w.get("lm_head.weight", self.w["model.embed_tokens.weight"]).T / scaling.get("width_mult", 1)
        self.targets = ids[:, 1:]
        document = np.cumsum(ids[:, :-1] == eos, -1) - (ids[:, :-1] == eos)
        self.visible = np.tril(document[:, :, None] == document[:, None, :])[:, None]
        self.states, self.finished, self.pairs, self.mixers, self.mixings, self.hidden = [], [], [], [], [], []
        embedded = fit(scaling.get("embedding_mult", 1) * self.w["model.embed_tokens.weight"][ids[:, :-1]], self.widest)
        family = self.sources if "attnres" in self.kind else self.streams if "hc" in self.kind else self.one_stream
        family(embedded)

    def swap(self, i, j):
        def tensors(layer):
            prefix, after = f"model.layers.{layer}.", self.mixer_name(2 * layer + 2)
            own = {n.removeprefix(prefix): n for n in self.w if n.startswith(prefix)}
            own = {rest: n for rest, n in own.items() if not rest.startswith(("self_attn.depth.", "expand."))}
            return own | {end: after + end for end in ("query", "key_gain") if after + end in self.w}

        a, b = tensors(i), tensors(j)
        for key in a.keys() & b.keys():
            if self.w[a[key]].shape == self.w[b[key]].shape:
                self.w[a[key]], self.w[b[key]] = self.w[b[key]], self.w[a[key]]

    def gain(self, k):
        return self.w[f"model.layers.{k // 2}.{'post_attention' if k % 2 else 'input'}_layernorm.weight"]

    def attention(self, k, u):
        size = u.shape[-1] // self.settings["heads"]
        q, key, v = ((u @ self.w[f"{sub(k)}{n}_proj.weight"].T).reshape(*u.shape[:2], -1, size) for n in "qkv")
        group = q.shape[2] // key.shape[2]
        q = rope(q) / (size if self.mup else math.sqrt(size))
        scores = np.where(self.visible, np.einsum("bthc,bshc->bhts", q, rope(key).repeat(group, 2)), -np.inf)
        listed = [np.einsum("bthc,bthc->bht", q, keys.repeat(group, 2))[..., None] for keys, _ in self.pairs]
        p = softmax(np.concatenate([*listed, scores], -1))
        out = np.einsum("bhts,bshc->bthc", p[..., len(listed) :], v.repeat(group, 2))
        for index, (_, values) in enumerate(self.pairs):
            out += np.einsum("bht,bthc->bthc", p[..., index], values.repeat(group, 2))
        if self.kind == "moda":
            self.pairs.append((key, v))
        return out.reshape(u.shape) @ self.w[sub(k) + "o_proj.weight"].T

    def swiglu(self, prefix, u):
        gate = u @ self.w[prefix + "gate_proj.weight"].T
        hidden = gate * sigmoid(gate) * (u @ self.w[prefix + "up_proj.weight"].T)
        return hidden, hidden @ self.w[prefix + "down_proj.weight"].T

    def mlp(self, k, u):
        if sub(k) + "depth_kv.weight" in self.w:
            size = self.d // self.settings["heads"]
            both = (u @ self.w[sub(k) + "depth_kv.weight"].T).reshape(*u.shape[:2], -1, size)
            self.pairs.append(np.split(both, 2, 2))
        if "moe" not in self.settings:
            hidden, out = self.swiglu(sub(k), u)
            self.hidden.append((hidden, None))
            return out
        logits = u @ self.w[sub(k) + "gate.weight"].T
        chosen = logits >= np.sort(logits)[..., -self.settings["moe"]["top_k"], None]
        p = softmax(np.where(chosen, logits, -np.inf))
        experts = [self.swiglu(f"{sub(k)}experts.{e}.", u) for e in range(p.shape[-1])]
        self.hidden.append((np.concatenate([h * chosen[..., e, None] for e, (h, _) in enumerate(experts)], -1), chosen))
        return sum(p[..., e, None] * out for e, (_, out) in enumerate(experts))

    def branch(self, k, u):
        return self.mult * (self.mlp if k % 2 else self.attention)(k, u)

    def finish(self, r, eps):
        r = with_front(r, self.w["model.norm.weight"] * rms(r[..., : self.widths[-1]], eps))
        return self.expand(r, "model.expand.weight", self.widths[-1])[..., : self.d]

    def expand(self, r, name, before):
        if name not in self.w:
            return r
        new = r[..., :before] @ self.w[name].T
        return with_front(r, new if self.settings["expand"] == "project_all" else np.dstack([r[..., :before], new]))

    def update(self, k, x):
        if self.kind == "deepnorm":
            y = (2 * self.layers) ** 0.25 * x + self.branch(k, x)
            return self.gain(k) * rms(y - y.mean(-1, keepdims=True), self.eps)
        u = self.gain(k) * rms(x, self.eps)
        y = self.branch(k, u / math.sqrt(self.origin.get(k // 2, k // 2) + 1) if self.kind == "lns" else u)
        if self.kind == "sandwich":
            return x + self.w[sub(k) + "post_norm.weight"] * rms(y, self.eps)
        if self.kind == "keel" and k > 0:
            return self.w[sub(k) + "post_norm.weight"] * rms((2 * self.layers if k > 1 else 1) * x + y, self.eps)
        return x + y

    def one_stream(self, r):
        self.states.append(r)
        for layer, (before, width) in enumerate(itertools.pairwise([self.d, *self.widths])):
            r = self.expand(r, f"model.layers.{layer}.expand.weight", before)
            if self.settings["expand"] == "zero" and width > before:
                r = with_front(r, fit(r[..., :before], width))
            if layer == self.skip and self.kind == "moda":
                zeros = np.zeros((*r.shape[:2], self.settings["kv_heads"], self.d // self.settings["heads"]))
                self.pairs += [(zeros, zeros)] * 2
            for k in () if layer == self.skip else (2 * layer, 2 * layer + 1):
                r = with_front(r, self.update(k, r[..., :width]))
            self.states.append(r)
        self.finished = [self.finish(state, self.eps) for state in self.states]

    def routes(self, k, x):
        """The weights to read and to write with, and the mixing matrix [to, from]."""
        w = {name.removeprefix(f"{sub(k)}{self.kind}."): values for name, values in self.w.items()}
        if self.kind == "hc":
            z = rms(x, 1e-8)
            a = w["mix_static"] + w["mix_scale"] * np.tanh(z @ w["mix_proj.weight"].T)
            b = w["write_static"] + w["write_scale"] * np.tanh(z @ w["write_proj.weight"][0])
            return a[..., 0], b, a[..., 1:].swapaxes(-1, -2)
        m = rms(x.reshape(*x.shape[:2], -1), 1e-6) @ w["proj.weight"].T
        m = np.repeat(w["scale"], [STREAMS, STREAMS, STREAMS**2]) * m + w["bias"]
        read, write, mix = np.split(m, [STREAMS, 2 * STREAMS], -1)
        return sigmoid(read), 2 * sigmoid(write), sinkhorn(mix.reshape(*x.shape[:2], STREAMS, STREAMS))

    def streams(self, embedded):
        r = np.stack([embedded] * STREAMS, 2)
        for layer in range(self.layers + 1):
            self.states.append(r.reshape(*r.shape[:2], -1))
            if self.kind == "hc" and not self.options.get("sum_before_norm"):
                self.finished.append(sum(self.finish(r[:, :, i], self.eps) for i in range(STREAMS)))
            else:
                self.finished.append(self.finish(r.sum(2) if self.kind == "hc" else r.mean(2), self.eps))
            for k in () if layer in (self.skip, self.layers) else (2 * layer, 2 * layer + 1):
                x = r[..., : self.widths[layer]]
                read, write, mix = self.routes(k, x)
                y = self.branch(k, self.gain(k) * rms((read[..., None] * x).sum(2), self.eps))
                r = with_front(r, mix @ x + write[..., None] * y[:, :, None])
                self.mixings.append(mix)

    def mixer_name(self, k):
        return "model.depth." if k == 2 * self.layers else sub(k) + "depth."

    def mix(self, k, sources):
        query = self.w[self.mixer_name(k) + "query"] * self.w[self.mixer_name(k) + "key_gain"]
        p = softmax(np.stack([rms(y[..., : len(query)], MIXER_EPS) @ query for y in sources], -1))
        self.mixers.append(p.mean((0, 1)))
        return sum(p[..., i, None] * y for i, y in enumerate(sources))

    def sources(self, embedded):
        block, sources, mixed = self.options.get("block", 1), [embedded], embedded
        for layer in range(self.layers + 1):
            boundary = 2 * layer % block == 0 or layer == self.layers
            if layer > 0:
                mixed = sources[-1] if boundary and layer - 1 == self.skip else self.mix(2 * layer, sources)
            self.states.append(mixed if boundary else sources[-1])
            self.finished.append(self.finish(mixed, MIXER_EPS))
            if layer == self.skip == 0:
                sources.append(embedded)
            for k in () if layer in (self.skip, self.layers) else (2 * layer, 2 * layer + 1):
                u = (self.mix(k, sources) if k % 2 else mixed)[..., : self.widths[layer]]
                y = fit(self.branch(k, self.gain(k) * rms(u, MIXER_EPS if k else self.eps)), self.widest)
                sources.append(y if k % block == 0 else sources.pop() + y)

    def log_chances(self, cut=-1):
        return log_softmax(self.finished[cut] @ self.head)

    def loss(self, cut=-1, pad=None):
        return -np.take_along_axis(self.log_chances(cut), self.targets[..., None], -1)[self.targets != pad].mean()


def entropy(parts):
    p = parts / parts.sum(-1, keepdims=True)
    return -(p * np.log(np.where(p > 0, p, 1))).sum(-1)


def pairs_of(size, score, gap=1):
    return np.array([[score(i, j) if j >= i + gap else np.nan for j in range(size)] for i in range(size)])


def norm(x):
    return np.linalg.norm(x, axis=-1)


def angular(model):
    z = model.intact.states

    def distance(i, j):
        return np.arccos(np.clip((z[i] * z[j]).sum(-1) / norm(z[i]) / norm(z[j]), -1, 1)).mean() / np.pi

    return {"matrix": pairs_of(len(z), distance)}


def causal(model):
    intact = np.diff(model.intact.states, axis=0)
    changed = [np.diff(model.run(skip=s).states, axis=0) for s in range(len(intact))]
    return {"matrix": pairs_of(len(intact), lambda s, i: (norm(changed[s][i] - intact[i]) / norm(intact[i])).mean())}


def permutation(model):
    widths, loss = model.intact.widths, model.intact.loss(pad=model.pad)

    def score(i, j):
        return abs(model.run(swap=(i, j)).loss(pad=model.pad) - loss) / loss if widths[i] == widths[j] else np.nan

    return {"loss": loss, "matrix": pairs_of(len(widths), score)}


def pruning(model):
    loss = model.intact.loss(pad=model.pad)
    skipped = [model.run(skip=s).loss(pad=model.pad) for s in range(model.intact.layers)]
    return {"loss": loss, "increase": np.array(skipped) - loss}


def lens(model):
    cuts = range(model.intact.layers + 1)
    logs = [model.intact.log_chances(cut) for cut in cuts]
    tops = [log >= np.sort(log)[..., -5, None] for log in logs]
    return {
        "cross_entropy": [model.intact.loss(cut, model.pad) for cut in cuts],
        "kl": [(np.exp(logs[-1]) * (logs[-1] - log)).sum(-1).mean() for log in logs],
        "top5": [(top & tops[-1]).sum(-1).mean() / 5 for top in tops],
    }


def routing(model):
    mixers = model.intact.mixers
    rows = [np.pad(p, (0, len(mixers[-1]) - len(p)), constant_values=np.nan) for p in mixers]
    return {"weights": rows, "block": model.intact.options.get("block", 1)}


def mixing(model):
    steps = model.intact.mixings

    def rank(first, last):
        product = steps[first]
        for step in steps[first + 1 : last + 1]:
            product = step @ product
        return np.exp(entropy(np.linalg.svd(product, compute_uv=False))).mean()

    return {"rank": pairs_of(len(steps), rank, gap=0)}


def matrix_entropy(model):
    intact = model.intact

    def of(state, width):
        z = state.reshape(*state.shape[:2], -1, intact.widest)[..., :width].reshape(*state.shape[:2], -1)
        return entropy(np.linalg.svd(z, compute_uv=False) ** 2).mean() / math.log(min(z.shape[1:]))

    return {
        "entropy": [of(state, intact.widest) for state in intact.states],
        "written": [of(*pair) for pair in zip(intact.states, [intact.d, *intact.widths], strict=True)],
    }


def units(model):
    energies = [(hidden**2).sum((0, 1)) for hidden, _ in model.intact.hidden]
    found = {
        "evenness": [np.exp(entropy(e)) / len(e) for e in energies],
        "participation_ratio": [1 / np.sum((e / e.sum()) ** 2) for e in energies],
        "participation": [1 / (1 + e.var() / e.mean() ** 2) for e in energies],
        "idle": [(e <= model.threshold * e.mean()).mean() for e in energies],
    }
    if "moe" not in model.intact.settings:
        return found
    counts = np.array([chosen.sum((0, 1)) for _, chosen in model.intact.hidden])
    shares = counts / counts.sum(-1, keepdims=True)
    return found | {"expert_shares": shares, "expert_evenness": np.exp(entropy(counts)) / counts.shape[1]}


ANALYSES = {f.__name__: f for f in (angular, causal, permutation, pruning, lens, routing, mixing, units)}
ANALYSES["entropy"] = matrix_entropy


def expected(name, found, settings, weights, tokens, eos=None, pad=None):
    """The figures of one analysis, on the windows that `found` names."""
    ids = np.stack([tokens[start : start + found["length"] + 1] for start in found["starts"]]).astype(int)

    def run(**surgery):
        return Pass(settings, weights, ids, eos=eos, **surgery)

    figures = ANALYSES[name](SimpleNamespace(run=run, intact=run(), pad=pad, threshold=found.get("threshold")))
    if "matrix" in figures:
        first = math.ceil(settings["layers"] / 4)
        late = figures["matrix"][first:, first:]
        late = late[~np.isnan(late)]
        figures |= {"first": first, "share": (late > found["threshold"]).mean() if late.size else np.nan}
    return figures
