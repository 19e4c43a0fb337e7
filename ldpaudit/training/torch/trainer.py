"""The trainer for torch modules.

Each run trains a deep copy of the user's module, from fresh weights or from those that it has, with
the built-in loop or with the user's `fit` function. The checks here refuse a run that would report
figures for a model that was not really retrained, or that diverged.

Fresh weights come from every layer's `reset_parameters`, children first. An initialisation that is
done in a constructor is not repeated, and buffers that no layer resets are kept. With the module's
present weights, the parameters that require gradients are trained, or all of them if none does.

Floating-point sums depend on the number of threads, so it is fixed: one for a small module, and
otherwise that of the calling process, in every worker too. On the CPU, a seed therefore gives the
same result whatever `jobs` is. On a GPU, results need not repeat exactly.
"""

import copy
import math
from collections.abc import Mapping, Sequence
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
from ldpaudit.models import ScoreKind
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.sklearn.parts import resamples
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.settings import Training
from ldpaudit.training.torch import loop
from ldpaudit.training.trainer import SHORTCUT_FAILED, Fitted, Trainer, TrainingSet, model_errors

_FEW_PARAMETERS = 100_000
"""A module with fewer is trained on one thread."""


def _refusal(reason: str) -> InputError:
    return InputError(f"The torch module cannot be retrained: {reason}")


def starting_copy(original: nn.Module, options: Training) -> nn.Module:
    """Copy the module for one run, applying the settings `weights` and `freeze`.

    The copy is on the CPU and in training mode. Only the parameters to train require gradients.
    """
    module = _copy(original)
    if not (parameters := list(module.parameters())):
        raise _refusal("it has no parameters. Give it as it was trained, or leave `train` out.")
    # A module with every gradient off was readied for serving, which says nothing of training.
    train_all = options.weights == "fresh" or not any(p.requires_grad for p in parameters)
    for parameter in parameters:
        parameter.grad = None
        if train_all and parameter.is_floating_point():
            parameter.requires_grad_(True)
    if options.weights == "fresh":
        _reinitialise(module)
    _set_mode(module, training=True)
    _freeze(module, options.freeze)
    return module


def _set_mode(module: nn.Module, *, training: bool) -> None:
    """Switch to training or evaluation mode, even where `train` is not implemented."""
    try:
        module.train(training)
    except NotImplementedError:  # An exported program has one mode.
        for layer in module.modules():
            layer.training = training


def _copy(original: nn.Module) -> nn.Module:
    """Make a deep copy on the CPU, and check that it shares no memory with the original."""
    try:
        module = copy.deepcopy(original)
    except Exception as error:
        reason = f"it cannot be copied ({describe(error)}). Give one that `copy.deepcopy` accepts."
        raise _refusal(reason) from error
    in_use = {t.data_ptr() for t in chain(original.parameters(), original.buffers()) if t.numel()}
    if any(t.data_ptr() in in_use for t in chain(module.parameters(), module.buffers())):
        raise _refusal("a deep copy shares its weights with it. Correct its `__deepcopy__`.")
    return module.cpu()


def _reinitialise(module: nn.Module) -> None:
    """Reset every layer. The weights are first set to NaN, which shows any that nothing resets."""
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, module.parameters()):
            parameter.fill_(torch.nan)
        module.apply(_reset)  # Children first, so that a parent has the last word.
    kept = [n for n, p in module.named_parameters() if not p.is_floating_point() or p.isnan().any()]
    if kept:
        raise _refusal(
            f"for fresh weights, nothing re-initialises {listing(kept)}. Give the layer that holds "
            "each a `reset_parameters` method; for a TorchScript or .pt2 file, give the weights "
            'and a `factory`. Or set `weights` to "own", or leave `train` out.'
        )


def _reset(layer: nn.Module) -> None:
    names = "reset_parameters", "_reset_parameters"  # Attention layers have the second.
    if resets := [reset for name in names if callable(reset := getattr(layer, name, None))]:
        resets[0]()


def _is_under(name: str, prefix: str) -> bool:
    """Match whole dotted names: `layer1` covers `layer1.0`, but not `layer10`."""
    return f"{name}.".startswith(prefix.removesuffix(".") + ".")


def _freeze(module: nn.Module, prefixes: Sequence[str]) -> None:
    """Stop the named layers' parameters, and their batch-norm statistics, from changing."""
    layers = dict(module.named_modules(remove_duplicate=False))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    names = [name for name in (*layers, *parameters) if name]
    unknown = [p for p in prefixes if not any(_is_under(name, p) for name in names)]
    faults = [f"freeze: the module has no layer {p!r}. {suggestion(p, names)}" for p in unknown]
    if faults:
        raise InputError(*faults)
    for name in (name for name in names if any(_is_under(name, p) for p in prefixes)):
        if name in parameters:
            parameters[name].requires_grad_(False)
        elif getattr(layer := layers[name], "running_mean", None) is not None:
            layer.training = False
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(_keep_statistics)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("freeze: no parameter is left to train. Freeze fewer layers.")


