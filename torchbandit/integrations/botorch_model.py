"""One problem's posterior as a BoTorch model."""

from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from linear_operator import to_linear_operator
from torch import Tensor

from torchbandit.gp.export import ExportedGP, to_gpytorch
from torchbandit.gp.posterior import ExactPosterior
from torchbandit.gp.predictor import Predictor
from torchbandit.integrations.botorch_state import exact_solves
from torchbandit.ops.first_order import first_order
from torchbandit.ops.profiles import Profile
from torchbandit.spaces.base import Actions


class _Inputs(InputTransform):
    """To what the modules see. Training inputs are stored in that form already."""

    transform_on_train = False
    transform_on_eval = transform_on_fantasize = True

    def __init__(self, posterior: ExactPosterior, problem: int, users_units: bool) -> None:
        super().__init__()
        prior, input_map = posterior.prior, posterior.hyper.input_map
        self.space = prior.space if users_units else None
        self.context = None if posterior.context is None else posterior.context[problem]
        self.origin, self.width = (
            part.expand_as(input_map.centre)[problem, 0] for part in input_map[:2]
        )
        self.now = posterior.now if prior.forgets else None
        self.columns = prior.space.dimension if users_units else prior.space.encoding.features
        self.columns += prior.contexts if self.context is None else 0

    def transform(self, X: Tensor) -> Tensor:
        if X.shape[-1] != self.columns:
            raise ValueError(
                f"X must have {self.columns} columns, an action and then any context, "
                f"but has shape {list(X.shape)}"
            )
        X = first_order(X.to(self.origin), "GPyTorch clamps distances; use `bandit.predict`")
        if self.space is not None:
            action, context = X.tensor_split([self.space.dimension], -1)
            X = torch.cat([self.space.encode(action), context], -1)
        if self.context is not None:
            X = torch.cat([X, self.context.expand(*X.shape[:-1], -1)], -1)
        X = self.origin + self.width * X
        return X if self.now is None else torch.nn.functional.pad(X, (0, 1), value=self.now)


class _Normal(GPyTorchPosterior):
    @property
    def variance(self) -> Tensor:
        """Without GPyTorch's floor of 1e-10, which is huge in some units."""
        return self.distribution.lazy_covariance_matrix.diagonal().clamp_min(0).unsqueeze(-1)


