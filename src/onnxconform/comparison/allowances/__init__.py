"""The rules by which an element may miss the tolerance, in the order in which they are asked.

Each covers only the elements that it explains, and only up to its ceiling. The next one gets
what is left, and what none covers is a mismatch.
"""

from onnxconform.comparison.allowances.allowance import Allowance
from onnxconform.comparison.allowances.float16 import Float16
from onnxconform.comparison.allowances.larger_values import LargerValues
from onnxconform.comparison.allowances.quantization import QuantizationStep
from onnxconform.comparison.allowances.rounding import EarlierRounding, RecordedRounding, Rounding
from onnxconform.comparison.allowances.texts import RoundedText
from onnxconform.comparison.allowances.ties import Ties
from onnxconform.comparison.allowances.undefined import Padding, Undefined

ALLOWANCES: tuple[Allowance, ...] = (
    Float16(),
    LargerValues(),
    RecordedRounding(),
    EarlierRounding(),
    Undefined(),
    Padding(),
    Ties(),
    QuantizationStep(),
    Rounding(),
    RoundedText(),
)
