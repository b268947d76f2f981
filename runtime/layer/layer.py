"""Batch normalisation with a fused neuron: forward and derivative, on any device."""

import os
from typing import Any, Self

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer import operands
from normfold.runtime.layer.checkpoint import read_checkpoint, write_checkpoint
from normfold.runtime.layer.kernels.protocol import Moments, Norm, Sums, Vector, kernels_for
from normfold.runtime.layer.operands import Frame
from normfold.runtime.layer.state import Gradients, State, Statistics
from normfold.runtime.layer.weights import BatchNormWeights, DataSource


class _OfWeights:
    """A setting that the layer reads from, and writes to, its weights."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: "BatchNorm | None", owner: type) -> Any:
        return self if layer is None else getattr(layer.weights, self.name)

    def __set__(self, layer: "BatchNorm", value: Any) -> None:
        setattr(layer.weights, self.name, value)


class BatchNorm:
    """y = neuron(gamma * (x - mean) / sqrt(variance + epsilon) + beta), for each channel.

    `axis` holds the channels, and statistics are taken over all other axes: 1 suits batches with
    channels first and matrices, -1 channels last, and 0 a single image. The layer follows its
    `BatchNormWeights` as they change. Any other data source is read now and at each reload.
    """

    epsilon = _OfWeights()
    momentum = _OfWeights()
    affine = _OfWeights()

    def __init__(
        self,
        weights: BatchNormWeights | DataSource,
        neuron: Neuron | str | None = None,
        axis: int = 1,
        device: str = "cpu",
    ) -> None:
        if not isinstance(axis, int | np.integer):
            raise NormfoldError(f"axis must be a whole number, got {axis!r}.")
        self._source = weights
        if not isinstance(weights, BatchNormWeights):
            weights = BatchNormWeights.from_source(weights)
        self._weights, self._device, self.axis = weights, device, int(axis)
        self._kernels = kernels_for(device)
        self._identity = tuple(
            self._kernels.vector(np.full(weights.channels, value)) for value in (1.0, 0.0)
        )
        self._held_gamma_beta: tuple[Vector, ...] | None = None
        self._held_moments: Moments | None = None
        self.neuron = neuron

    @property
    def weights(self) -> BatchNormWeights:
        return self._weights

    @property
    def device(self) -> str:
        return self._device

    @property
    def neuron(self) -> Neuron:
        return self._fused[0]

    @neuron.setter
    def neuron(self, neuron: Neuron | str | None) -> None:
        if not isinstance(neuron, Neuron):
            neuron = Neuron("none" if neuron is None else neuron)
        a, b, c = neuron.coefficients()
        channels = self._weights.channels
        if np.size(a) not in (1, channels):
            raise NormfoldError(f"PReLU has {np.size(a)} slopes for {channels} channels.")
        self._fused = neuron, self._kernels.vector(np.full(channels, a)), b, c

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Normalise by the stored statistics. `out` may be x."""
        kernels = self._kernels
        tensor, frame = operands.read_input(kernels, x, self._weights.channels, self.axis)
        target = operands.output_view(kernels, out, frame)
        if target is not None and kernels.overlap(target, tensor) == "part":
            tensor = kernels.copy(tensor)
        y = operands.result_tensor(kernels, target, tensor)
        kernels.normalise(tensor, y, frame.layout, *self._current())
        return operands.deliver(kernels, y, target, out, frame)

    def forward(
        self,
        x: Any,
        training: bool = True,
        out: Any = None,
        *,
        statistics: Statistics | None = None,
    ) -> tuple[Any, State]:
        """The output, and the state that `backward` and `weights.update` need.

        Training normalises by the batch's statistics and inference by the stored ones, unless
        `statistics` are given. The weights do not change. If `out` is x, the state keeps a copy.
        """
        kernels = self._kernels
        tensor, frame = operands.read_input(kernels, x, self._weights.channels, self.axis)
        count = frame.layout.per_channel
        norm, moments = self._current()
        if statistics is not None:
            moments, count = self._moments(statistics), statistics.count or count
        elif training and count == 1:
            raise NormfoldError(
                f"Training needs more than one value a channel, but x has shape {frame.shape}. "
                "Use a larger batch, or training=False."
            )
        target = operands.output_view(kernels, out, frame)
        if target is not None and kernels.overlap(target, tensor) != "none":
            tensor = kernels.copy(tensor)
        y = operands.result_tensor(kernels, target, tensor)
        if training and statistics is None:
            moments = kernels.forward(tensor, y, frame.layout, norm)
        else:
            kernels.normalise(tensor, y, frame.layout, norm, moments)
        state = State(bool(training), count, kernels, tensor, frame, norm, moments)
        return operands.deliver(kernels, y, target, out, frame), state

    def statistics(self, x: Any, pooled: Statistics | None = None) -> Statistics:
        """The statistics of x or, exactly, of x and the batches already `pooled`."""
        kernels = self._kernels
        tensor, frame = operands.read_input(kernels, x, self._weights.channels, self.axis)
        moments, count = kernels.statistics(tensor, frame.layout), frame.layout.per_channel
        if pooled is not None:
            earlier = self._moments(pooled)
            total = count + (count if pooled.count is None else pooled.count)
            moments, count = kernels.merge(earlier, moments, count / total), total
        mean, variance = (kernels.hand_back(vector, x) for vector in moments)
        return Statistics(mean, variance, count)

    def backward(
        self,
        dy: Any,
        state: State,
        out: Any = None,
        *,
        skip_x: bool = False,
        add_x: bool = False,
        add_gamma: bool = False,
        add_beta: bool = False,
        add_slope: bool = False,
        pooled: Gradients | None = None,
    ) -> Gradients:
        """The gradients of the loss, given dy, its gradient by the output of that `forward`.

        `out` is an array for dx, which may be dy or x, or `Gradients` whose arrays are filled.
        Each `add_` switch adds to what `out` holds. Where the statistics were pooled over
        several batches, first sum the gradients of all with `skip_x`, then pass them as `pooled`
        to get each batch's exact dx.
        """
        kernels = self._kernels
        self._check_state(state)
        if state.kernels is not kernels:
            raise NormfoldError(f"The state comes from another device than {self._device!r}.")
        if (x := state.input) is None:
            raise NormfoldError("An earlier backward wrote dx over this state's x. Run forward.")
        grads = out if isinstance(out, Gradients) else Gradients(out)
        adding = {"gamma": add_gamma, "beta": add_beta, "slope": add_slope}
        if grads is out or add_x or add_gamma or add_beta or add_slope:
            self._check_destinations(grads, {"x": add_x and not skip_x, **adding})
        frame = state.frame
        dy = operands.as_tensor(kernels, operands.matching_view(kernels, dy, frame, "dy"))
        given = None if pooled is None else self._pooled_sums(pooled, state, skip_x)

        target = None if skip_x else operands.output_view(kernels, grads.x, frame)
        if target is not None:
            if kernels.overlap(target, dy) == "part":
                dy = kernels.copy(dy)
            if (overlap := kernels.overlap(target, x)) == "part":
                x = state.input = kernels.copy(x)
            elif overlap == "same":
                state.input = None
        dx = None
        if not skip_x:
            dx = (
                operands.as_tensor(kernels, target)
                if add_x
                else operands.result_tensor(kernels, target, x)
            )

        common = (x, dy, dx, frame.layout, state.norm, state.moments)
        if given is None:
            sums = kernels.backward(*common, training=state.training, add=add_x)
        else:
            kernels.backward_pooled(*common, given, state.count, add=add_x)
            sums, adding = given, dict.fromkeys(adding, False)
        if not skip_x:
            grads.x = operands.deliver(kernels, dx, target, grads.x, frame)
        self._deliver_sums(sums, grads, adding, frame)
        return grads

    def reload_gamma_beta(self, state: State | None = None) -> None:
        """Hold the gamma and beta of a state; with none, follow the weights again."""
        if state is None:
            self._reread("gamma", "beta")
        self._held_gamma_beta = None if state is None else self._pair(state, "gamma", "beta")

    def reload_statistics(self, state: State | Statistics | None = None) -> None:
        """Hold the mean and variance of a state; with none, follow the weights again."""
        if state is None:
            self._reread("mean", "variance")
        self._held_moments = None if state is None else self._moments(state)

    def current_weights(self) -> BatchNormWeights:
        """A copy of the weights, with whatever the layer holds from a state in place."""
        weights = self._weights.copy()
        held = ((("gamma", "beta"), self._held_gamma_beta), (Moments._fields, self._held_moments))
        for names, vectors in held:
            if vectors is not None:
                arrays = map(self._kernels.to_numpy, vectors)
                weights.assign(**dict(zip(names, arrays, strict=True)))
        return weights

    def copy(self, device: str | None = None) -> Self:
        """A layer that computes the same from weights of its own, here or on another device."""
        return type(self)(self.current_weights(), self.neuron, self.axis, device or self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the weights that also has the neuron and the axis."""
        arrays, settings = self.current_weights().contents()
        layer = {"neuron": vars(self.neuron), "axis": self.axis}
        write_checkpoint(path, arrays, {**settings, "layer": layer})

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Read a saved layer. Saved weights give a layer with no neuron and channels on axis 1."""

        def build(arrays: dict[str, Array], settings: dict[str, Any]) -> Any:
            layer = settings.get("layer", {"neuron": {}, "axis": 1})
            weights = BatchNormWeights.from_contents(arrays, settings)
            return cls(weights, Neuron(**layer["neuron"]), layer["axis"], device)

        kernels_for(device)  # A missing device is not the file's fault.
        loaded: Self = read_checkpoint(path, build)
        return loaded

    def __reduce__(self) -> tuple[Any, ...]:
        holds = self._held_gamma_beta is not None or self._held_moments is not None
        weights = self.current_weights() if holds else self._weights
        return type(self), (weights, self.neuron, self.axis, self._device)

    def __repr__(self) -> str:
        return (
            f"BatchNorm({self._weights!r}, neuron={self.neuron!r}, "
            f"axis={self.axis}, device={self._device!r})"
        )

    def _current(self) -> tuple[Norm, Moments]:
        weights = self._weights
        stored = weights.parameters(self._kernels)
        gamma, beta = (self._held_gamma_beta or stored[:2]) if weights.affine else self._identity
        moments = self._held_moments or Moments(stored.mean, stored.variance)
        return Norm(gamma, beta, weights.epsilon, *self._fused), moments

    def _reread(self, *names: str) -> None:
        if self._source is not self._weights:
            self._weights.assign(**{name: getattr(self._source, name, None) for name in names})

    def _pair(self, holder: Any, *names: str) -> tuple[Vector, ...]:
        vectors = []
        for name in names:
            array = getattr(holder, name, None)
            if isinstance(holder, State) and holder.kernels is not self._kernels:
                array = holder.kernels.to_numpy(holder.kernels.vector(array))
            vectors.append(operands.read_vector(self._kernels, array, self._weights.channels, name))
        return tuple(vectors)

    def _moments(self, statistics: State | Statistics) -> Moments:
        if not isinstance(statistics, State | Statistics):
            raise NormfoldError(
                f"Expected Statistics(mean, variance), got {type(statistics).__name__}."
            )
        return Moments(*self._pair(statistics, "mean", "variance"))

    def _check_state(self, state: State) -> None:
        if not isinstance(state, State):
            raise NormfoldError(
                f"Expected the state that forward returned, got {type(state).__name__}."
            )
        if (found := state.frame.layout.channels) != self._weights.channels:
            raise NormfoldError(
                f"The state has {found} channels, the layer {self._weights.channels}."
            )

    def _check_destinations(self, grads: Gradients, adding: dict[str, bool]) -> None:
        for name, add in adding.items():
            if (held := getattr(grads, name)) is None:
                if add:
                    raise NormfoldError(
                        f"add_{name} has nothing to add to. Pass out=Gradients({name}=...), "
                        "or the result of an earlier backward."
                    )
            elif name != "x":
                view, shape = self._kernels.view(held), (self._weights.channels,)
                writable = not isinstance(view, np.ndarray) or view.flags.writeable
                if tuple(view.shape) != shape or view.dtype.kind != "f" or not writable:
                    raise NormfoldError(f"out.{name} must be a writable float array of {shape}.")

    def _pooled_sums(self, pooled: Gradients, state: State, skip_x: bool) -> Sums:
        if skip_x or not state.training:
            raise NormfoldError("pooled gives dx after a training forward; leave it out here.")
        prelu = getattr(pooled, "slope", None) is not None
        return Sums(*self._pair(pooled, *Sums._fields[: 3 if prelu else 2]))

    @np.errstate(over="ignore")
    def _deliver_sums(
        self, sums: Sums, grads: Gradients, adding: dict[str, bool], frame: Frame
    ) -> None:
        kernels, narrow = self._kernels, frame.dtype.itemsize < 8
        for name, vector in zip(Sums._fields, sums, strict=True):
            if vector is None:
                continue
            if (held := getattr(grads, name)) is None:
                array = kernels.hand_back(vector, frame.like)
                on_host = isinstance(array, np.ndarray)
                setattr(grads, name, array.astype(np.float32) if narrow and on_host else array)
            else:
                total = kernels.add(kernels.vector(held), vector) if adding[name] else vector
                kernels.assign(kernels.view(held), total)