class _Outcomes(OutcomeTransform):
    """reward = offset(x) + slope(x) · target, which gives each point the moments that we report.

    That covers a warp, a link function and the doubt about the hyperparameters. Without a
    `predictor` it is only a `sign`. `X` is as the modules see it.
    """

    def __init__(self, predictor: Predictor | None, now: int, sign: int) -> None:
        super().__init__()
        self.predictor, self.now, self.sign = predictor, now, sign

    def _line(self, X: Tensor | None) -> tuple[Tensor | float, Tensor | float]:
        """Each `[..., points]`."""
        if self.predictor is None:
            return 0.0, self.sign
        if X is None:
            raise ValueError("this transform differs from point to point, so it needs X")
        posterior = self.predictor.posterior.at(None, self.now)
        origin, width, centre = posterior.hyper.input_map
        x = (X[..., : centre.shape[-1]].reshape(1, -1, centre.shape[-1]) - origin) / width
        (mean, std), (target, spread) = self.predictor(x, None, self.now), posterior(x)
        slope = posterior.sign * std / spread
        return (mean - slope * target).view(X.shape[:-1]), self.sign * slope.view(X.shape[:-1])

    def forward(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        offset, slope = self._line(X)
        variance = None if Yvar is None else (Yvar[..., 0] / slope**2).unsqueeze(-1)
        return ((Y[..., 0] - offset) / slope).unsqueeze(-1), variance

    def untransform(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        offset, slope = self._line(X)
        variance = None if Yvar is None else (Yvar[..., 0] * slope**2).unsqueeze(-1)
        return (offset + slope * Y[..., 0]).unsqueeze(-1), variance

    def untransform_posterior(self, posterior: Any, X: Tensor | None = None) -> GPyTorchPosterior:
        (offset, slope), normal = self._line(X), posterior.distribution
        slope = slope * torch.ones_like(normal.mean)
        covariance = normal.covariance_matrix * slope[..., None] * slope[..., None, :]
        return _Normal(
            MultivariateNormal(offset + slope * normal.mean, to_linear_operator(covariance))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Outcomes":
        """Each fantasy copies its model, and a predictor never changes."""
        return _Outcomes(self.predictor, self.now, self.sign)


class BanditModel(ExportedGP, GPyTorchModel, FantasizeMixin):
    """An exact GPyTorch model between an input and an outcome transform, with fixed parameters.

    With a `predictor` it takes and gives the user's own values. Otherwise it takes encoded actions
    and gives the model's units, in which higher is better.
    """

    _num_outputs = 1
    _original_train_inputs: Tensor

    def __init__(
        self, posterior: ExactPosterior, problem: int, predictor: Predictor | None = None
    ) -> None:
        users_units = predictor is not None
        prior, exported = posterior.prior, to_gpytorch(posterior, problem)
        x, y, likelihood = exported.train_inputs[0], exported.train_targets, exported.likelihood
        ExactGP.__init__(self, x if len(y) else None, y if len(y) else None, likelihood)
        self.mean_module, self.covar_module = exported.mean_module, exported.covar_module
        self.time_module = exported.time_module
        self.input_transform = _Inputs(posterior, problem, users_units)
        # A model that does not learn is exported with the user's sign, and one that does without.
        own = (
            predictor.of_problems(slice(problem, problem + 1))
            if predictor is not None and prior.refits
            else None
        )
        flips = not prior.learns and (own is not None or not users_units)
        self.outcome_transform = _Outcomes(own, posterior.now, prior.sign if flips else 1)
        self._has_transformed_inputs = True
        self._original_train_inputs = _observed(posterior, problem, users_units)
        if prior.profile is Profile.MATERN12:
            getattr(self.covar_module, "base_kernel", self.covar_module).covar_dist = _distance
        self.requires_grad_(False).eval()

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size() if self.train_inputs is None else super().batch_shape

    def posterior(  # type: ignore[override]  # BoTorch's own bases disagree.
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Any:
        if observation_noise is True and isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            observation_noise = self.likelihood.noise.mean().expand(*X.shape[:-1], 1)
        elif isinstance(observation_noise, Tensor):
            observation_noise = observation_noise.expand(*X.shape[:-1], 1)
        with exact_solves():
            return super().posterior(X, observation_noise, posterior_transform)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **options: Any
    ) -> "BanditModel":
        """As in BoTorch's own models, `noise` is in the units of the transformed outcomes."""
        if self.prediction_strategy is None:
            self.posterior(X)
        targets = self.outcome_transform(Y, X=self.transform_inputs(X))[0].squeeze(-1)
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            noise = self.likelihood.noise.mean().expand_as(Y) if noise is None else noise
            options["noise"] = noise.squeeze(-1)
        with exact_solves():
            model = ExactGP.get_fantasy_model(self, self.transform_inputs(X), targets, **options)
        parts, batch = (self._original_train_inputs, X), model.batch_shape
        model._original_train_inputs = torch.cat(
            [part.detach().expand(*batch, -1, -1) for part in parts], -2
        )
        return model

    def _revert_to_original_inputs(self) -> None:
        """In training, too, the modules take the transformed inputs."""


def _observed(posterior: ExactPosterior, problem: int, users_units: bool) -> Tensor:
    """The training inputs as the model would take them."""
    rows, space = posterior.rows, posterior.prior.space
    x, arm = (part[problem, rows.present[problem]] for part in (rows.inputs, rows.arm))
    action, context = x.tensor_split([space.encoding.features], -1)
    action = space.decode(Actions(action, arm)) if users_units else action
    return torch.cat([action, context], -1) if posterior.context is None else action


def _distance(a: Tensor, b: Tensor, diag: bool = False, **_: Any) -> Tensor:
    """GPyTorch's own is off by 1e-8 at coincident points, which shows at Matérn 1/2's cusp."""
    if diag:
        return (a - b).norm(dim=-1)
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
