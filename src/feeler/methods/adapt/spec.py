"""The spec of `adapt`'s controller."""

from pydantic import Field

from feeler.agents.spec import AgentSpec
from feeler.core.field_types import LayerSizes
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.schema import Schema


class IdentifierSpec(Schema):
    """The sizes of an `Identifier`.

    Attributes:
        latent_size: The length of the latent task, in which the one-step model is linear.
        action_lag_count: The number of unfiltered past actions among the model's inputs.
    """

    latent_size: int = Field(ge=1, le=256)
    action_lag_count: int = Field(ge=1, le=1000)


class AdaptSpec(AgentSpec):
    """The spec of an `AdaptController`.

    Attributes:
        parameters: The training space, within which the estimate stays.
        filter_size: The size of the estimator's filter state.
        estimator_hidden: The layer widths of the encoder and of the out-of-distribution detector.
        action_count: The number of recent actions among the policy's features.
        change_count: The number of recent changes of the observation among them.
        identifier: Set once the identifier is trained, at the end of a run.
    """

    kind: str = "adapt"
    parameters: tuple[Parameter, ...]
    filter_size: int
    estimator_hidden: LayerSizes
    action_count: int
    change_count: int
    identifier: IdentifierSpec | None = None

    @property
    def estimated_parameters(self) -> tuple[Parameter, ...]:
        return self.parameters

    @property
    def varying_count(self) -> int:
        """The number of parameters that are not pinned."""
        return len(ParameterSpace(self.parameters).varying_indices)
