"""Measures what training does to each tensor, from the checkpoints of single steps."""

import shutil

import numpy as np
from harness import checkpoint, read_checkpoint, write_safetensors


def after_a_step(cinch, recipe, optimizer):
    cinch.train(recipe, "train.steps=1 optimizer.clip=0 optimizer.weight_decay=0 output=step", optimizer)
    states = read_checkpoint(checkpoint(1, "step"))
    shutil.rmtree("step")
    return {state: {name: values.astype(float) for name, values in of.items()} for state, of in states.items()}


def start_of(cinch, recipe):
    """The initial weights, and the first batch's gradients."""
    states = after_a_step(cinch, recipe, "optimizer.lr=0 optimizer.betas=[0,0]")
    return states["weights"], states["adam_mean"]


def scrambled(recipe, weights):
    """The recipe on noisy weights. Initial zeros and symmetries would leave some tensors with nothing to measure."""
    random = np.random.default_rng(1)
    noisy = {name: np.float32(random.normal(0.1 * values, 0.3)) for name, values in weights.items()}
    write_safetensors("noisy.safetensors", noisy)
    return f"{recipe} model.init_from=noisy.safetensors"


class FirstStep:
    """Each method gives a factor on the setting, by tensor."""

    def __init__(self, cinch, recipe, lr=0.5):
        self.cinch, self.recipe, self.lr = cinch, recipe, lr
        self.weights, self.gradients = start_of(cinch, recipe)
        # Without eps, Adam's first step is the learning rate times the gradient's sign.
        self.signed = self.moves("optimizer.eps=1e-16")

    def moves(self, optimizer):
        """Over the learning rate, and against the gradient."""
        after = after_a_step(self.cinch, self.recipe, f"optimizer.lr={self.lr} {optimizer}")["weights"]
        return {name: (values - after[name]) / self.lr for name, values in self.weights.items()}

    def adam_rates(self):
        return {name: np.abs(move).max() for name, move in self.signed.items()}

    def sgd_rates(self):
        return {name: slope(self.gradients[name], move) for name, move in self.moves("optimizer.kind=sgd").items()}

    def decays(self):
        moves, rates = self.moves("optimizer.eps=1e-16 optimizer.weight_decay=1"), self.adam_rates()
        return {name: slope(self.weights[name], moves[name] - self.signed[name]) / rates[name] for name in moves}

    def epsilons(self, eps=0.01):
        found, rates = {}, self.adam_rates()
        for name, move in self.moves(f"optimizer.eps={eps}").items():
            largest = np.abs(self.gradients[name]).max()
            found[name] = largest * (rates[name] / np.abs(move).max() - 1) / eps
        return found


def slope(x, y):
    return np.vdot(x, y) / np.vdot(x, x)
