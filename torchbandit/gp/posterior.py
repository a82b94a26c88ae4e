"""A batch of Gaussian processes after their observations."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.draws import Path, arm_draw, joint_draw
from torchbandit.gp.factor import Factor, decay, row_noise
from torchbandit.gp.kernels import Stationary
from torchbandit.gp.process import Hyperparameters, Prior
from torchbandit.gp.scores import Bound, MomentScore
from torchbandit.gp.solution import PriorMean, Solution, solve
from torchbandit.gp.transforms import Targets, targets_of
from torchbandit.ops.chunks import CUDA_BYTES
from torchbandit.ops.moments import LEAST_VARIANCE, Expansion, moments
from torchbandit.protocols import MOST_JOINT_POINTS, Prediction
from torchbandit.score import Points, Score, Values
from torchbandit.streams import Stream
from torchbandit.tensors import kept, needs_gradient, row_times, take

# A fit has converged if its next step would change no logarithm by more than this.
CONVERGED_STEP = 0.05


class ExactPosterior:
    """An immutable snapshot. `posterior(x)` predicts at encoded actions `[B, m, d]`.

    Values are in the model's units, where higher is better; `in_reward_units` converts them.
    Predictions are for round `now` and for `context`, where the model has those.
    """

    def __init__(
        self,
        prior: Prior,
        hyper: Hyperparameters,
        rows: Data,
        factor: Factor,
        solution: Solution,
        context: Float[Tensor, "B c"] | None = None,
        now: int = 0,
    ) -> None:
        self.prior, self.hyper, self.rows = prior, hyper, rows
        self.factor, self.solution = factor, solution
        self.context, self.now = context, now

    @staticmethod
    def of(
        prior: Prior,
        hyper: Hyperparameters,
        rows: Data,
        targets: Targets | None = None,
        settled: Bool[Tensor, "B n"] | None = None,
    ) -> "ExactPosterior":
        """Condition from scratch. Gradients reach the rows and the hyperparameters.

        The scaling and the trend come from the `settled` rows, by default all.
        """
        if not prior.learns:
            targets = targets_of(rows, None)
        elif settled is not None:
            targets = targets_of(rows, prior.targets(rows.keeping(settled), hyper.warped).scaling)
        targets = targets or prior.targets(rows, hyper.warped)
        factor = Factor.of(hyper, rows, row_noise(hyper, rows, targets.counted, targets.scaling))
        solution = solve(prior, hyper, rows, factor, targets, settled=settled)
        return ExactPosterior(prior, hyper, rows, factor, solution)

    def tracking_arms(self) -> "ExactPosterior":
        """The same, ready to follow every arm at O(n M) a round."""
        if not self.prior.tracks_arms or self.prior.arms is None:
            return self
        factor = self.factor.projected(self.hyper, self.rows, self.prior.arms)
        return ExactPosterior(self.prior, self.hyper, self.rows, factor, self.solution)

    def extended(self, new: Data) -> "ExactPosterior":
        """After more observations, in O(n²) each, with the same model, scaling and trend."""
        rows = self.rows.appended(new)
        targets = targets_of(rows, self.solution.targets.scaling)
        return self.solved(rows, self.grown(rows, targets.counted), targets, self.solution.mean)

    def fantasize(self, pending: Data) -> "ExactPosterior":
        """With the variance that one pending action will leave, and the same mean (GP-BUCB)."""
        rows = self.rows.appended(self.prior.with_stated_noise(pending))
        factor = self.grown(rows, rows.present)
        return ExactPosterior(self.prior, self.hyper, rows, factor, self.solution.padded())

    def grown(self, rows: Data, counted: Bool[Tensor, "B n"]) -> Factor:
        """The factor of `rows`, which start with this posterior's own."""
        factor, scaling = self.factor, self.solution.targets.scaling
        for n in range(self.rows.n + 1, rows.n + 1):
            row, so_far = rows[n - 1 : n], rows if n == rows.n else rows[:n]
            noise = row_noise(self.hyper, row, counted[:, n - 1 : n], scaling)
            factor = factor.extended(self.hyper, so_far, row, noise, self.prior.arms)
        return factor

    def solved(
        self, rows: Data, factor: Factor, targets: Targets, mean: PriorMean | None = None
    ) -> "ExactPosterior":
        solution = solve(self.prior, self.hyper, rows, factor, targets, mean)
        return ExactPosterior(self.prior, self.hyper, rows, factor, solution)

    def at(self, context: Float[Tensor, "B c"] | None, now: int) -> "ExactPosterior":
        if context is None and not self.prior.forgets:
            return self
        return ExactPosterior(
            self.prior, self.hyper, self.rows, self.factor, self.solution, context, now
        )

    def __call__(self, x: Points) -> Prediction:
        if x is self.prior.arms and self.tracks_arms:
            return self.on_arms
        if self.is_fused and not needs_gradient(x, self.solution.coefficients):
            return Prediction(*self.moments(x))
        points = max(CUDA_BYTES // (32 * len(x) * self.rows.n), 64)
        pieces = [self._by_autograd(part) for part in x.split(points, 1)]
        return Prediction(*(torch.cat(parts, 1) for parts in zip(*pieces, strict=True)))

    def moments(self, x: Points) -> Sequence[Tensor]:
        """The mean and std, outside autograd. Float32 points may get float32 accuracy."""
        return self.expanded(x, self.expansion, 0.0, False) if self.is_fused else self(x.double())

    def joint(self, x: Points) -> tuple[Values, Float[Tensor, "B m m"]]:
        """The mean and the covariance matrix."""
        mean, part = self.joint_in_parts(x)
        return mean, part(slice(None), slice(None))

    def joint_in_parts(self, x: Points) -> tuple[Values, Callable[[slice, slice], Tensor]]:
        """The mean, and a function that works out some rows and columns of the covariance."""
        inputs = self.inputs(x)
        mean, whitened = self._conditioned(inputs)

        def part(rows: slice, columns: slice) -> Tensor:
            prior = self.hyper.kernel(inputs[:, rows], inputs[:, columns])
            return prior.baddbmm_(whitened[:, rows], whitened[:, columns].mT, alpha=-1)

        return mean, part

    def score(self, rule: Callable[[Values, Values], Values]) -> Score:
        return MomentScore(self, rule)

    def bound(self, alpha: float | Float[Tensor, "B 1"]) -> Score:
        return Bound(self, alpha)

    def sample(self, x: Points, stream: Stream, draws: int = 1) -> Float[Tensor, "B draws m"]:
        return joint_draw(self, x, stream, draws)

    def sample_arms(self, stream: Stream, draws: int = 1) -> Float[Tensor, "B draws M"]:
        return arm_draw(self, stream, draws)

    def sample_path(self, stream: Stream) -> Score:
        return Path(self, stream)

    @property
    def can_sample_arms(self) -> bool:
        return self.arms is not None and self.arms.shape[1] <= MOST_JOINT_POINTS

    @property
    def can_sample_paths(self) -> bool:
        return self.is_fused

    @property
    def learns(self) -> bool:
        return self.prior.learns

    @property
    def arms(self) -> Float[Tensor, "B M d"] | None:
        return self.prior.arms

    @property
    def noise(self) -> Float[Tensor, "B 1"]:
        if self.prior.model.noise is None or not self.learns:
            return self.hyper.noise
        assert self.solution.targets.scaling is not None
        return self.hyper.noise / self.solution.targets.scaling.scale.square()

    @property
    def information_gain(self) -> Float[Tensor, " B"]:
        left = self.factor.whitener.diagonal(dim1=1, dim2=2) * self.factor.noise.sqrt()
        return -left.log().where(self.rows.present, 0).sum(1)

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        values = self.prior.parameters.values(self.vector.detach())
        if not self.learns:
            return values
        assert self.solution.targets.scaling is not None
        converged = self.hyper.step.abs().amax(1) < CONVERGED_STEP
        converged &= self.solution.targets.scaling.varied[:, 0]
        return values | {"noise": self.noise[:, 0].detach(), "converged": converged}

    @property
    def vector(self) -> Float[Tensor, "B P"]:
        """Every raw parameter, with the mean's as this posterior solved for them."""
        vector = self.hyper.vector.clone()
        if self.prior.trend is not None and (trend := self.solution.mean.trend) is not None:
            for raw, value in zip(
                self.prior.modules.mean_module.parameters(), trend.T, strict=False
            ):
                vector[:, self.prior.parameters.slot(raw)] = value.unsqueeze(1)
        return vector

    def in_reward_units(self, prediction: Prediction) -> Prediction:
        """Under a warp, the mean is carried back through it, and the std by its slope there."""
        mean, std = prediction
        if (scaling := self.solution.targets.scaling if self.prior.learns else None) is not None:
            mean, slope = scaling.invert(mean, self.solution.targets.lowest)
            std = std * slope
        return Prediction(mean * self.prior.sign, std)

    @property
    def tracks_arms(self) -> bool:
        return self.factor.projection is not None

    @cached_property
    def on_arms(self) -> Prediction:
        projection, variance, arms = (
            self.factor.projection,
            self.factor.arm_variance,
            self.prior.arms,
        )
        assert projection is not None
        assert variance is not None
        assert arms is not None
        whitened = self.solution.whitened
        if self.prior.forgets:
            whitened = whitened * self.fade[:, 0]
            variance = self.hyper.kernel.diagonal(arms).lerp(variance, self.fade[..., -1].square())
        mean = row_times(whitened, projection.value) + self.solution.mean(arms)
        return Prediction(mean, variance.clamp_min(0).sqrt_())

    def highest_bound(self, alpha: float) -> Int[Tensor, " B"]:
        """The arm with the highest mean + alpha · std."""
        assert self.prior.arms is not None
        return torch.add(*self(self.prior.arms), alpha=alpha).argmax(1)

    @cached_property
    def _observed_means(self) -> Float[Tensor, "B n"]:
        """The posterior mean of each observed action, and -inf for rows that do not count."""
        targets, noise, weights = (
            self.solution.targets,
            self.factor.noise,
            self.solution.coefficients,
        )
        if (told := targets.values.shape[1]) < self.rows.n:
            noise, weights = noise[:, :told], weights[:, :told]
        if self.context is None and not self.prior.forgets:
            mean = torch.addcmul(targets.values, noise, weights, value=-1)
        else:
            mean = self.mean(self.rows.x[:, :told])
        return kept(mean, targets.counted, -torch.inf)

    def mean(self, x: Points) -> Values:
        """Without the O(n²) a point that the std takes."""
        if self.is_fused and not needs_gradient(x, self.solution.coefficients):
            return self.expanded(x, self.expansion, None, False)[0]
        return self(x).mean

    @property
    def incumbent(self) -> Float[Tensor, "B 1"]:
        """The highest posterior mean of an observed or pending action, or 0 before there is one."""
        means = self._observed_means
        if (told := means.shape[1]) < self.rows.n:
            pending = self.mean(self.rows.x[:, told:])
            means = torch.cat([means, pending.where(self.rows.present[:, told:], -torch.inf)], 1)
        return means.amax(1, keepdim=True).nan_to_num(neginf=0.0)

    @property
    def leader(self) -> Float[Tensor, "B 1 d"]:
        """The observed action with the highest posterior mean."""
        return take(self.rows.x, self._observed_means.argmax(1, keepdim=True))

    def stall(self, count: int, tolerance: float) -> Float[Tensor, "B 1"]:
        means, scaling = self._observed_means, self.solution.targets.scaling
        if means.shape[1] < count or scaling is None:
            return torch.zeros_like(self.hyper.noise)
        top = means.topk(count, 1).values
        deviation = self.hyper.kernel.diagonal(self.rows.inputs[:, :1]).sqrt()
        return scaling.evenness * (torch.add(top[:, -1:], deviation, alpha=tolerance) > top[:, :1])

    @property
    def step_scale(self) -> Float[Tensor, "B 1 d"]:
        step_scale = self.hyper.kernel.step_scale
        return step_scale[..., : -self.prior.contexts] if self.prior.contexts else step_scale

    def inputs(self, x: Points) -> Float[Tensor, "B m d+c"]:
        if self.context is None:
            return x
        return torch.cat([x, self.context.to(x.dtype).unsqueeze(1).expand(-1, x.shape[1], -1)], -1)

    def cross_covariance(self, inputs: Points) -> Float[Tensor, "B m n"]:
        cross = self.hyper.kernel(inputs, self.rows.inputs)
        return cross * self.memory if self.prior.forgets else cross

    @cached_property
    def fade(self) -> Float[Tensor, "B 1 n"]:
        """What forgetting has left of each row of the factor's projection."""
        return decay(self.hyper, torch.full_like(self.hyper.noise, self.now), self.rows.latest)

    @cached_property
    def memory(self) -> Float[Tensor, "B 1 n"]:
        """What forgetting has left of each row's covariance with the present."""
        return decay(self.hyper, torch.full_like(self.hyper.noise, self.now), self.rows.time)

    @cached_property
    def expansion(self) -> Expansion:
        kernel = self.hyper.kernel
        assert isinstance(kernel, Stationary)
        whitener = self.factor.whitener
        return Expansion(
            kernel.offset,
            kernel.scale,
            kernel.stretched(self.rows.inputs),
            *self.solution.mean.quadratic,
            self.weighted(self.solution.coefficients),
            kernel.outputscale,
            whitener * self.memory if self.prior.forgets else whitener,
        )

    def weighted(self, coefficients: Float[Tensor, "B n"]) -> Float[Tensor, "B 1 n"]:
        """Coefficients of covariances as an `Expansion` has them, for correlations."""
        assert isinstance(self.hyper.kernel, Stationary)
        weighted = (coefficients * self.hyper.kernel.outputscale).unsqueeze(1)
        return weighted * self.memory if self.prior.forgets else weighted

    def expanded(
        self, x: Points, expansion: Expansion, alpha: float | Tensor | None, gradient: bool
    ) -> Sequence[Tensor]:
        """The fused `moments`, with the context and the user's mean function around them."""
        assert self.prior.profile is not None
        inputs = self.inputs(x)
        results = list(moments(inputs, expansion, self.prior.profile, alpha, gradient))
        if self.prior.has_mean_module:
            mean = Score(partial(self.prior.module_mean, self.hyper))
            parts = mean.with_gradient(inputs) if gradient else [mean.screen(inputs)]
            for place, part in zip((0, -1), parts, strict=False):
                results[place] = results[place] + part
        if gradient and self.context is not None:
            results[-1] = results[-1][..., : x.shape[-1]]
        return results

    @property
    def is_fused(self) -> bool:
        return self.prior.profile is not None

    def _conditioned(self, inputs: Points) -> tuple[Values, Float[Tensor, "B m n"]]:
        cross = self.cross_covariance(inputs)
        mean = row_times(self.solution.coefficients, cross.mT) + self.solution.mean(inputs)
        return mean, torch.bmm(cross, self.factor.whitener.mT)

    def _by_autograd(self, x: Points) -> Prediction:
        inputs = self.inputs(x)
        mean, whitened = self._conditioned(inputs)
        prior_variance = self.hyper.kernel.diagonal(inputs)
        variance = prior_variance - whitened.square().sum(-1)
        return Prediction(mean, variance.maximum(LEAST_VARIANCE * prior_variance + 1e-300).sqrt())
