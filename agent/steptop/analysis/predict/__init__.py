"""What a change would gain. Where the model cannot tell, the answer is ``None``."""

from steptop.analysis.predict.gains import (
    Ceiling,
    Gain,
    ceiling,
    costs_known,
    gain_from_saving,
    work_us,
)
from steptop.analysis.predict.model import Pipeline

__all__ = ["Ceiling", "Gain", "Pipeline", "ceiling", "costs_known", "gain_from_saving", "work_us"]
