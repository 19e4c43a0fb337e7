"""The trainer for torch modules."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ldpaudit.arrays import Ints
from ldpaudit.errors import InputError, describe, listing
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.sklearn.parts import resamples
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.settings import Training
from ldpaudit.stages.training.base import Fitted, Replaced, TrainingSet, model_errors
from ldpaudit.stages.training.findings import SHORTCUT_FAILED
from ldpaudit.stages.training.neural import loop
from ldpaudit.stages.training.neural.devices import PLAIN, Speed, choose_device, speeds
from ldpaudit.stages.training.neural.loss import Loss, class_scores
from ldpaudit.stages.training.neural.state import isolated
from ldpaudit.stages.training.neural.tensors import Inputs, as_inputs
from ldpaudit.stages.training.neural.weights import set_mode, starting_copy
from ldpaudit.subject import Subject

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
