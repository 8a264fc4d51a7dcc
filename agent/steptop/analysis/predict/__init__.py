"""What a change would gain. Where the model cannot tell, the answer is ``None``."""

from steptop.analysis.predict.gains import Ceiling, Gain, ceiling, gain_from_saving
from steptop.analysis.predict.model import Pipeline

__all__ = ["Ceiling", "Gain", "Pipeline", "ceiling", "gain_from_saving"]
