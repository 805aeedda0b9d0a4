"""Self-critical sequence training (Rennie, Marcheret, Mroueh, Ross and Goel, CVPR 2017).

Fine-tunes any trained autoregressive model by policy gradient, with a metric of each sampled caption as the
reward. The equations are in `training/policy_gradient.py`.
"""

from typing import Annotated, Any, Literal

from cutline.errors import CutlineError
from cutline.training import policy_gradient
from cutline.training.composite_reward import create_composite_reward, parse_reward_terms
from cutline.training.config import Recipe, SmallPositiveInt
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics
from cutline.training.trainable_model import TrainableAutoregressiveModel


class ScstRecipe(Recipe, frozen=True, kw_only=True):
    baseline: Annotated[
        Literal["mean", "greedy", "running"],
        "Reward baseline: mean (of the other samples), greedy or running (a moving average).",
    ] = "mean"
    num_samples: Annotated[SmallPositiveInt, "Captions sampled per image."] = 5
    reward: Annotated[str, "A metric, siglip, FILE.py:FUNCTION, or a mix such as cider=1,bleu=0.5."] = "cider"

    def __post_init__(self) -> None:
        parse_reward_terms(self.reward)
        if self.baseline == "mean" and self.num_samples < 2:
            raise CutlineError(
                "`baseline='mean'` needs `samples` of 2 or more: it averages the other samples."
            )


def build_stages(
    model: TrainableAutoregressiveModel[Any], training_data: TrainingData[ScstRecipe]
) -> list[Stage]:
    recipe = training_data.recipe
    reward_function = create_composite_reward(recipe.reward, training_data)
    moving_average = policy_gradient.MovingAverageBaseline()
    baselines: dict[str, policy_gradient.BaselineFunction] = {
        "mean": policy_gradient.compute_leave_one_out_baseline,
        "greedy": policy_gradient.create_greedy_baseline(model, reward_function),
        "running": moving_average,
    }

    def compute_loss(batch: Batch) -> StepMetrics:
        model.eval()  # Dropout would make the differentiated policy differ from the one that sampled.
        return policy_gradient.compute_policy_gradient_loss(
            model, batch, reward_function, baselines[recipe.baseline], recipe.num_samples
        )

    return [
        OptimizationStage(
            "self-critical",
            compute_loss,
            model.get_decoder_parameters(),
            training_data,
            auxiliary_modules=moving_average,
        )
    ]


METHOD = MethodSpec(
    None,
    ScstRecipe(epochs=8, min_steps=100, optimizer="adamw", learning_rate=2e-4, weight_decay=0),
    build_stages,
)
