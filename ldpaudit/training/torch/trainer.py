"""The trainer for torch modules.

The copy of a module that a run starts from.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError, describe, listing, suggestion
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.sklearn.parts import resamples
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Ints
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.settings import Training
from ldpaudit.training.findings import SHORTCUT_FAILED
from ldpaudit.training.torch import loop
from ldpaudit.training.torch.loop import (
    PLAIN,
    Inputs,
    Loss,
    Speed,
    as_inputs,
    choose_device,
    class_scores,
    isolated,
    speeds,
)
from ldpaudit.training.trainer import Fitted, Replaced, TrainingSet, model_errors


def starting_copy(original: nn.Module, options: Training) -> nn.Module:
    """On the CPU and in training mode, with `requires_grad` on just what is to be trained."""
    module = _copy(original)
    parameters = dict(module.named_parameters())
    if not parameters:
        raise InputError(
            "The torch module cannot be retrained: it has no parameters. Give the module as it "
            "was trained, or leave `train` out."
        )
    # A module with every gradient off was readied for serving, which says nothing of training.
    train_all = options.weights == "fresh" or not any(p.requires_grad for p in parameters.values())
    for parameter in parameters.values():
        parameter.grad = None
        if train_all and parameter.is_floating_point():
            parameter.requires_grad_(True)
    if options.weights == "fresh":
        _reinitialise(module)
    set_mode(module, training=True)
    _freeze(module, options.freeze)
    return module


def set_mode(module: nn.Module, *, training: bool) -> None:
    try:
        module.train(training)
    except NotImplementedError:  # An exported program has one mode.
        for layer in module.modules():
            layer.training = training


def _copy(original: nn.Module) -> nn.Module:
    try:
        module = copy.deepcopy(original)
    except Exception as error:
        raise InputError(
            f"The torch module cannot be retrained: it cannot be copied ({describe(error)}). Give "
            "one that `copy.deepcopy` accepts."
        ) from error
    theirs = {t.data_ptr() for t in chain(original.parameters(), original.buffers()) if t.numel()}
    if any(t.data_ptr() in theirs for t in chain(module.parameters(), module.buffers())):
        raise InputError(
            "The torch module cannot be retrained: a deep copy shares its weights, so training "
            "would change your module. Correct its `__deepcopy__`."
        )
    return module.cpu()


def _reinitialise(module: nn.Module) -> None:
    """Every value is first made NaN, so that one which no layer resets cannot go unnoticed."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter.fill_(torch.nan)
        module.apply(_reset)  # Children first, so that a parent has the last word.
    kept = [n for n, p in module.named_parameters() if not p.is_floating_point() or p.isnan().any()]
    if kept:
        raise InputError(
            f"The torch module cannot be retrained from fresh weights: nothing re-initialises "
            f"{listing(kept)}. Give the layer that holds each a `reset_parameters` method; for a "
            "TorchScript or .pt2 file, give the weights and a `factory`. Or set `weights` to "
            '"own", or leave `train` out.'
        )


