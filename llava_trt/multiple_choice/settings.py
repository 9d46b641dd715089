"""What a user can choose for an evaluation. The docstrings are the flags' help."""

from pydantic import PositiveInt

from llava_trt.options import Frozen


class EvalOptions(Frozen):
    limit: PositiveInt | None = None
    """Ask only the first N questions, each with all of its passes."""
    max_new_tokens: PositiveInt = 128
    """The longest reply. Default: 128."""
    prompt_style: str | None = None
    """llava, llava-chat, smolvlm, smolvlm-general, vlmevalkit, vlmevalkit-llava or lmms-eval. Default: the model's."""
    rotate: bool = False
    """Make CircularEval's passes for data that has none."""