def _keep_statistics(layer: nn.Module, _: object) -> None:
    """Keep a frozen layer in evaluation mode, even if a `fit` function calls `module.train()`."""
    layer.training = False


class _DivergedError(InputError):
    """Training ended in NaN or infinity. A shortcut may be the cause, so it is worth a retry."""


def _diverged(where: str, data: TrainingSet) -> InputError:
    run = f"A training run with the {'forward' if data.label_noise else 'plain'} loss"
    remedy = "Lower `learning_rate`, or scale the inputs."
    return _DivergedError(f"{run} diverged: {where} hold NaN or infinity. {remedy}")


class TorchTrainer(Trainer):
    """Retrains a torch module, and with it any `preprocess` transformer in front of it."""

    def __init__(self, subject: Subject, options: Training) -> None:
        assert subject.train is not None
        model, sample, self._preprocess = subject.model, subject.test.features, None
        if isinstance(model, PreprocessedModel):
            if reason := model.why_preprocess_not_refittable():
                remedy = "Give a function in its place, or set `enabled` to false for training."
                raise InputError(f"The model cannot be retrained: {reason}. {remedy}")
            if resamples(model.reader.original):
                self.why_no_forward = "its sampler changes the shares of the noisy labels"
            self._preprocess, (model, sample) = model, model.prepared(sample)
        assert isinstance(model, TorchModel)
        self._original, self._options = model.original, options
        self._train, self._test = subject.train, subject.test
        self._shape, self._dtype = model.row_shape(sample), model.dtype
        self._device = loop.choose_device(options.device)
        self._fallbacks: tuple[Finding, ...] = ()
        # Fixed here, since a worker's default would change the sums, and so the result.
        is_small = sum(p.numel() for p in self._original.parameters()) < _FEW_PARAMETERS
        self._threads = 1 if is_small else torch.get_num_threads()
        with loop.isolated(0, self._device, self._threads):
            starting_copy(self._original, options)  # This raises its errors before any work.
        self.score_kind, self._threshold = subject.score_kind, subject.model.threshold
        has_probabilities = self.score_kind is ScoreKind.PROBABILITIES
        self._probabilities = has_probabilities and not subject.model.gives_logits
        """Whether the outputs are probabilities, which the loss must not take for logits."""
        cells = self._clean.cells
        if cells.is_floating_point() and not all(map(math.isfinite, cells.aminmax())):
            raise _refusal("the training rows have missing or infinite inputs. Fill them in first.")
        self._speeds = [loop.PLAIN] if options.fit else loop.speeds(self._device, self._clean)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached tensors out of a pickle. A worker makes them again."""
        return {k: value for k, value in vars(self).items() if not isinstance(value, loop.Inputs)}

    def _inputs(self, frame: pd.DataFrame, preprocess: PreprocessedModel | None) -> loop.Inputs:
        frame = preprocess.prepared(frame)[1] if preprocess else frame
        return loop.as_inputs(frame, self._shape, self._device, self._dtype)

    @cached_property
    def _clean(self) -> loop.Inputs:
        return self._inputs(self._train.features, self._preprocess)

    @cached_property
    def _clean_test(self) -> loop.Inputs:
        return self._inputs(self._test.features, None)

    def fit(self, data: TrainingSet, seed: int) -> Fitted:
        with model_errors(data):
            preprocess, inputs, data = self._prepare(data, seed)
            module = self._train_at_best_speed(data, inputs, seed)

        def outputs(replaced: Mapping[str, Array]) -> torch.Tensor:
            rows = np.arange(len(self._test))
            if replaced or preprocess:
                test = self._inputs(self._test.inputs(rows, replaced), preprocess)
            else:
                test = self._clean_test
            batches = torch.arange(len(rows), device=self._device).split(self._options.batch_size)
            isolated = loop.isolated(seed, self._device, self._threads)
            by_class = partial(loop.class_scores, probabilities=self._probabilities)
            with isolated, torch.no_grad(), model_errors(data):
                scores = torch.cat([by_class(module(test.take(b))) for b in batches])
            if not scores.amax(dim=1).isfinite().all():
                raise _diverged("the test scores", data)
            return scores

        def predict(replaced: Mapping[str, Array]) -> Ints:
            if self._threshold:
                return self._threshold.decide(class_scores(replaced))
            return outputs(replaced).argmax(dim=1).cpu().numpy()

        def class_scores(replaced: Mapping[str, Array]) -> Floats:
            scores = outputs(replaced).cpu().double()
            # Unless they are probabilities, the loss has trained the outputs as logits.
            return (scores if self._probabilities else scores.softmax(dim=1)).numpy()

        dtype = torch.bfloat16 if self._speeds[0].mixed_precision else self._dtype
        precision = None if self._options.fit else str(dtype).removeprefix("torch.")
        # Every later run reports a fallback too, so it does not matter which worker met it.
        return Fitted(predict, class_scores, self._fallbacks, precision)

    def _prepare(
        self, data: TrainingSet, seed: int
    ) -> tuple[PreprocessedModel | None, loop.Inputs, TrainingSet]:
        """Fit any `preprocess` afresh, and return it with the module's inputs.

        The returned training set's `rows` are positions in those inputs. Its labels differ from
        the given ones if `preprocess` resamples the rows.
        """
        if not (self._preprocess or data.replaced):
            return None, self._clean, data
        frame, preprocess, labels = self._train.inputs(data.rows, data.replaced), None, data.labels
        if self._preprocess:
            preprocess, transformed, labels = self._preprocess.fit_preprocess(frame, labels, seed)
            _, frame = preprocess.handed_over(transformed)
            if frame.shape[1] != math.prod(self._shape):
                raise InputError(
                    f"Fitted afresh on {data.description}, `preprocess` gives {frame.shape[1]} "
                    f"columns, and the torch module takes {math.prod(self._shape)}. List every "
                    "category in the encoder's `categories`, or wrap it in a FrozenEstimator."
                )
        data = replace(data, rows=np.arange(len(frame)), replaced={}, labels=labels)
        return preprocess, self._inputs(frame, None), data

    def _train_at_best_speed(self, data: TrainingSet, inputs: loop.Inputs, seed: int) -> nn.Module:
        """Train with the most shortcuts that work. Those that fail are dropped for later runs."""
        for speed in self._speeds[:-1]:
            try:
                return self._train_copy(data, inputs, seed, speed)
            # torch refuses a kernel or a capture with the first, and bfloat16 to numpy the second.
            except (RuntimeError, TypeError, _DivergedError) as error:
                shortcuts = ", ".join(n.replace("_", " ") for n, on in vars(speed).items() if on)
                self._fallbacks += (SHORTCUT_FAILED(shortcuts=shortcuts, error=describe(error)),)
                self._speeds = self._speeds[1:]
        return self._train_copy(data, inputs, seed, self._speeds[-1])

    def _train_copy(
        self, data: TrainingSet, inputs: loop.Inputs, seed: int, speed: loop.Speed
    ) -> nn.Module:
        """Train a fresh copy, check that it was really trained, and put it in evaluation mode."""
        with loop.isolated(seed, self._device, self._threads):
            rows = torch.tensor(data.rows, dtype=torch.int64, device=self._device)
            labels = torch.tensor(data.labels, dtype=torch.int64, device=self._device)
            module = starting_copy(self._original, self._options).to(self._device)
            start = [(p, p.detach().clone()) for p in module.parameters() if p.requires_grad]
            loss = loop.Loss(data.label_noise, probabilities=self._probabilities)
            if self._options.fit:
                _call_user_fit(self._options.fit, module, inputs.take(rows), labels, loss)
            else:
                loop.train(module, inputs, rows, labels, loss, self._options, speed)
            if data.label_noise and not loss.used:
                raise InputError(
                    "fit: the function never called the `loss` it was given, so the forward "
                    'correction was not applied. Use that loss, or set `correction` to "none".'
                )
            if all(torch.equal(now.detach().to(then.device), then) for now, then in start):
                raise InputError(
                    "Training changed none of the torch module's parameters. Check that gradients "
                    "reach them, and that any `fit` function trains the module that it is given."
                )
        if broken := [name for name, p in module.named_parameters() if not p.isfinite().all()]:
            raise _diverged(f"the parameters {listing(broken, most=3)}", data)
        _set_mode(module, training=False)
        for layer in module.modules():  # A module's `train` may leave some layers in training mode.
            layer.training = False
        return module.to(self._device)


def _call_user_fit(fit: Any, module: nn.Module, *arguments: Any) -> None:
    """Run the user's training function, which must train the module in place."""
    try:
        returned = fit(module, *arguments)
    except Exception as error:
        usage = "It is called as `fit(module, inputs, labels, loss)`."
        raise InputError(f"fit: the function failed ({describe(error)}). {usage}") from error
    if isinstance(returned, nn.Module) and returned is not module:
        raise InputError("fit: the function returned another module. Train the one given.")