def _reset(layer: nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(reset := getattr(layer, name, None)):
            reset()
            return


def _is_under(name: str, prefix: str) -> bool:
    return f"{name}.".startswith(prefix.removesuffix(".") + ".")


def _freeze(module: nn.Module, prefixes: Sequence[str]) -> None:
    layers = dict(module.named_modules(remove_duplicate=False))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    names = [name for name in (*layers, *parameters) if name]
    if unknown := [p for p in prefixes if not any(_is_under(name, p) for name in names)]:
        raise InputError(
            *(f"freeze: the module has no layer {p!r}. {suggestion(p, names)}" for p in unknown)
        )
    for prefix in prefixes:
        for name, parameter in parameters.items():
            if _is_under(name, prefix):
                parameter.requires_grad_(False)
        for name, layer in layers.items():
            if _is_under(name, prefix) and getattr(layer, "running_mean", None) is not None:
                layer.training = False
                if not isinstance(layer, torch.jit.ScriptModule):
                    layer.register_forward_pre_hook(_keep_statistics)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("freeze: no parameter is left to train. Freeze fewer layers.")


def _keep_statistics(layer: nn.Module, _: object) -> None:
    """Holds even where the user's own function calls `train()` on the whole module."""
    layer.training = False


_FEW_PARAMETERS = 100_000


class _DivergedError(InputError):
    """A shortcut may be the cause."""


def _diverged(where: str, data: TrainingSet) -> InputError:
    return _DivergedError(
        f"A training run with the {'forward' if data.label_noise else 'plain'} loss diverged: "
        f"{where} hold NaN or infinity, so no figures are given. Lower `learning_rate`, or scale "
        "the inputs."
    )


class TorchTrainer:
    takes_counts = False
    ignores_seed = False
    single_threaded = False
    why_no_forward: str | None = None

    def __init__(self, subject: Subject, options: Training) -> None:
        assert subject.train is not None
        model, sample, self._front = subject.model, subject.test.features, None
        if isinstance(model, PreprocessedModel):
            if reason := model.why_not_fitted_afresh():
                raise InputError(
                    f"The model cannot be retrained: {reason}. Give a function in its place, or "
                    "set `enabled` to false for training."
                )
            if resamples(model.reader.original):
                self.why_no_forward = "its sampler changes the shares of the noisy labels"
            self._front, (model, sample) = model, model.prepared(sample)
        assert isinstance(model, TorchModel)
        self._original, self._options = model.original, options
        self._train, self._test = subject.train, subject.test
        self._shape, self._dtype = model.row_shape(sample), model.dtype
        self._device = choose_device(options.device)
        self._fallbacks: tuple[Finding, ...] = ()
        # Fixed here, since a worker's own default would change the sums, and so the result.
        is_small = sum(p.numel() for p in self._original.parameters()) < _FEW_PARAMETERS
        self._threads = 1 if is_small else torch.get_num_threads()
        with isolated(0, self._device, self._threads):
            starting_copy(self._original, options)  # What it refuses is known before any work.
            self._probabilities = model.ends_in_softmax(sample)
        cells = self._clean.cells
        if cells.is_floating_point() and not all(map(math.isfinite, cells.aminmax())):
            raise InputError(
                "The training rows have missing or infinite inputs, on which a torch module "
                "cannot be trained. Fill them in first."
            )
        self._speeds = [PLAIN] if options.fit else speeds(self._device, self._clean)

    def __getstate__(self) -> dict[str, Any]:
        """A worker makes its own tensors."""
        return {key: value for key, value in vars(self).items() if not isinstance(value, Inputs)}

    def _inputs(self, frame: pd.DataFrame, front: PreprocessedModel | None = None) -> Inputs:
        frame = front.prepared(frame)[1] if front else frame
        return as_inputs(frame, self._shape, self._device, self._dtype)

    @cached_property
    def _clean(self) -> Inputs:
        return self._inputs(self._train.features, self._front)

    @cached_property
    def _test_inputs(self) -> Inputs:
        return self._inputs(self._test.features)

    def fit(self, data: TrainingSet, seed: int) -> Fitted:
        with model_errors(data):
            front, inputs, labels = self._training_inputs(data, seed)
            module = self._fastest(replace(data, labels=labels), inputs, seed)
        predict = partial(self._predict, module, front, data, seed)
        # Every later run reports a fallback too, so it does not matter which worker met it.
        return Fitted(predict, self._fallbacks, self._precision)

    def _training_inputs(
        self, data: TrainingSet, seed: int
    ) -> tuple[PreprocessedModel | None, Inputs | None, Ints]:
        """The run's `preprocess`, its inputs where those are not the clean training rows, and
        their labels, which a sampler changes."""
        if not (self._front or data.replaced):
            return None, None, data.labels
        frame = self._train.inputs(data.rows, data.replaced)
        if not self._front:
            return None, self._inputs(frame), data.labels
        front, rows, labels = self._front.afresh(frame, data.labels, seed)
        _, frame = front.handed_over(rows)
        if frame.shape[1] != math.prod(self._shape):
            raise InputError(
                f"Fitted afresh on {data.description}, `preprocess` gives {frame.shape[1]} "
                f"columns, and the torch module takes {math.prod(self._shape)}. List every "
                "category in the encoder's `categories`, or keep the transformer as it is with "
                "scikit-learn's FrozenEstimator."
            )
        return front, self._inputs(frame), labels

    @property
    def _precision(self) -> str | None:
        """Of the latest run. The user's own function may choose any."""
        dtype = torch.bfloat16 if self._speeds[0].mixed_precision else self._dtype
        return None if self._options.fit else str(dtype).removeprefix("torch.")

    def _fastest(self, data: TrainingSet, inputs: Inputs | None, seed: int) -> nn.Module:
        for speed in self._speeds[:-1]:
            try:
                return self._trained(data, inputs, seed, speed)
            # torch refuses a kernel or a capture with the first, and bfloat16 to numpy the second.
            except (RuntimeError, TypeError, _DivergedError) as error:
                shortcuts = ", ".join(n.replace("_", " ") for n, on in vars(speed).items() if on)
                self._fallbacks += (SHORTCUT_FAILED(shortcuts=shortcuts, error=describe(error)),)
                self._speeds = self._speeds[1:]
        return self._trained(data, inputs, seed, self._speeds[-1])

    def _trained(self, data: TrainingSet, own: Inputs | None, seed: int, speed: Speed) -> nn.Module:
        with isolated(seed, self._device, self._threads):
            inputs, lines = (self._clean, data.rows) if own is None else (own, np.arange(len(own)))
            rows, labels = (
                torch.tensor(values, dtype=torch.int64, device=self._device)
                for values in (lines, data.labels)
            )
            module = starting_copy(self._original, self._options).to(self._device)
            start = [(p, p.detach().clone()) for p in module.parameters() if p.requires_grad]
            loss = Loss(data.label_noise, probabilities=self._probabilities)
            if self._options.fit:
                self._own_fit(module, inputs.take(rows), labels, loss)
            else:
                loop.train(module, inputs, rows, labels, loss, self._options, speed)
            if data.label_noise and not loss.used:
                raise InputError(
                    "fit: the function never called the `loss` it was given, so the forward "
                    'correction was not applied. Use that loss, or set `correction` to "none".'
                )
            if all(torch.equal(now.detach().to(then.device), then) for now, then in start):
                raise InputError(
                    "Training changed none of the torch module's parameters, so it was not "
                    "retrained. Check that gradients reach them, and that any `fit` function "
                    "trains the module that it is given."
                )
        if broken := [name for name, p in module.named_parameters() if not p.isfinite().all()]:
            raise _diverged(f"the parameters {listing(broken, most=3)}", data)
        set_mode(module, training=False)
        for layer in module.modules():
            layer.training = False
        return module.to(self._device)

    def _own_fit(
        self, module: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, loss: Loss
    ) -> None:
        assert self._options.fit is not None
        try:
            returned = self._options.fit(module, inputs, labels, loss)
        except Exception as error:
            raise InputError(
                f"fit: the function failed ({describe(error)}). It is called as "
                "`fit(module, inputs, labels, loss)`."
            ) from error
        if isinstance(returned, nn.Module) and returned is not module:
            raise InputError("fit: the function returned another module. Train the one given.")

    def _predict(
        self,
        module: nn.Module,
        front: PreprocessedModel | None,
        data: TrainingSet,
        seed: int,
        replaced: Replaced,
    ) -> Ints:
        if replaced or front:
            test = self._inputs(self._test.inputs(np.arange(len(self._test)), replaced), front)
        else:
            test = self._test_inputs
        parts = torch.arange(len(test), device=self._device).split(self._options.batch_size)
        with isolated(seed, self._device, self._threads), torch.no_grad(), model_errors(data):
            scores = torch.cat([class_scores(module(test.take(rows))) for rows in parts])
        if not scores.amax(dim=1).isfinite().all():
            raise _diverged("the test scores", data)
        return scores.argmax(dim=1).cpu().numpy()
